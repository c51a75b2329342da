"""Gathering, centring and quantising k and v, and the moments of their blocks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import NO_TOKEN, SKETCHES, V_LIMIT
from ..spec.layout import in_blocks, take_rows
from ..spec.operands import ChannelStats, KeyMoments, Keys, Packed, PackSpec, cdiv
from ..spec.precision import QK_MAX, V_MAX
from .quantize import amax, finite, rounded, widened


def pack(
    k: Tensor | None,
    v: Tensor | None,
    bias: Tensor | None,
    stats: ChannelStats,
    spec: PackSpec,
    order: Tensor | None = None,
    sketches: Tensor | None = None,
) -> tuple[Keys, KeyMoments]:
    """Keys become (k - k_mean) / smooth_scale, and scaled values (v - v_mean) / v_scale or / v_step.

    `order` is int32 (batch, kv_heads, any), and `sketches` is `QueryMoments.sketch`. The bias weights the moments, and
    a hidden row becomes zeros. In the result, k or v is None where the spec makes no copy of it.
    """
    x = v if k is None else k
    assert x is not None
    tokens = torch.arange(x.shape[2], device=x.device).expand(x.shape[:3]) if order is None else order.long()
    length = tokens.shape[2] + spec.gathered
    padding = cdiv(length, spec.block) * spec.block - tokens.shape[2]
    ordered = x.new_zeros(tokens.shape, dtype=torch.float32) if bias is None else bias.gather(2, tokens)
    ordered, tokens = F.pad(ordered, (0, padding), value=-math.inf), F.pad(tokens, (0, padding))
    log_weights = in_blocks(ordered[..., None], spec.block) * math.log(2)
    visible, weights = log_weights > -math.inf, log_weights.softmax(3).nan_to_num()  # (batch, heads, blocks, block, 1)
    found = {"log_weight": log_weights[..., 0].logsumexp(3) / math.log(2)} if spec.moments else {}

    def gathered(x: Tensor) -> Tensor:
        return in_blocks(take_rows(x, tokens).float(), spec.block).where(visible, 0)

    def note_first(kind: int, where: Tensor) -> None:
        if where.any():
            stats.non_finite[:, :, kind] = in_blocks(tokens[..., None], spec.block).where(where, NO_TOKEN).amin((2, 3))

    packed: list[Any] = [None, None, ordered if spec.gathered else bias, None]
    if k is not None:
        k = gathered(k)
        note_first(1, k.isnan() | k.isposinf())
        note_first(2, k.isnan() | k.isneginf())
        k = finite(k)
        if "k_mean" in spec.moments:
            found["k_mean"] = (weights * k).sum(3)
        if sketches is not None:
            squares = mean_squared_products((k - found["k_mean"][:, :, :, None]).where(visible, 0), sketches)
            packed[3], found["variance"] = squares.sqrt().flatten(2), (weights[..., 0] * squares).sum(3)
        packed[0] = spec.k_dtype and packed_keys(k, visible, stats, spec.k_dtype, spec.rotate, spec.gathered, length)
    if v is not None:
        v = gathered(v)
        note_first(0, ~v.isfinite())
        v = finite(v)
        torch.maximum(stats.v_amax, v.abs().amax((2, 3, 4)), out=stats.v_amax)
        if "v_mean" in spec.moments:
            found["v_mean"] = (weights * v).sum(3)
        if spec.centre_v:
            centre = stats.v_mean if spec.v_dtype in V_MAX or spec.half_sums else stats.v_coarse_mean
            v = (v - centre[:, :, None, None]).where(visible, 0)
        if spec.half_sums:
            v = v / torch.maximum(stats.v_step, v.abs().amax((2, 3)) / V_LIMIT, out=stats.v_step)[:, :, None, None]
        if spec.v_dtype is not None and spec.v_dtype in V_MAX:
            v = v / stats.v_scale[:, :, None, None]
            scale = amax(v, (3, 4)) / V_MAX[spec.v_dtype]
            scale[:, :, 1::2] *= -1  # as in the kernels, whose sums then lose less
            values = rounded(widened(v / scale), spec.v_dtype).flatten(2, 3)
            packed[1] = Packed(values, length, spec.v_dtype, scale.flatten(2), spec.block)
        elif spec.v_dtype is not None:
            packed[1] = Packed(widened(v).to(spec.v_dtype).flatten(2, 3), length, spec.v_dtype)
    return Keys._make(packed), KeyMoments(**found)


def mean_squared_products(x: Tensor, sketches: Tensor) -> Tensor:
    """Of each row of x, (batch, kv_heads, blocks, rows, head_dim), with an even sample of its heads' sketches."""
    sketches = sketches.unflatten(1, (x.shape[1], -1)).flatten(2, 3)
    some = sketches[:, :, None, torch.arange(SKETCHES, device=x.device) * sketches.shape[2] // SKETCHES]
    return finite((x @ some.mT).square().mean(4))


def packed_keys(
    k: Tensor, visible: Tensor, stats: ChannelStats, dtype: torch.dtype, rotate: bool, by_key: bool, length: int
) -> Packed:
    """k is (batch, kv_heads, blocks, block, head_dim)."""
    if stats.k_mean is not None and stats.smooth_scale is not None:
        k = (k - stats.k_mean[:, :, None, None]).where(visible, 0) / stats.smooth_scale[:, :, None, None]
    k = widened(k, rotate)
    if dtype not in QK_MAX:
        return Packed(k.to(dtype).flatten(2, 3), length, dtype)
    scale = amax(k, 4 if by_key else (3, 4)) / QK_MAX[dtype]
    return Packed(rounded(k / scale, dtype).flatten(2, 3), length, dtype, scale.flatten(2), 1 if by_key else k.shape[3])
