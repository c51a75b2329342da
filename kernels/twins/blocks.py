"""Work on tables of query blocks by key blocks."""

import torch
from torch import Tensor

from ..operands import Lookup
from .layout import for_heads


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """(batch, heads, query blocks, head_dim) times (batch, kv_heads, key blocks, head_dim), transposed."""
    return a @ for_heads(b, a.shape[1]).mT


def select(ranks: Tensor, thresholds: Tensor, width: int) -> Lookup:
    """Keep the blocks that rank below their row's threshold. No row keeps more than `width`."""
    kept = ranks < thresholds[..., None]
    kept_first = kept.to(torch.uint8).argsort(dim=3, descending=True, stable=True)
    return Lookup(kept_first[..., :width].int(), kept.sum(3, dtype=torch.int32))
