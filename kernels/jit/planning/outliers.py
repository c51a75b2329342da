"""What finds a head's sinks and outlier keys: its whitening matrix, and the softmax sums of a few queries.

Whitening cancels loud channels against each other, for which bfloat16 has too few bits. So it is done in float16, on
keys that are scaled to a mean variance of 1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import CHANNEL_GROUP, PLAN_ROWS, PROBES, RIDGE, TINY
from ...spec.operands import cdiv, padded_width
from ..addressing import finite, head_start, load_rows, storage_type, strides_of
from ..launch import launch
from ..softmax import UNSET

SAMPLE, QUERIES, TILE = (tl.constexpr(n) for n in (PLAN_ROWS, PROBES, 64))
ADDED, SMALLEST, FLOAT16_MAX = tl.constexpr(RIDGE), tl.constexpr(TINY), tl.constexpr(65504.0)


def mass_and_leverage(k: Tensor, sample: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, length, head_dim = k.shape
    width = padded_width(head_dim)
    side, probes = min(width, CHANNEL_GROUP), probes.to(storage_type(torch.bfloat16, k)).contiguous()
    mean, scale, lse = (k.new_empty(batch, heads, n, dtype=torch.float32) for n in (width, width // side, PROBES))
    whitening = k.new_empty(batch, heads, width, side, dtype=torch.float16)
    sizes = {"HEAD_DIM": head_dim, "WIDTH": width, "SIDE": side, "num_stages": 1}
    launch(_whitening, batch * heads, sample.contiguous(), probes, mean, scale, whitening, lse, **sizes)
    mass, leverage = (k.new_empty(batch, heads, length, dtype=torch.float32) for _ in range(2))
    steps = 8 if width == side else 1  # a loop holds all the matrices in shared memory, and a wide head's do not fit
    launch(
        _mass_and_leverage, batch * heads * cdiv(length, TILE.value * steps),
        k, strides_of(k), probes, mean, scale, whitening, lse, mass, leverage, heads, length, **sizes, STEPS=steps,
    )  # fmt: skip
    return mass, leverage


@triton.jit
def _whitening(
    Sample, Probes, Mean, Scale, Whitening, Lse, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr
):
    batch_head, by_row = tl.program_id(0).to(tl.int64), (0, 0, HEAD_DIM, 1)
    Sample, Probes = Sample + batch_head * SAMPLE * HEAD_DIM, Probes + batch_head * QUERIES * HEAD_DIM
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
    tl.debug_barrier()

    row_max, row_sum = tl.full([QUERIES], UNSET, tl.float32), tl.zeros([QUERIES], tl.float32)
    for first in range(0, SAMPLE, TILE):
        logits = tl.zeros([TILE, QUERIES], tl.float32)
        for channel in tl.static_range(0, WIDTH, SIDE):
            x = _centred(Sample, by_row, first + rows, rows >= 0, Mean, channel, HEAD_DIM, SIDE)
            logits = tl.dot(x.to(Probes.dtype.element_ty), _probes(Probes, channel, HEAD_DIM, SIDE), logits)
        new_max = tl.maximum(row_max, tl.max(logits, 0))
        row_sum, row_max = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[None, :]), 0), new_max
    tl.store(Lse + batch_head * QUERIES + tl.arange(0, QUERIES), row_max + tl.log2(row_sum))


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
def _mass_and_leverage(
    K, strides, Probes, Mean, Scale, Whitening, Lse, Mass, Leverage, heads, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, STEPS: tl.constexpr,
):  # fmt: skip
    parts = tl.cdiv(length, TILE * STEPS)
    head, part, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % parts, tl.program_id(0) // heads // parts
    batch_head = (batch * heads + head).to(tl.int64)
    K, Probes = head_start(K, strides, batch, head), Probes + batch_head * QUERIES * HEAD_DIM
    Mean, Whitening = Mean + batch_head * WIDTH, Whitening + batch_head * WIDTH * SIDE
    lse = tl.load(Lse + batch_head * QUERIES + tl.arange(0, QUERIES)) + tl.log2(length / SAMPLE)
    Scale += batch_head * (WIDTH // SIDE)
    first_group = _group(Scale, Probes, Whitening, 0, HEAD_DIM, SIDE)
    for step in range(STEPS):
        rows = (part * STEPS + step) * TILE + tl.arange(0, TILE)
        logits, leverage = tl.zeros([TILE, QUERIES], tl.float32), tl.zeros([TILE], tl.float32)
        for channel in tl.static_range(0, WIDTH, SIDE):
            x = _centred(K, strides, rows, rows < length, Mean, channel, HEAD_DIM, SIDE)  # [TILE, SIDE]
            if channel == 0:
                scale, probes, whitening = first_group
            else:
                scale, probes, whitening = _group(Scale, Probes, Whitening, channel, HEAD_DIM, SIDE)
            x = _as_float16(x * scale)
            logits, white = tl.dot(x, probes, logits), tl.dot(x, whitening)
            leverage += tl.sum(white * white, 1)
        mass = tl.sum(tl.minimum(tl.exp2(logits - lse[None, :]), 1.0), 1)
        tl.store(Mass + batch_head * length + rows, mass, rows < length)
        tl.store(Leverage + batch_head * length + rows, tl.minimum(leverage, 1e38), rows < length)


@triton.jit
def _group(Scale, Probes, Whitening, channel, HEAD_DIM: tl.constexpr, SIDE: tl.constexpr):
    """For SIDE channels: the keys' scale, the probes divided by it, and the whitening matrix."""
    scale, channels = tl.load(Scale + channel // SIDE), tl.arange(0, SIDE)
    whitening = tl.load(Whitening + (channel + channels[:, None]) * SIDE + channels[None, :])
    return scale, _as_float16(_probes(Probes, channel, HEAD_DIM, SIDE) / scale), whitening


@triton.jit
def _as_float16(x):
    return tl.clamp(x, -FLOAT16_MAX, FLOAT16_MAX).to(tl.float16)


@triton.jit
def _centred(X, strides, rows, in_bounds, Mean, channel, HEAD_DIM: tl.constexpr, SIDE: tl.constexpr):
    x = finite(load_rows(X, strides, rows, in_bounds, HEAD_DIM, SIDE, channel))
    return x - tl.load(Mean + channel + tl.arange(0, SIDE))[None, :]


@triton.jit
def _probes(Probes, channel, HEAD_DIM: tl.constexpr, SIDE: tl.constexpr):
    rows = tl.arange(0, QUERIES)
    return load_rows(Probes, (0, 0, HEAD_DIM, 1), rows, rows >= 0, HEAD_DIM, SIDE, channel).T
