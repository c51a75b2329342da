"""Each key's leverage, which finds a head's outlier keys: its squared norm once the keys are whitened.

Whitening cancels loud channels against each other, for which bfloat16 has too few bits. So it is done in float16, on
keys that are scaled to a mean variance of 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import CHANNEL_GROUP, PLAN_ROWS, RIDGE, TINY
from ...spec.operands import cdiv, padded_width
from ..addressing import finite, head_start, load_rows, scratch, strides_of
from ..launch import launch

SAMPLE, TILE = tl.constexpr(PLAN_ROWS), tl.constexpr(64)
ADDED, SMALLEST, FLOAT16_MAX = tl.constexpr(RIDGE), tl.constexpr(TINY), tl.constexpr(65504.0)


def leverage(k: Tensor, sample: Tensor) -> Tensor:
    batch, heads, length, head_dim = k.shape
    width = padded_width(head_dim)
    side = min(width, CHANNEL_GROUP)
    mean, scale, out = (scratch(k, batch, heads, size) for size in (width, width // side, length))
    whitening = scratch(k, batch, heads, width, side, dtype=torch.float16)
    sizes = {"HEAD_DIM": head_dim, "WIDTH": width, "SIDE": side, "num_stages": 1}
    launch(_whitening, batch * heads, sample.contiguous(), mean, scale, whitening, **sizes, num_warps=8)
    steps = 8 if width == side else 1  # a loop holds all the matrices in shared memory, and a wide head's do not fit
    launch(
        _leverage, batch * heads * cdiv(length, TILE.value * steps),
        k, strides_of(k), mean, scale, whitening, out, heads, length, **sizes, STEPS=steps,
    )  # fmt: skip
    return out


@triton.jit
def _whitening(Sample, Mean, Scale, Whitening, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr):
    batch_head, by_row = tl.program_id(0).to(tl.int64), (0, 0, HEAD_DIM, 1)
    Sample += batch_head * SAMPLE * HEAD_DIM
    Mean, Whitening = Mean + batch_head * WIDTH, Whitening + batch_head * WIDTH * SIDE
    rows, channels = tl.arange(0, TILE), tl.arange(0, SIDE)
    for channel in tl.static_range(0, WIDTH, SIDE):
        total, amax = tl.zeros([TILE, SIDE], tl.float32), tl.zeros([TILE, SIDE], tl.float32)
        for first in range(0, SAMPLE, TILE):
            x = load_rows(Sample, by_row, first + rows, rows >= 0, HEAD_DIM, SIDE, channel).to(tl.float32)
            total, amax = total + x, tl.maximum(amax, tl.abs(x))
        mean, unit = tl.sum(total, 0) / SAMPLE, 1 / tl.maximum(tl.max(tl.max(amax, 0), 0), SMALLEST)
        covariance = tl.zeros([SIDE, SIDE], tl.float32)
        for first in range(0, SAMPLE, TILE):
            x = load_rows(Sample, by_row, first + rows, rows >= 0, HEAD_DIM, SIDE, channel).to(tl.float32)
            x = ((x - mean[None, :]) * unit).to(tl.float16)
            covariance = tl.dot(x.T, x, covariance)
        trace = tl.sum(tl.where(channels[:, None] == channels[None, :], covariance, 0.0))
        variance = tl.maximum(trace / (SAMPLE * SIDE), 1e-20 / ADDED)
        tl.store(Mean + channel + channels, mean)
        tl.store(Scale + (batch_head * WIDTH + channel) // SIDE, tl.minimum(unit * tl.rsqrt(variance), 1e38))
        places = (channel + channels[None, :]) * SIDE + channels[:, None]
        tl.store(Whitening + places, _inverse_cholesky(covariance / (SAMPLE * variance)))


@triton.jit
def _inverse_cholesky(a):
    """With a ridge. Gaussian elimination in place leaves the inverse of LDL's L below the diagonal, and D on it."""
    index = tl.arange(0, a.shape[0])
    rows, columns = index[:, None], index[None, :]
    a += tl.where(rows == columns, ADDED, 0.0)
    for j in range(a.shape[0]):
        row, column = tl.sum(tl.where(rows == j, a, 0.0), 0), tl.sum(tl.where(columns == j, a, 0.0), 1)
        factor = (column / tl.maximum(tl.sum(tl.where(index == j, row, 0.0), 0), ADDED))[:, None]
        a = tl.where(rows > j, tl.where(columns == j, -factor, a - factor * row[None, :]), a)
    pivots = tl.maximum(tl.sum(tl.where(rows == columns, a, 0.0), 1), ADDED)
    return tl.where(rows > columns, a, (rows == columns).to(tl.float32)) * tl.rsqrt(pivots)[:, None]


@triton.jit(do_not_specialize=["heads", "length"])
def _leverage(
    K, strides, Mean, Scale, Whitening, Out, heads, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    parts = tl.cdiv(length, TILE * STEPS)
    head, part, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % parts, tl.program_id(0) // heads // parts
    batch_head, K = (batch * heads + head).to(tl.int64), head_start(K, strides, batch, head)
    first_group = _group(Mean, Scale, Whitening, batch_head * WIDTH, SIDE)
    for step in range(STEPS):
        rows, total = (part * STEPS + step) * TILE + tl.arange(0, TILE), tl.zeros([TILE], tl.float32)
        for channel in tl.static_range(0, WIDTH, SIDE):
            if channel == 0:
                mean, scale, whitening = first_group
            else:
                mean, scale, whitening = _group(Mean, Scale, Whitening, batch_head * WIDTH + channel, SIDE)
            x = finite(load_rows(K, strides, rows, rows < length, HEAD_DIM, SIDE, channel))  # [TILE, SIDE]
            white = tl.dot(tl.clamp((x - mean[None, :]) * scale, -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16), whitening)
            total += tl.sum(white * white, 1)
        tl.store(Out + batch_head * length + rows, tl.minimum(total, 1e38), rows < length)


@triton.jit
def _group(Mean, Scale, Whitening, first, SIDE: tl.constexpr):
    """For SIDE channels from `first`, counting through the heads: the keys' mean, their scale and the whitening."""
    channels = tl.arange(0, SIDE)
    whitening = tl.load(Whitening + (first + channels[:, None]) * SIDE + channels[None, :])
    return tl.load(Mean + first + channels), tl.load(Scale + first // SIDE), whitening
