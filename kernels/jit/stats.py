"""Each channel's statistics, for SmoothQuant and for FP8. One program sums a whole head, so heads stay independent."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import MAX_SMOOTH_SCALE, SMOOTHING_ROWS, TINY
from ..spec.operands import SmoothingStats, cdiv, padded_width
from .addressing import head_start, load_rows, spread_rows, store_channels, strides_of
from .launch import launcher

SAMPLE, FLOOR, SMALLEST = tl.constexpr(SMOOTHING_ROWS), tl.constexpr(MAX_SMOOTH_SCALE**-2), tl.constexpr(TINY)
TILE, AMAX_ROWS = tl.constexpr(64), tl.constexpr(512)


def smoothing_stats(q: Tensor, k: Tensor, bias: Tensor | None) -> SmoothingStats:
    batch, kv_heads, kv_len, head_dim = k.shape
    found = SmoothingStats(*(k.new_empty(batch, kv_heads, head_dim, dtype=torch.float32) for _ in range(2)))
    launcher(_smoothing_stats, batch * kv_heads)(
        q, strides_of(q), k, strides_of(k), _for_each_head(bias, k), *found,
        kv_heads, q.shape[1] // kv_heads, q.shape[2], kv_len,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), num_warps=8,
    )  # fmt: skip
    return found


def channel_amax(v: Tensor, bias: Tensor | None) -> Tensor:
    batch, kv_heads, kv_len, head_dim = v.shape
    amax = v.new_zeros(batch, kv_heads, head_dim, dtype=torch.float32)
    launcher(_channel_amax, batch * kv_heads * cdiv(kv_len, AMAX_ROWS.value))(
        v,
        strides_of(v),
        _for_each_head(bias, v),
        amax,
        kv_heads,
        kv_len,
        HEAD_DIM=head_dim,
        WIDTH=padded_width(head_dim),
    )
    return amax


def _for_each_head(bias: Tensor | None, k: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(k.shape[:3]).contiguous()


@triton.jit
def _visible(Bias, batch_head, rows, kv_len):
    visible = rows < kv_len
    if Bias is not None:
        visible &= tl.load(Bias + batch_head.to(tl.int64) * kv_len + rows, visible, other=0.0) > float("-inf")
    return visible


@triton.jit(do_not_specialize=["kv_heads", "gqa_group", "q_len", "kv_len"], do_not_specialize_on_alignment=["Bias"])
def _smoothing_stats(
    Q, q_strides, K, k_strides, Bias, KMean, SmoothScale, kv_heads, gqa_group, q_len, kv_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    batch_head = tl.program_id(0)
    batch, head = batch_head // kv_heads, batch_head % kv_heads
    total, seen = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE], tl.float32)
    highest, lowest = (
        tl.full([TILE, WIDTH], float("-inf"), tl.float32),
        tl.full([TILE, WIDTH], float("inf"), tl.float32),
    )
    q_amax = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, SAMPLE, TILE):
        index = first + tl.arange(0, TILE)
        q_start = head_start(Q, q_strides, batch, head * gqa_group + index % gqa_group)
        q = load_rows(q_start, q_strides, spread_rows(index, SAMPLE, q_len), index >= 0, HEAD_DIM, WIDTH)
        q_amax = tl.maximum(q_amax, tl.abs(q.to(tl.float32)))
        rows = spread_rows(index, SAMPLE, kv_len)
        visible = _visible(Bias, batch_head, rows, kv_len)
        k = load_rows(head_start(K, k_strides, batch, head), k_strides, rows, visible, HEAD_DIM, WIDTH).to(tl.float32)
        total += k
        seen += visible.to(tl.float32)
        highest = tl.where(visible[:, None], tl.maximum(highest, k), highest)
        lowest = tl.where(visible[:, None], tl.minimum(lowest, k), lowest)
    k_mean = tl.sum(total, 0) / tl.maximum(tl.sum(seen, 0), 1.0)
    k_amax = tl.maximum(tl.max(highest, 0) - k_mean, k_mean - tl.min(lowest, 0))
    store_channels(KMean, batch_head, k_mean, HEAD_DIM)
    store_channels(SmoothScale, batch_head, tl.sqrt(_relative(k_amax) / _relative(tl.max(q_amax, 0))), HEAD_DIM)


@triton.jit
def _relative(amax):
    return tl.maximum(amax / tl.maximum(tl.max(amax, 0), SMALLEST), FLOOR)


@triton.jit(do_not_specialize=["kv_heads", "kv_len"], do_not_specialize_on_alignment=["Bias"])
def _channel_amax(V, v_strides, Bias, Amax, kv_heads, kv_len, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    parts = tl.cdiv(kv_len, AMAX_ROWS)
    batch_head, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    start = head_start(V, v_strides, batch_head // kv_heads, batch_head % kv_heads)
    amax = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, AMAX_ROWS, TILE):
        rows = part * AMAX_ROWS + first + tl.arange(0, TILE)
        v = load_rows(start, v_strides, rows, _visible(Bias, batch_head, rows, kv_len), HEAD_DIM, WIDTH)
        amax = tl.maximum(amax, tl.abs(v.to(tl.float32)))
    channels = tl.arange(0, WIDTH)
    tl.atomic_max(Amax + batch_head * HEAD_DIM + channels, tl.max(amax, 0), channels < HEAD_DIM, sem="relaxed")
