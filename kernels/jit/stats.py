"""Statistics of each head's channels. One program sums for one head, so that its bits never depend on the others."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import MAX_BALANCE, SURVEY_ROWS, TINY
from ..spec.operands import Survey, blocks_in, padded_width
from .addressing import head_start, load_rows, spread_rows, store_channels, strides_of
from .launch import launcher

SAMPLE, FLOOR, SMALLEST = tl.constexpr(SURVEY_ROWS), tl.constexpr(MAX_BALANCE**-2), tl.constexpr(TINY)
TILE, PEAK_ROWS = tl.constexpr(64), tl.constexpr(512)


def survey(q: Tensor, k: Tensor, bias: Tensor | None) -> Survey:
    batch, kv_heads, kv_len, head_dim = k.shape
    found = Survey(*(k.new_empty(batch, kv_heads, head_dim, dtype=torch.float32) for _ in range(2)))
    launcher(_survey, batch * kv_heads)(
        q, strides_of(q), k, strides_of(k), _for_each_head(bias, k), *found,
        kv_heads, q.shape[1] // kv_heads, q.shape[2], kv_len, head_dim, padded_width(head_dim), num_warps=8,
    )  # fmt: skip
    return found


def channel_peaks(v: Tensor, bias: Tensor | None) -> Tensor:
    batch, kv_heads, kv_len, head_dim = v.shape
    peaks = v.new_zeros(batch, kv_heads, head_dim, dtype=torch.float32)
    launcher(_channel_peaks, batch * kv_heads * blocks_in(kv_len, PEAK_ROWS.value))(
        v, strides_of(v), _for_each_head(bias, v), peaks, kv_heads, kv_len, head_dim, padded_width(head_dim)
    )
    return peaks


def _for_each_head(bias: Tensor | None, k: Tensor) -> Tensor | None:
    return None if bias is None else bias.expand(k.shape[:3]).contiguous()


@triton.jit
def _visible(Bias, pair, rows, kv_len):
    visible = rows < kv_len
    if Bias is not None:
        visible &= tl.load(Bias + pair.to(tl.int64) * kv_len + rows, visible, other=0.0) > float("-inf")
    return visible


@triton.jit(do_not_specialize=["kv_heads", "sharing", "q_len", "kv_len"], do_not_specialize_on_alignment=["Bias"])
def _survey(
    Q, q_strides, K, k_strides, Bias, Centre, Balance, kv_heads, sharing, q_len, kv_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    pair = tl.program_id(0)
    batch, head = pair // kv_heads, pair % kv_heads
    total, seen = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE], tl.float32)
    highest, lowest = (
        tl.full([TILE, WIDTH], float("-inf"), tl.float32),
        tl.full([TILE, WIDTH], float("inf"), tl.float32),
    )
    q_peak = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, SAMPLE, TILE):
        serial = first + tl.arange(0, TILE)
        q_start = head_start(Q, q_strides, batch, head * sharing + serial % sharing)
        q = load_rows(q_start, q_strides, spread_rows(serial, SAMPLE, q_len), serial >= 0, HEAD_DIM, WIDTH)
        q_peak = tl.maximum(q_peak, tl.abs(q.to(tl.float32)))
        rows = spread_rows(serial, SAMPLE, kv_len)
        visible = _visible(Bias, pair, rows, kv_len)
        k = load_rows(head_start(K, k_strides, batch, head), k_strides, rows, visible, HEAD_DIM, WIDTH).to(tl.float32)
        total += k
        seen += visible.to(tl.float32)
        highest = tl.where(visible[:, None], tl.maximum(highest, k), highest)
        lowest = tl.where(visible[:, None], tl.minimum(lowest, k), lowest)
    centre = tl.sum(total, 0) / tl.maximum(tl.sum(seen, 0), 1.0)
    k_peak = tl.maximum(tl.max(highest, 0) - centre, centre - tl.min(lowest, 0))
    store_channels(Centre, pair, centre, HEAD_DIM)
    store_channels(Balance, pair, tl.sqrt(_relative(k_peak) / _relative(tl.max(q_peak, 0))), HEAD_DIM)


@triton.jit
def _relative(peaks):
    return tl.maximum(peaks / tl.maximum(tl.max(peaks, 0), SMALLEST), FLOOR)


@triton.jit(do_not_specialize=["kv_heads", "kv_len"], do_not_specialize_on_alignment=["Bias"])
def _channel_peaks(V, v_strides, Bias, Peaks, kv_heads, kv_len, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    parts = tl.cdiv(kv_len, PEAK_ROWS)
    pair, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    start = head_start(V, v_strides, pair // kv_heads, pair % kv_heads)
    peaks = tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, PEAK_ROWS, TILE):
        rows = part * PEAK_ROWS + first + tl.arange(0, TILE)
        v = load_rows(start, v_strides, rows, _visible(Bias, pair, rows, kv_len), HEAD_DIM, WIDTH)
        peaks = tl.maximum(peaks, tl.abs(v.to(tl.float32)))
    channels = tl.arange(0, WIDTH)
    tl.atomic_max(Peaks + pair * HEAD_DIM + channels, tl.max(peaks, 0), channels < HEAD_DIM, sem="relaxed")
