"""Each channel's statistics, from sampled rows. One program takes a whole head, so heads stay independent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import LEAST_RANGE, NO_TOKEN, SMOOTHING_ROWS, TINY, TRIM, V_HEADROOM, V_ROWS
from ..spec.operands import ChannelStats, padded_width
from .addressing import finite, head_start, is_finite, load_rows, scratch, spread_rows, store_channels, strides_of
from .launch import launch

SAMPLE, V_SAMPLE, TILE = tl.constexpr(SMOOTHING_ROWS), tl.constexpr(V_ROWS), tl.constexpr(64)
FLOOR, SMALLEST = tl.constexpr(LEAST_RANGE), tl.constexpr(TINY)
REACH, NONE, HEADROOM = tl.constexpr(TRIM), tl.constexpr(NO_TOKEN), tl.constexpr(V_HEADROOM)


def channel_stats(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, reads_k: bool) -> ChannelStats:
    batch, kv_heads, kv_len, head_dim = v.shape
    shape = batch, kv_heads, head_dim
    stats = ChannelStats(
        *(scratch(v, *shape) if wanted else None for wanted in (reads_k,) * 3 + (True,) * 4),
        scratch(v, batch, kv_heads),
        scratch(v, batch, kv_heads, 3, head_dim, dtype=torch.int32),
    )
    launch(
        _channel_stats, batch * kv_heads,
        *((q, strides_of(q), k, strides_of(k)) if reads_k else (None,) * 4), v, strides_of(v),
        bias, None if bias is None else bias.shape[2], stats,
        kv_heads, q.shape[1] // kv_heads, q.shape[2], kv_len,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), num_warps=8,
    )  # fmt: skip
    return stats


@triton.jit(do_not_specialize=["kv_heads", "gqa_group", "q_len", "kv_len"])
def _channel_stats(
    Q, q_strides, K, k_strides, V, v_strides, Bias, bias_stride, stats, kv_heads, gqa_group, q_len, kv_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    batch_head = tl.program_id(0)
    batch, head = batch_head // kv_heads, batch_head % kv_heads
    if Bias is not None:
        Bias += batch_head.to(tl.int64) * bias_stride
    if K is not None:
        total, seen = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE], tl.float32)
        highest, q_amax = tl.full([TILE, WIDTH], float("-inf"), tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
        lowest = -highest
        for first in range(0, SAMPLE, TILE):
            index = first + tl.arange(0, TILE)
            q_start = head_start(Q, q_strides, batch, head * gqa_group + index % gqa_group)
            q = finite(load_rows(q_start, q_strides, spread_rows(index, SAMPLE, q_len), index >= 0, HEAD_DIM, WIDTH))
            q_amax = tl.maximum(q_amax, tl.abs(q))
            rows = spread_rows(index, SAMPLE, kv_len)
            visible = _visible(Bias, rows, kv_len)
            k = finite(load_rows(head_start(K, k_strides, batch, head), k_strides, rows, visible, HEAD_DIM, WIDTH))
            total += k
            seen += visible.to(tl.float32)
            highest = tl.where(visible[:, None], tl.maximum(highest, k), highest)
            lowest = tl.where(visible[:, None], tl.minimum(lowest, k), lowest)
        k_mean = tl.sum(total, 0) / tl.maximum(tl.sum(seen, 0), 1.0)
        k_amax = tl.maximum(tl.max(highest, 0) - k_mean, k_mean - tl.min(lowest, 0))
        k_range, q_range = _relative(k_amax), _relative(tl.max(q_amax, 0))
        exists = tl.arange(0, WIDTH) < HEAD_DIM
        k_size, q_size = k_range / _geometric_mean(k_range, exists), q_range / _geometric_mean(q_range, exists)
        reach = tl.sqrt(tl.max(k_size * q_size, 0))
        smooth_scale = tl.minimum(tl.maximum(k_size / reach, 1.0), reach / q_size)  # see `reference.stats`
        store_channels(stats.k_mean, batch_head, k_mean, HEAD_DIM)
        store_channels(stats.k_range, batch_head, k_range, HEAD_DIM)
        store_channels(stats.smooth_scale, batch_head, smooth_scale, HEAD_DIM)

    rows = spread_rows(tl.arange(0, V_SAMPLE), V_SAMPLE, kv_len)
    visible = _visible(Bias, rows, kv_len)
    v = finite(load_rows(head_start(V, v_strides, batch, head), v_strides, rows, visible, HEAD_DIM, WIDTH))
    counted = tl.broadcast_to(visible[:, None], V_SAMPLE, WIDTH)
    v_mean, deviation = _mean_and_deviation(v, counted)  # [WIDTH]
    v_mean, deviation = _mean_and_deviation(v, counted & (tl.abs(v - v_mean[None, :]) <= deviation[None, :] * REACH))
    varies = deviation > 1e-37
    store_channels(stats.v_mean, batch_head, v_mean, HEAD_DIM)
    v_scale = tl.maximum(deviation, _geometric_mean(deviation, varies) / 2)
    store_channels(stats.v_scale, batch_head, v_scale, HEAD_DIM)
    store_channels(stats.v_step, batch_head, usual_v_step(v_scale), HEAD_DIM)

    step = (tl.maximum(deviation, 1e-37).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    coarse = tl.floor(v_mean / step + 0.5) * step
    store_channels(stats.v_coarse_mean, batch_head, tl.where(varies & is_finite(coarse), coarse, v_mean), HEAD_DIM)

    tl.store(stats.v_amax + batch_head, 0.0)
    for kind in tl.static_range(3):
        store_channels(stats.non_finite, 3 * batch_head + kind, tl.full([WIDTH], NONE, tl.int32), HEAD_DIM)


@triton.jit
def usual_v_step(v_scale):
    return tl.minimum(v_scale * HEADROOM, 1e37)


@triton.jit
def _visible(Bias, rows, kv_len):
    visible = rows < kv_len
    if Bias is not None:
        visible &= tl.load(Bias + rows, visible, other=0.0) > float("-inf")
    return visible


@triton.jit
def _relative(amax):
    return tl.maximum(amax / tl.maximum(tl.max(amax, 0), SMALLEST), FLOOR)


@triton.jit
def _geometric_mean(x, counted):
    return tl.exp2(tl.sum(tl.where(counted, tl.log2(x), 0.0), 0) / tl.maximum(tl.sum(counted.to(tl.float32), 0), 1.0))


@triton.jit
def _mean_and_deviation(x, counted):
    count = tl.maximum(tl.sum(counted.to(tl.float32), 0), 1.0)
    mean = tl.sum(tl.where(counted, x, 0.0), 0) / count
    return mean, tl.sum(tl.where(counted, tl.abs(x - mean[None, :]), 0.0), 0) / count
