"""The lines of a pass that the report folds away: where its calls went and why, the audit, and unused inputs."""

from collections import Counter
from statistics import fmean

from ..kernels.spec.spans import total
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.settings import NodeInputs


def details(record: RunRecord) -> list[str]:
    lines = [
        *(_calls(record, route) for route in Route),
        _audit(record),
        _protection(record),
        _emphasis(record),
        record.override and f"Another attention patch, {record.override}, got only the calls that were passed through.",
        record.estimate_skips_override and "The time without Winnow was measured without that other patch too.",
        *_unused_inputs(record.inputs),
    ]
    return [line for line in lines if isinstance(line, str)]


def mean_error(record: RunRecord) -> float | None:
    """Over all audited heads."""
    audited = [entry for entry in record.entries if entry.error is not None and entry.heads]
    heads = sum(entry.heads for entry in audited)
    return sum((entry.error or 0) * entry.heads for entry in audited) / heads if heads else None


def _calls(record: RunRecord, route: Route) -> str | None:
    """Such as `128 sparse calls (int8 on Triton, density 0.10).`"""
    entries = record.on(route)
    if not entries:
        return None
    count, calls = len(entries), "call" + "s" * (len(entries) > 1)
    if route is Route.PASSED_THROUGH:
        return f"{count} {calls} passed through ({_reasons(entries)})."
    if route is Route.DENSE:
        return f"{count} dense {calls} ({_modes(entries)}; {_reasons(entries)})."
    densities = [entry.density for entry in entries if entry.density is not None]
    return f"{count} sparse {calls} ({_modes(entries)}{f', density {fmean(densities):.2f}' if densities else ''})."


def _modes(entries: list[CallRecord]) -> str:
    modes = (f"{entry.precision} on {'Triton' if entry.triton else 'the PyTorch reference'}" for entry in entries)
    return " and ".join(dict.fromkeys(modes))


def _reasons(entries: list[CallRecord]) -> str:
    """Counts by why a call was dense, gathered under why it was passed through, so that each reason is said once."""
    groups: dict[str | None, Counter[str]] = {}
    for entry in entries:
        groups.setdefault(entry.detail or entry.reason, Counter())[entry.why_dense or "due to be sparse"] += 1
    parts = []
    for reason, causes in groups.items():
        counts = ", ".join(f"{count} x {cause}" for cause, count in causes.most_common())
        parts.append(counts if reason is None else f"{counts}: {' '.join(reason.split()).rstrip('.')}")
    return "; ".join(parts)


def _audit(record: RunRecord) -> str | None:
    if (mean := mean_error(record)) is None:
        return None
    audited = [entry for entry in record.entries if entry.error is not None]
    heads, raised = sum(entry.heads for entry in audited), sum(entry.raised_heads for entry in audited)
    worst = max(audited, key=lambda entry: entry.worst_error or 0)
    return (
        f"Audited error {mean:.3f} on average, {worst.worst_error:.3f} at worst (step {worst.step}, layer "
        f"{worst.layer}). {raised} of {heads} heads needed more than the least density."
    )


def _protection(record: RunRecord) -> str | None:
    most = max((total(entry.protected) for entry in record.on(Route.SPARSE)), default=0)
    return f"Up to {most} {record.family} tokens were protected." if most else None


def _emphasis(record: RunRecord) -> str | None:
    kinds = dict.fromkeys(span.kind for entry in record.entries for span in entry.emphasised)
    calls = sum(bool(entry.emphasised) for entry in record.entries)
    return f"Emphasis acted on {' and '.join(kinds)} in {calls} calls." if calls else None


def _unused_inputs(inputs: NodeInputs | None) -> list[str]:
    """Those that the user typed: a new node holds balanced's values, and a prompt that omits them gets NodeInputs'."""
    if inputs is None or inputs.quality == "custom":
        return []
    return [
        f"{name} {getattr(inputs, name)} was unused: it counts only when quality is custom."
        for name, balanced in zip(("density", "error_limit"), NodeInputs().density_and_limit, strict=True)
        if getattr(inputs, name) not in (balanced, getattr(NodeInputs, name))
    ]
