"""Statistics of each head's channels."""

import math

import torch
from torch import Tensor

from ..spec.constants import MAX_BALANCE, SURVEY_ROWS, TINY
from ..spec.layout import spread_rows
from ..spec.operands import Survey


def survey(q: Tensor, k: Tensor, bias: Tensor | None) -> Survey:
    """`bias` is (batch, kv_heads or 1, kv_len). The sampled queries take turns among the heads of a group."""
    sharing = q.shape[1] // k.shape[1]
    q_rows, k_rows = (spread_rows(SURVEY_ROWS, x.shape[2], x.device) for x in (q, k))
    queries = q.unflatten(1, (-1, sharing))[:, :, torch.arange(SURVEY_ROWS, device=q.device) % sharing, q_rows].float()
    keys = k[:, :, k_rows].float()
    visible = torch.ones_like(keys[..., :1], dtype=torch.bool) if bias is None else bias[..., k_rows, None] > -math.inf
    centre = keys.where(visible, 0).sum(2) / visible.sum(2).clamp_min(1)
    k_peak, q_peak = (keys - centre[:, :, None]).where(visible, 0).abs().amax(2), queries.abs().amax(2)
    k_peak, q_peak = ((peak / peak.amax(2, keepdim=True).clamp_min(TINY)) for peak in (k_peak, q_peak))
    floor = MAX_BALANCE**-2
    return Survey(centre, (k_peak.clamp_min(floor) / q_peak.clamp_min(floor)).sqrt())


def channel_peaks(v: Tensor, bias: Tensor | None) -> Tensor:
    """The largest magnitude in each channel over the visible rows, float32 (batch, kv_heads, head_dim)."""
    return (v if bias is None else v.where(bias[..., None] > -math.inf, 0)).abs().amax(2).float()
