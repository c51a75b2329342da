"""Statistics of each head's channels."""

import math

import torch
from torch import Tensor

from ..spec.constants import MAX_SMOOTH_SCALE, SMOOTHING_ROWS, TINY
from ..spec.layout import spread_rows
from ..spec.operands import SmoothingStats


def smoothing_stats(q: Tensor, k: Tensor, bias: Tensor | None) -> SmoothingStats:
    """`bias` is (batch, kv_heads or 1, kv_len). The sampled queries take turns among the heads of a group."""
    gqa_group = q.shape[1] // k.shape[1]
    q_rows, k_rows = (spread_rows(SMOOTHING_ROWS, x.shape[2], x.device) for x in (q, k))
    queries = q.unflatten(1, (-1, gqa_group))[
        :, :, torch.arange(SMOOTHING_ROWS, device=q.device) % gqa_group, q_rows
    ].float()
    keys = k[:, :, k_rows].float()
    visible = torch.ones_like(keys[..., :1], dtype=torch.bool) if bias is None else bias[..., k_rows, None] > -math.inf
    k_mean = keys.where(visible, 0).sum(2) / visible.sum(2).clamp_min(1)
    k_amax, q_amax = (keys - k_mean[:, :, None]).where(visible, 0).abs().amax(2), queries.abs().amax(2)
    k_amax, q_amax = ((amax / amax.amax(2, keepdim=True).clamp_min(TINY)) for amax in (k_amax, q_amax))
    floor = MAX_SMOOTH_SCALE**-2
    return SmoothingStats(k_mean, (k_amax.clamp_min(floor) / q_amax.clamp_min(floor)).sqrt())


def channel_amax(v: Tensor, bias: Tensor | None) -> Tensor:
    """The largest magnitude in each channel over the visible rows, float32 (batch, kv_heads, head_dim)."""
    return (v if bias is None else v.where(bias[..., None] > -math.inf, 0)).abs().amax(2).float()
