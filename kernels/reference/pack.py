"""Gathering, centring, quantising and pooling k and v."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import NO_TOKEN
from ..spec.layout import in_blocks, take_rows
from ..spec.operands import ChannelStats, KeyMoments, Packed, PackSpec
from ..spec.precision import QK_MAX, V_MAX
from .quantize import amax, finite, rounded, widened


def pack(
    k: Tensor | None, v: Tensor | None, stats: ChannelStats, spec: PackSpec
) -> tuple[Packed | None, Packed | None, KeyMoments]:
    """Keys become (k - k_mean) / smooth_scale, and 8-bit values (v - v_mean) / v_scale, with a scale for each block."""
    x = v if k is None else k
    assert x is not None
    tokens = torch.arange(x.shape[2], device=x.device).expand(x.shape[:3]) if spec.order is None else spec.order
    length = tokens.shape[2]
    bias = x.new_zeros(tokens.shape, dtype=torch.float32) if spec.bias is None else spec.bias[:, :, 0, :length]
    bias = F.pad(bias, (0, -length % spec.block), value=-math.inf).unflatten(2, (-1, spec.block))[..., None] * math.log(
        2
    )
    visible, weights = bias > -math.inf, bias.softmax(3).nan_to_num()  # (batch, heads, blocks, block, 1)
    found = {"log_weight": bias[..., 0].logsumexp(3) / math.log(2)} if spec.moments else {}

    def gathered(x: Tensor) -> Tensor:
        return in_blocks((x if spec.order is None else take_rows(x, tokens)).float(), spec.block).where(visible, 0)

    def note_first(kind: int, where: Tensor) -> None:
        if stats.non_finite is not None and where.any():
            stats.non_finite[:, :, kind] = in_blocks(tokens[..., None], spec.block).where(where, NO_TOKEN).amin((2, 3))

    packed_k = packed_v = None
    if k is not None:
        k = gathered(k)
        note_first(1, k.isnan() | k.isposinf())
        note_first(2, k.isnan() | k.isneginf())
        k = finite(k)
        if "k_mean" in spec.moments:
            found["k_mean"] = (weights * k).sum(3)
        if "k_variance" in spec.moments:
            found["k_variance"] = (weights * (k - found["k_mean"][:, :, :, None]).square()).sum(3)
        if stats.k_mean is not None and stats.smooth_scale is not None:
            k = (k - stats.k_mean[:, :, None, None]).where(visible, 0) / stats.smooth_scale[:, :, None, None]
        packed_k = _quantized(widened(k, spec.rotate), spec.k_dtype, QK_MAX, length)
    if v is not None:
        v = gathered(v)
        note_first(0, ~v.isfinite())
        v = finite(v)
        if stats.v_amax is not None:
            torch.maximum(stats.v_amax, v.abs().amax((2, 3, 4)), out=stats.v_amax)
        if "v_mean" in spec.moments:
            found["v_mean"] = (weights * v).sum(3)
        if spec.centre_v:
            centre = stats.v_mean if spec.v_dtype in V_MAX else stats.v_coarse_mean
            v = (v - centre[:, :, None, None]).where(visible, 0)
        if spec.v_dtype in V_MAX:
            v = v / stats.v_scale[:, :, None, None]
        packed_v = _quantized(v, spec.v_dtype, V_MAX, length)
    return packed_k, packed_v, KeyMoments._make(found.get(name) for name in KeyMoments._fields)


def _quantized(x: Tensor, dtype: torch.dtype | None, largest: dict[torch.dtype, float], length: int) -> Packed | None:
    if dtype is None:
        return None
    if dtype not in largest:
        return Packed(x.to(dtype).flatten(2, 3), length, dtype)
    scale = amax(x, (3, 4)) / largest[dtype]
    if largest is V_MAX:  # the kernels' sums lose less with odd blocks negated
        scale[:, :, 1::2] *= -1
    return Packed(rounded(x / scale, dtype).flatten(2, 3), length, dtype, scale.flatten(2))
