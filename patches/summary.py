"""A run's record in words: its one log line, and the lines of its report."""

from collections import Counter
from statistics import fmean

from ..kernels.spec.spans import total
from .record import Entry, Path, RunRecord
from .verdict import UNSEEN, Times, verdict

NOTABLE_WARM_UP = 0.5  # seconds


def summarize(record: RunRecord) -> str:
    if not record.entries:
        stopped = "Winnow: the pass stopped before its first attention call."
        return " ".join([stopped if record.stopped else UNSEEN, *record.notes])
    paths = "; ".join(describe_path(record, path) for path in Path)
    return " ".join([f"Winnow: {paths}.", *measurements(record), *warnings(record)])


def measurements(record: RunRecord) -> list[str]:
    sentences = _protection(record), _emphasis(record), _audit(record), _time(record), _override(record)
    return [sentence for sentence in sentences if sentence]


def warnings(record: RunRecord) -> list[str]:
    return [sentence for sentence in (verdict(record), *record.notes) if sentence]


def describe_path(record: RunRecord, path: Path) -> str:
    """Such as `128 sparse (int8 on Triton, density 0.10)`."""
    entries = record.on(path)
    if not entries:
        return f"0 {path.value}"
    if path is Path.SPARSE:
        densities = [entry.density for entry in entries if entry.density is not None]
        details = _modes(entries) + (f", density {fmean(densities):.2f}" if densities else "")
    elif path is Path.DENSE:
        details = f"{_modes(entries)}; {_reasons(entries)}"
    else:
        details = _reasons(entries)
    return f"{len(entries)} {path.value} ({details})"


def _protection(record: RunRecord) -> str | None:
    most = max((total(entry.protected) for entry in record.on(Path.SPARSE)), default=0)
    return f"Up to {most} {record.family} tokens were protected." if most else None


def _emphasis(record: RunRecord) -> str | None:
    kinds = dict.fromkeys(span.kind for entry in record.entries for span in entry.emphasised)
    calls = sum(bool(entry.emphasised) for entry in record.entries)
    return f"Emphasis acted on {' and '.join(kinds)} in {calls} calls." if calls else None


def _override(record: RunRecord) -> str | None:
    return record.override and f"Another attention override, {record.override}, got only the calls that were handed on."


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
    if all(entry.path is Path.HANDED_ON for entry in timed):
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


def _modes(entries: list[Entry]) -> str:
    modes = (f"{entry.precision} on {'Triton' if entry.triton else 'the torch twins'}" for entry in entries)
    return " and ".join(dict.fromkeys(modes))


def _reasons(entries: list[Entry]) -> str:
    """Counts by why a call was dense, gathered under why it was handed on so that each reason is said once."""
    groups: dict[str | None, Counter[str]] = {}
    for entry in entries:
        groups.setdefault(entry.reason, Counter())[entry.why_dense or "due to be sparse"] += 1
    parts = []
    for reason, kinds in groups.items():
        counts = ", ".join(f"{count} x {kind}" for kind, count in kinds.most_common())
        parts.append(counts if reason is None else f"{counts}: {' '.join(reason.split()).rstrip('.')}")
    return "; ".join(parts)
