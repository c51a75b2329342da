"""A run's record in words: its one log line."""

from collections import Counter
from statistics import fmean

from .record import Entry, Path, RunRecord


def summarize(record: RunRecord) -> str:
    if not record.entries:
        return (
            "Winnow saw no attention call. Either this model does not use ComfyUI's attention hook, "
            "or another node has replaced its attention: remove that node, or this one."
        )
    paths = "; ".join(describe_path(record, path) for path in Path)
    return " ".join([f"Winnow: {paths}.", *record.notes])


def describe_path(record: RunRecord, path: Path) -> str:
    """Such as `128 sparse (int8 on Triton, density 0.10)`."""
    entries = record.on(path)
    if not entries:
        return f"0 {path.value}"
    if path is Path.SPARSE:
        density = fmean(entry.density for entry in entries if entry.density is not None)
        details = f"{_modes(entries)}, density {density:.2f}"
    elif path is Path.DENSE:
        details = f"{_modes(entries)}; {_reasons(entries)}"
    else:
        details = _reasons(entries)
    return f"{len(entries)} {path.value} ({details})"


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
