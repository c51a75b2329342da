"""Selects each query block's highest key blocks, and scores them for SLA."""

import math

import torch
from torch import Tensor

from ..spec.layout import for_heads
from ..spec.operands import Lookup, Operands, index_mask


def block_products(a: Tensor, b: Tensor, log_weight: Tensor | None, logit_scale: float, last_size: float) -> Tensor:
    """(batch, heads, query blocks, head_dim) times (batch, kv_heads, key blocks, head_dim), transposed.

    Under a mask each key block's `log_weight` is added, so that a hidden one comes last. It counts against the block's
    size, so that a mask of zeros changes nothing: the last block is `last_size` times as large as the others.
    """
    products = a @ for_heads(b, a.shape[1]).mT
    if log_weight is not None:
        products += for_heads(log_weight, a.shape[1])[:, :, None] / logit_scale
        products[..., -1] -= math.log2(last_size) / logit_scale
    return products


def select(operands: Operands, scores: Tensor, this_round: int = 0) -> Lookup:
    """`scores` is contiguous float32 (batch, heads, sparse blocks, key blocks), or (1, 1, ...) for all heads alike.

    An infinite score is always kept, and without tables no other is.
    """
    scores, tables = scores.expand(*operands.q.values.shape[:2], -1, -1), operands.tables
    kept = scores == math.inf
    if tables is not None:
        if operands.lookup and operands.guard and not (operands.guard.next_round == this_round).any():
            return operands.lookup
        kept = kept | tables.kept_keys[: scores.shape[3]].bool()
        bits = scores.masked_fill(kept, math.inf).contiguous().view(torch.int32)
        ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
        ranks = (ordered | index_mask(scores.shape[3])).argsort(dim=3, descending=True, stable=True).argsort(3)
        kept = kept | (ranks < (operands.guard.keeps[..., None, None] if operands.guard else tables.keeps))
    return Lookup(kept.byte().argsort(dim=3, descending=True, stable=True).int(), kept.sum(3, dtype=torch.int32))
