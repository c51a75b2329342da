"""A run's record in words: its one log line, and the lines of its report."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean
from typing import NamedTuple

from ..kernels.spec.spans import total
from ..sampling.causes import Cause
from ..sampling.record import CallRecord, Route, RunRecord

NOTABLE_WARM_UP = 0.5  # seconds

NOISE = 1.1  # the dense time is an estimate, so a smaller loss is not called one
UNSEEN = (
    "Winnow saw no attention call. Either this model does not use ComfyUI's attention hook, "
    "or another node has replaced its attention: remove that node, or this one."
)
# For a pass without a kernel call. The first of these that kept a call dense is the one to change.
CURES = {
    None: "The calls that were due to be sparse were passed through: see the reason that is given for them.",
    Cause.IN_DENSE_LAYERS: "Name fewer layers in dense_layers.",
    Cause.UNKNOWN_LAYER: "Clear dense_layers: Winnow cannot tell this model's layers apart.",
    Cause.IN_DENSE_STEPS: "Name fewer steps in dense_steps.",
    Cause.BEFORE_START: "Lower start_percent: this pass ends before it.",
    Cause.AFTER_END: "Raise end_percent: this pass starts after it.",
    Cause.SPARSITY_OFF: "Turn sparsity on.",
}


def summarize(record: RunRecord) -> str:
    if not record.entries:
        stopped = "Winnow: the pass stopped before its first attention call."
        return " ".join([stopped if record.stopped else UNSEEN, *record.notes])
    paths = "; ".join(describe_path(record, path) for path in Route)
    return " ".join([f"Winnow: {paths}.", *measurements(record), *warnings(record)])


def measurements(record: RunRecord) -> list[str]:
    sentences = _protection(record), _emphasis(record), _audit(record), _time(record), _override(record)
    return [sentence for sentence in sentences if sentence]


def warnings(record: RunRecord) -> list[str]:
    return [sentence for sentence in (speedup_warning(record), *record.notes) if sentence]


def describe_path(record: RunRecord, path: Route) -> str:
    """Such as `128 sparse (int8 on Triton, density 0.10)`."""
    entries = record.on(path)
    if not entries:
        return f"0 {path.value}"
    if path is Route.SPARSE:
        densities = [entry.density for entry in entries if entry.density is not None]
        details = _modes(entries) + (f", density {fmean(densities):.2f}" if densities else "")
    elif path is Route.DENSE:
        details = f"{_modes(entries)}; {_reasons(entries)}"
    else:
        details = _reasons(entries)
    return f"{len(entries)} {path.value} ({details})"


def _protection(record: RunRecord) -> str | None:
    most = max((total(entry.protected) for entry in record.on(Route.SPARSE)), default=0)
    return f"Up to {most} {record.family} tokens were protected." if most else None


def _emphasis(record: RunRecord) -> str | None:
    kinds = dict.fromkeys(span.kind for entry in record.entries for span in entry.emphasised)
    calls = sum(bool(entry.emphasised) for entry in record.entries)
    return f"Emphasis acted on {' and '.join(kinds)} in {calls} calls." if calls else None


def _override(record: RunRecord) -> str | None:
    return (
        record.override
        and f"Another attention override, {record.override}, got only the calls that were passed through."
    )


def _audit(record: RunRecord) -> str | None:
    audited = [entry for entry in record.entries if entry.error is not None]
    if not audited:
        return None
    heads, raised = sum(entry.heads for entry in audited), sum(entry.raised_heads for entry in audited)
    mean = sum((entry.error or 0) * entry.heads for entry in audited) / heads
    worst = max(audited, key=lambda entry: entry.worst_error or 0)
    return (
        f"Audited error {mean:.3f} on average, {worst.worst_error:.3f} at worst (step {worst.step}, layer "
        f"{worst.layer}); the guard raised {raised} of {heads} heads."
    )


def _time(record: RunRecord) -> str | None:
    timed = [entry for entry in record.entries if entry.seconds is not None]
    if all(entry.path is Route.PASSED_THROUGH for entry in timed):
        return None
    text = f"Attention took {_seconds(sum(entry.seconds or 0 for entry in timed))}"
    if any(entry.dense_seconds is None for entry in timed):
        text += "; the attention that it replaced could not be timed"
    else:
        seconds, dense_seconds = Times.of(timed)
        rival = "with neither Winnow nor the other override" if record.estimate_skips_override else "without Winnow"
        text += f", against about {_seconds(dense_seconds)} {rival} ({dense_seconds / seconds:.2f}x the speed)"
    if record.warm_up_seconds >= NOTABLE_WARM_UP:
        text += f"; compiling and warming up took {_seconds(record.warm_up_seconds)} more"
    return f"{text}."


def _seconds(seconds: float) -> str:
    return f"{seconds:.2f} s" if seconds >= 0.1 else f"{1000 * seconds:.1f} ms"


def _modes(entries: list[CallRecord]) -> str:
    modes = (f"{entry.precision} on {'Triton' if entry.triton else 'the torch twins'}" for entry in entries)
    return " and ".join(dict.fromkeys(modes))


def _reasons(entries: list[CallRecord]) -> str:
    """Counts by why a call was dense, gathered under why it was passed through so that each reason is said once."""
    groups: dict[str | None, Counter[str]] = {}
    for entry in entries:
        groups.setdefault(entry.detail or entry.reason, Counter())[entry.why_dense or "due to be sparse"] += 1
    parts = []
    for reason, kinds in groups.items():
        counts = ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common())
        parts.append(counts if reason is None else f"{counts}: {' '.join(reason.split()).rstrip('.')}")
    return "; ".join(parts)


class Times(NamedTuple):
    seconds: float
    dense_seconds: float

    @classmethod
    def of(cls, entries: Iterable[CallRecord]) -> "Times":
        """Sums over the calls for which both are known."""
        pairs = [(e.seconds, e.dense_seconds) for e in entries if e.seconds is not None and e.dense_seconds is not None]
        return cls(sum(seconds for seconds, _ in pairs), sum(dense for _, dense in pairs))

    @property
    def slower(self) -> bool:
        return self.seconds > NOISE * self.dense_seconds


def speedup_warning(record: RunRecord) -> str | None:
    """None if the pass gained, or at least lost nothing."""
    if record.stopped:
        return None
    if record.winner is not None:  # its note says what to do
        return None
    if not record.entries:
        return UNSEEN
    if not record.for_speed:
        return None
    sparse, dense = record.on(Route.SPARSE), record.on(Route.DENSE)
    if not sparse and not dense:
        return f"Winnow did nothing in this pass. {_cure_for_idling(record.entries)}"
    if Times.of(sparse + dense).slower:
        return f"Winnow was slower than the attention it replaced. {_cure_for_slowness(sparse, dense)}"
    return None


def _cure_for_idling(entries: list[CallRecord]) -> str:
    found = {entry.why_dense for entry in entries}
    for cause, cure in CURES.items():
        if cause in found:
            return cure
    if short := [entry.tokens for entry in entries if entry.why_dense is Cause.UNDER_MIN_TOKENS]:
        return f"Set min_tokens to {max(short)} or less, or remove the node: short sequences gain little."
    return "It saw no self-attention that it can take: remove the node."


def _cure_for_slowness(sparse: list[CallRecord], dense: list[CallRecord]) -> str:
    if not any(entry.triton for entry in sparse + dense):
        return "On the CPU plain PyTorch stands in for the kernels: use an NVIDIA GPU, or remove the node."
    cures = []
    if Times.of(dense).slower:
        cures.append("Set precision to 16-bit, which leaves dense calls to your own attention backend.")
    if Times.of(sparse).slower:
        raised = fmean(entry.raised_heads / max(1, entry.heads) for entry in sparse)
        if raised > 0.5:
            cures.append("The guard added blocks to most heads: choose a lower quality, or a higher error_limit.")
        else:
            longest = max(entry.tokens for entry in sparse if Times.of([entry]).slower)
            cures.append(f"Lower the density, or set min_tokens above {longest} so that these calls stay dense.")
    return " ".join(cures)
