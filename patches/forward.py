"""One evaluation of the model, and what it knows of its attention calls."""

from collections.abc import Hashable
from dataclasses import dataclass, field

from ..sampling.errors import log_and_ignore
from ..sampling.record import CallRecord
from ..sampling.tokens import Family, ForwardInputs, LayoutResolver, TokenLayout
from .families import UNKNOWN

FORWARD_KEY = "winnow_forward"


@dataclass
class Forward:
    """It travels in that evaluation's options, as several GPUs may evaluate at once."""

    step: int
    why_dense: str | None
    identity: Hashable | None  # shared with the forwards of other steps whose plans it may use
    reader: LayoutResolver
    counted: dict[int, int] = field(default_factory=dict)
    visits: dict[Hashable, int] = field(default_factory=dict)

    def next_place(self, entry: CallRecord) -> Hashable | None:
        """Where a sparse call stands: by layer, since a cache may skip some, then in turn, since VACE's share one."""
        if self.identity is None:
            return None
        spot = entry.layer, entry.tokens
        self.visits[spot] = self.visits.get(spot, 0) + 1
        return self.identity, spot, self.visits[spot]


def reader_for(family: Family, evaluation: ForwardInputs) -> LayoutResolver:
    """It remembers its answers. Other packs change a model's inputs, so a family that trips counts as unknown."""
    answers: dict[tuple[int, int], TokenLayout | str] = {}
    known = unknown = UNKNOWN.read(evaluation)
    with log_and_ignore("read the model's inputs"):
        known = family.read(evaluation)

    def ask(q_len: int, kv_len: int) -> TokenLayout | str:
        with log_and_ignore("find a call's tokens"):
            return known(q_len, kv_len)
        return unknown(q_len, kv_len)

    def read(q_len: int, kv_len: int) -> TokenLayout | str:
        if (q_len, kv_len) not in answers:
            answers[q_len, kv_len] = ask(q_len, kv_len)
        return answers[q_len, kv_len]

    return read
