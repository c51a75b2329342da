"""Gathering and quantising queries, and the moments of their blocks."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import HALF_WEIGHT, MAX_RISK, ODD, SIGN_PRIME, TINY
from ..spec.layout import for_heads, take_rows
from ..spec.operands import ChannelStats, PackSpec, Queries, QueryMoments, Tables
from ..spec.precision import QK_MAX
from .quantize import amax, finite, rounded, widened


def query_moments(q: Queries, block: int, tables: Tables, stats: ChannelStats, spec: PackSpec) -> QueryMoments:
    """A query that is not finite counts for nothing. The risk is given only with `stats.k_range`."""
    tokens = tokens_in_blocks(q, block)[:, :, tables.sparse_order]
    x = gathered(q, tokens)
    counts = ((tokens >= 0) & x.sum(4).isfinite())[..., None]
    x = x.where(counts, 0)

    def mean_of(x: Tensor, rows: Tensor) -> Tensor:
        return (rows / rows.sum(3, keepdim=True).clamp_min(1)).mT @ x

    mean = mean_of(x, counts)
    if stats.k_range is None:
        return QueryMoments(mean[:, :, :, 0])
    k_range = for_heads(stats.k_range, x.shape[1])[:, :, None, None]

    def risk_from(mean: Tensor) -> Tensor:
        return ((x - mean) * k_range).square().sum(4, keepdim=True).clamp_max(MAX_RISK).where(counts, 0)

    risk = risk_from(mean)
    if not spec.gathered:
        return QueryMoments(mean[:, :, :, 0], risk[..., 0])
    usual = counts & (risk <= ODD * mean_of(risk, counts))
    mean = mean_of(x, usual)
    apart = (x - mean).where(usual, 0)
    half = HALF_WEIGHT * mean_of(apart[:, :, :, : block // 2], usual[:, :, :, : block // 2])
    probes = as_operand(torch.cat([mean, half], 3), q, spec.k_dtype)  # here they hold their scale
    deviation = mean_of(apart.square().clamp_max(MAX_RISK), usual).mean(4).sqrt()
    slots = torch.arange(tokens[0, 0].numel(), device=x.device).view(*tokens.shape[2:], 1) % SIGN_PRIME
    signed = (apart * (slots * slots % SIGN_PRIME % 2 * 2 - 1)).sum(3)
    sketch = finite(signed / (usual.sum(3).sqrt() * deviation).clamp_min(TINY))
    return QueryMoments(None, risk_from(mean)[..., 0], probes, None, deviation[..., 0] * q.logit_scale, sketch)


def tokens_in_blocks(q: Queries, block: int) -> Tensor:
    """(batch, heads, blocks, block): the token in each slot, or -1."""
    order = torch.arange(q.slots, device=q.values.device).expand(q.values.shape[:3]) if q.order is None else q.order
    return F.pad(order, (0, -q.slots % block), value=-1).unflatten(2, (-1, block)).long()


def gathered(q: Queries, tokens: Tensor) -> Tensor:
    """Float32 (*tokens.shape, head_dim), with zeros for -1."""
    values = q.values if q.scale is None else q.values.float() * q.scale[..., None]
    rows = take_rows(values, tokens.flatten(2).clamp_min(0)).unflatten(2, tokens.shape[2:])
    return rows.float().where((tokens >= 0)[..., None], 0)


def as_operand(x: Tensor, q: Queries, dtype: torch.dtype | None) -> Tensor:
    """Queries (batch, heads, ..., head_dim) as the keys' type holds them, in float32, times the logits' scale."""
    shape, x = x.shape[2:-1], x.flatten(2, -2)
    if q.smooth_scale is not None:
        x = x * for_heads(q.smooth_scale, x.shape[1])[:, :, None]
    x = widened(x, q.rotate)
    if q.scale is None and dtype is not None:
        step = amax(x, 3) / QK_MAX[dtype] if dtype in QK_MAX else 1.0
        x = rounded(x / step, dtype).float() * step
    return x.unflatten(2, shape) * q.logit_scale
