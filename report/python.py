"""A pass's report for someone who calls Winnow from Python. It names no node and nothing else of ComfyUI's."""

from ..sampling.record import RunRecord
from .answer import counted
from .passes import PassReport


def report_text(record: RunRecord, name: str) -> str:
    """`name` is the model's. The record must be closed."""
    one = PassReport.of(record, name)
    title = f"{name}, {one.settings[0]}, {counted(one.cells.shape[1], 'step')}."
    return "\n".join([title, one.closeness.text, *one.warnings, *one.suggestions, *one.lines])


def report_warnings(record: RunRecord) -> tuple[str, ...]:
    """What kept Winnow from working as it was asked to."""
    return PassReport.of(record, "").warnings
