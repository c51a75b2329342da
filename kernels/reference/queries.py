"""Gathering, quantising and pooling queries."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.layout import for_heads, take_rows
from ..spec.operands import Operands, Queries
from ..spec.precision import QK_MAX
from .quantize import amax, finite, rounded, widened


def query_moments(q: Queries, block: int) -> tuple[Tensor, Tensor]:
    """The mean and variance of each block: (batch, heads, blocks, head_dim)."""
    tokens = tokens_in_blocks(q, block)
    x, present = finite(gathered(q, tokens)), (tokens >= 0)[..., None]
    mean = x.sum(3) / present.sum(3)
    return mean, (x - mean[:, :, :, None]).where(present, 0).square().sum(3) / present.sum(3)


def tokens_in_blocks(q: Queries, block: int) -> Tensor:
    """(batch, heads, blocks, block): the token in each slot, or -1."""
    order = torch.arange(q.length, device=q.values.device).expand(q.values.shape[:3]) if q.order is None else q.order
    return F.pad(order, (0, -q.length % block), value=-1).unflatten(2, (-1, block)).long()


def gathered(q: Queries, tokens: Tensor) -> Tensor:
    """Float32 (*tokens.shape, head_dim), with zeros for -1."""
    values = q.values if q.scale is None else q.values.float() * q.scale[..., None]
    rows = take_rows(values, tokens.flatten(2).clamp_min(0)).unflatten(2, tokens.shape[2:])
    return rows.float().where((tokens >= 0)[..., None], 0)


def as_operand(x: Tensor, operands: Operands) -> Tensor:
    """Queries (batch, heads, ..., head_dim) as the keys' type holds them, in float32, times the logits' scale."""
    q, dtype, shape = operands.q, operands.keys.k.dtype, x.shape[2:-1]
    x = x.flatten(2, -2)
    if q.smooth_scale is not None:
        x = x * for_heads(q.smooth_scale, x.shape[1])[:, :, None]
    x = widened(x, q.rotate)
    if q.scale is None:
        step = amax(x, 3) / QK_MAX[dtype] if dtype in QK_MAX else 1.0
        x = rounded(x / step, dtype).float() * step
    return x.unflatten(2, shape) * operands.scale
