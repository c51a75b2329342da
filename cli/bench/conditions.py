"""What an attention call holds besides q, k and v."""

from dataclasses import dataclass

from torch import Tensor

from ...kernels.spec.spans import Spans


@dataclass(frozen=True, eq=False)
class Conditions:
    mask: Tensor | None = None  # four axes that broadcast to (batch, heads, q_len, kv_len): bool, or of q's dtype
    causal: bool = False
    scale: float | None = None
    protected: Spans = ()
    grid: tuple[int, int, int] | None = None  # frames, rows and columns of the tokens that are not protected
    sparse_precision: str = "auto"


PLAIN = Conditions()
