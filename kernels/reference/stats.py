"""Statistics of each head's channels."""

import math

import torch
from torch import Tensor

from ..spec.constants import LEAST_RANGE, NO_TOKEN, SMOOTHING_ROWS, TINY, TRIM, V_HEADROOM, V_ROWS
from ..spec.layout import spread_rows
from ..spec.operands import ChannelStats
from .quantize import finite


def channel_stats(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, reads_k: bool) -> ChannelStats:
    """`bias` is as in `Keys`. Without `reads_k`, q and k are not read."""
    values, counted = _sample(v, bias, V_ROWS)
    v_mean, deviation = _mean_and_deviation(values, counted)
    v_mean, deviation = _mean_and_deviation(values, counted & ((values - v_mean).abs() <= TRIM * deviation))
    varies = deviation > 1e-37
    typical = (deviation.log2().where(varies, 0).sum(3, keepdim=True) / varies.sum(3, keepdim=True).clamp_min(1)).exp2()
    v_scale = deviation.maximum(typical / 2)  # a channel may be small in the sample and large in the other rows
    step = deviation.log2().floor().exp2()
    coarse = (v_mean / step + 0.5).floor() * step
    coarse = coarse.where(varies & coarse.isfinite(), v_mean)
    non_finite = v.new_full((*v.shape[:2], 3, v.shape[3]), NO_TOKEN, dtype=torch.int32)
    k_mean, k_range, smooth_scale = _smoothing(q, k, bias) if reads_k else (None, None, None)
    v_mean, v_scale, coarse = v_mean[:, :, 0], v_scale[:, :, 0], coarse[:, :, 0]
    v_step = (v_scale * V_HEADROOM).clamp_max(1e37)
    v_amax = values.new_zeros(v.shape[:2])
    return ChannelStats(k_mean, k_range, smooth_scale, v_mean, v_scale, coarse, v_step, v_amax, non_finite)


def _smoothing(q: Tensor, k: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Scales each channel as little as will bring both q and k within the range that some channel needs anyway.

    To even out every channel, as SmoothQuant does, would trust the sample too far. A sink may have a channel to itself,
    which is flat in the other keys: the sink would be magnified until its other channels rounded to nothing.

    The sampled queries take turns among the heads of a group.
    """
    gqa_group, rows = q.shape[1] // k.shape[1], spread_rows(SMOOTHING_ROWS, q.shape[2], q.device)
    turns = torch.arange(SMOOTHING_ROWS, device=q.device) % gqa_group
    q_amax = finite(q.unflatten(1, (-1, gqa_group))[:, :, turns, rows]).abs().amax(2)
    keys, visible = _sample(k, bias, SMOOTHING_ROWS)
    k_mean = _mean_and_deviation(keys, visible)[0]
    k_amax = (keys - k_mean).where(visible, 0).abs().amax(2)
    k_range, q_range = ((x / x.amax(2, keepdim=True).clamp_min(TINY)).clamp_min(LEAST_RANGE) for x in (k_amax, q_amax))
    k_size, q_size = (x / x.log2().mean(2, keepdim=True).exp2() for x in (k_range, q_range))
    reach = (k_size * q_size).amax(2, keepdim=True).sqrt()
    return k_mean[:, :, 0], k_range, (k_size / reach).clamp_min(1).minimum(reach / q_size)


def _sample(x: Tensor, bias: Tensor | None, count: int) -> tuple[Tensor, Tensor]:
    """Rows, and which of them are visible."""
    rows = spread_rows(count, x.shape[2], x.device)
    x = finite(x[:, :, rows])
    return x, torch.ones_like(x[..., :1], dtype=torch.bool) if bias is None else bias[..., rows, None] > -math.inf


def _mean_and_deviation(x: Tensor, counted: Tensor) -> tuple[Tensor, Tensor]:
    count = counted.sum(2, keepdim=True).clamp_min(1)
    mean = x.where(counted, 0).sum(2, keepdim=True) / count
    return mean, (x - mean).abs().where(counted, 0).sum(2, keepdim=True) / count
