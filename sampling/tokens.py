"""Where the text, the audio, the references and the picture lie among the tokens of an attention call."""

from collections.abc import Collection
from typing import Literal, NamedTuple

from ..kernels.spec.spans import Spans, merged, total

Kind = Literal["text", "audio", "reference", "padding"]
Grid = tuple[int, int, int]

LONG_REFERENCES = 1 / 20  # of the keys; fewer cost little to attend from exactly


class Span(NamedTuple):
    start: int
    stop: int
    kind: Kind


class TokenLayout(NamedTuple):
    """How the keys of the model's main attention are laid out."""

    spans: tuple[Span, ...] = ()  # in ascending order, they cover all but the picture or video that is being made
    grid: Grid | None = None  # frames, rows and columns of the keys that no span covers, if known
    keys_only: bool = False  # True if no span holds a query; otherwise the queries are the first keys, or all

    def spans_of(self, kinds: Collection[str]) -> Spans:
        """The (start, stop) spans of these kinds, as `Sparsity` takes them."""
        return merged(span[:2] for span in self.spans if span.kind in kinds)

    def long_references(self, kv_len: int) -> int:
        """The number of reference tokens, or 0 if they are only a small share of the call's keys."""
        count = total(self.spans_of(["reference"]))
        return count if count > LONG_REFERENCES * kv_len else 0
