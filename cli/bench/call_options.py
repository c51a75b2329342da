"""What the bench knows of an attention call besides q, k and v, and the form in which it calls every candidate."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v and the output are (batch, tokens, heads, head_dim)


@dataclass(frozen=True, eq=False)
class CallOptions:
    mask: Tensor | None = None  # bool or q's dtype, with four axes that broadcast to (batch, heads, q_len, kv_len)
    scale: float | None = None
    protected: tuple[tuple[int, int], ...] = ()  # (start, stop) spans of tokens
    grid: tuple[int, int, int] | None = None  # frames, rows and columns of the tokens that are not protected
    sparse_precision: str = "auto"


class Unavailable(Exception):
    """A candidate cannot run here, or cannot take this call. The message is the whole reason."""


def heads_first(function: Callable[..., Tensor], **options: Any) -> Attend:
    """Adapt a function of (batch, heads, tokens, head_dim). It gets views of token-major memory, as in a model."""
    return lambda q, k, v: function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)
