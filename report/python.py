"""A pass's report for someone who calls Winnow from Python. It names no node and nothing else of ComfyUI's."""

from ..sampling.record import RunRecord
from .answer import counted
from .passes import MEASURE_IT, PassReport


def report_text(record: RunRecord, name: str) -> str:
    """`name` is the model's. The record must be closed."""
    one = PassReport.of(record, name)
    title = f"{one.name}, {one.preset}, {counted(one.steps, 'step')}."
    closeness = one.closeness.text.removesuffix(f" {MEASURE_IT}")
    return "\n".join([title, closeness, *one.warnings, *one.suggestions, *one.lines])


def report_warnings(record: RunRecord) -> tuple[str, ...]:
    """What kept Winnow from working as it was asked to."""
    return PassReport.of(record, "").warnings
