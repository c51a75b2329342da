"""A bias on the logits of each kind of key in joint attention."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .tokens import Span, TokenLayout

LIMIT = 4.0  # natural log: a key's weight changes by up to 55 times


class Emphasis(NamedTuple):
    text: float = 0.0
    audio: float = 0.0
    reference: float = 0.0

    def checked(self) -> "Emphasis":
        """ComfyUI checks typed values, but not those that come over a link."""
        for name, value in self._asdict().items():
            if not (isinstance(value, int | float) and math.fabs(value) <= LIMIT):
                raise ValueError(f"{name} is {value!r}. Give a number from -{LIMIT:g} to {LIMIT:g}; 0 changes nothing.")
        return self

    def plus(self, other: "Emphasis") -> "Emphasis":
        return Emphasis(*(a + b for a, b in zip(self, other, strict=True)))

    @property
    def kinds(self) -> list[str]:
        return [kind for kind, value in self._asdict().items() if value]

    def spans_in(self, tokens: TokenLayout) -> tuple[Span, ...]:
        return tuple(span for span in tokens.spans if span.kind in self.kinds and span.start < span.stop)

    def key_bias(self, spans: tuple[Span, ...], kv_len: int, device: torch.device) -> Tensor:
        """The float32 bias of each key, of shape (kv_len,)."""
        bias = torch.zeros(kv_len, dtype=torch.float32, device=device)
        for start, stop, kind in spans:
            bias[start:stop].fill_(getattr(self, kind))
        return bias
