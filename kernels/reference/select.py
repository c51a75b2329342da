"""Selects each query block's highest key blocks, and scores them for SLA."""

import math

import torch
from torch import Tensor

from ..spec.layout import for_heads
from ..spec.operands import BlockTables, Lookup, index_mask


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """(batch, heads, query blocks, head_dim) times (batch, kv_heads, key blocks, head_dim), transposed."""
    return a @ for_heads(b, a.shape[1]).mT


def select(scores: Tensor, tables: BlockTables | None) -> Lookup:
    """`scores` is float32 (batch, heads, query blocks, key blocks). Without tables, only the infinite are kept."""
    return as_lookup(scores == math.inf if tables is None else kept_blocks(scores, tables, tables.kept))


def kept_blocks(scores: Tensor, tables: BlockTables, count: int) -> Tensor:
    q_blocks, key_blocks = scores.shape[-2:]
    must = (tables.dense_queries[:q_blocks, None] | tables.kept_keys[:key_blocks]).bool() | (scores == math.inf)
    bits = scores.masked_fill(must, math.inf).contiguous().view(torch.int32)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    best_first = (ordered | index_mask(key_blocks)).argsort(dim=-1, descending=True, stable=True)
    return (best_first.argsort(-1) < count) | must


def as_lookup(kept: Tensor) -> Lookup:
    return Lookup(
        kept.to(torch.uint8).argsort(dim=3, descending=True, stable=True).int(), kept.sum(3, dtype=torch.int32)
    )
