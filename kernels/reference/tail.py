"""The parts of the tail that do not depend on which keys are skipped."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import KEY_TILE, LOG2_E
from ..spec.layout import for_heads
from ..spec.operands import ChannelStats, KeyMoments, Keys, Operands, Packed, QueryMoments, Tail
from ..spec.precision import QK_MAX
from .pack import mean_squared_products, packed_keys
from .quantize import amax, finite, rounded, widened
from .softmax import FloatKV, heads_of


def make_tail(operands: Operands, stats: ChannelStats, keys: KeyMoments, queries: QueryMoments) -> Tail:
    """The pools are runs of `Tables.pool` candidates. Empty ones pad them, and hold zeros."""
    tables, (k, v, *_) = operands.tables, operands.keys
    assert tables is not None and keys.log_weight is not None and keys.variance is not None
    assert queries.probes is not None and queries.risk is not None and queries.sketch is not None
    count, blocks = tables.candidates // tables.pool, tables.pool // KEY_TILE

    def by_pool(x: Tensor | None, fill: float = 0.0) -> Tensor:
        assert x is not None
        x = x[:, :, : count * blocks].unflatten(2, (count, blocks))
        return F.pad(x, (0, 0, 0, 0, 0, tables.pools - count), value=fill)

    weights = (by_pool(keys.log_weight[..., None], -math.inf) / LOG2_E).softmax(3).nan_to_num()
    k_mean, v_mean = ((weights * by_pool(x)).sum(3, keepdim=True) for x in (keys.k_mean, keys.v_mean))
    between = mean_squared_products(by_pool(keys.k_mean) - k_mean, queries.sketch)
    variance = (weights[..., 0] * (by_pool(keys.variance[..., None])[..., 0] + between)).sum(3)
    visible = weights.sum(3, keepdim=True) > 0
    if operands.v_mean is not None:
        v_mean = (v_mean - operands.v_mean[:, :, None, None]).where(visible, 0)
    if operands.v_scale is not None:
        v_mean = v_mean / operands.v_scale[:, :, None, None]
    pooled = Keys(
        packed_keys(k_mean, visible, stats, k.dtype, operands.q.rotate, True, tables.pools),
        Packed(widened(v_mean[:, :, :, 0]).to(v.dtype), tables.pools, v.dtype),
    )

    covariances, candidates = [], slice(tables.candidates)
    for head in heads_of(k.values):
        own = FloatKV(operands.keys, head)
        k_means, v_means = (head.unpacked(x)[:count].repeat_interleave(tables.pool, 0) for x in pooled[:2])
        apart = (own.k[candidates] - k_means).where(own.bias[candidates, None] > -math.inf, 0)
        covariances.append((own.v[candidates] - v_means).T @ apart / max(1, tables.candidates))
    covariance = finite(torch.stack(covariances).unflatten(0, k.values.shape[:2]))
    scale = amax(covariance, 3) / QK_MAX.get(k.dtype, 1.0)
    slope = Packed(rounded(covariance / scale, k.dtype), covariance.shape[2], k.dtype, scale[..., 0] / LOG2_E)
    rows = for_heads(slope.values.float() * scale / LOG2_E, queries.probes.shape[1])
    return Tail(pooled, variance, slope, queries.probes[:, :, :, 0] @ rows.mT, queries.risk)
