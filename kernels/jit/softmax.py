"""One tile's step of the online softmax of FlashAttention (Dao et al., 2022), in log2 units."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..spec.precision import FP8, P_MAX
from .products import as_8bit_operand, product, row_sums

UNSET = tl.constexpr(-3e38)  # finite, so that a row which has seen no key yet subtracts without NaN
VANISHED = tl.constexpr(1e-12)  # a row's sum this small has lost its precision
INT8_P_MAX, FP8_P_MAX = tl.constexpr(P_MAX[torch.int8]), tl.constexpr(P_MAX[FP8])


class Softmax(NamedTuple):
    """The state that a loop over keys carries. acc / row_sum is the output, whatever row_max is."""

    acc: Any  # [rows, WIDTH]: the sum of p * v, where p = 2 ** (logit - row_max)
    row_sum: Any  # [rows]: the sum of p
    row_max: Any  # [rows]: the running maximum of the logits, or a fixed shift in its place


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr, SUMS: tl.constexpr):
    return Softmax(tl.zeros([ROWS, WIDTH], SUMS), tl.zeros([ROWS], tl.float32), tl.full([ROWS], UNSET, tl.float32))


@triton.jit
def add_tile(state, logits, tile_max, v, form):
    """Adds logits [rows, TILE_K] and 16-bit v [TILE_K, WIDTH]."""
    new_max = tl.maximum(state.row_max, tile_max)
    alpha = tl.exp2(state.row_max - new_max)  # [rows]
    p = tl.exp2(logits - new_max[:, None])  # [rows, TILE_K]
    acc = tl.dot(p.to(v.dtype), v, state.acc * alpha.to(form.PV_SUMS)[:, None], out_dtype=form.PV_SUMS)
    return Softmax(acc, state.row_sum * alpha + weight_sums(p, v.dtype, form), new_max)


@triton.jit
def weight_sums(p, DTYPE: tl.constexpr, form):
    """[rows]. With SUM_ROUNDED, p is summed as it was multiplied, so that a constant in v passes through exactly."""
    return tl.max(row_sums(p.to(DTYPE), form.PV_SUMS), 1).to(tl.float32) if form.SUM_ROUNDED else tl.sum(p, 1)


@triton.jit
def sums_from_zero(state):
    """A long float16 sum would lose its small terms. So each window of keys starts afresh, and `folded` adds it."""
    if state.acc.dtype == tl.float16:
        state = Softmax(tl.zeros_like(state.acc), tl.zeros_like(state.row_sum), state.row_max)
    return state


@triton.jit
def folded(state, window):
    """The state after a window that began with `sums_from_zero`. In float16, its acc is already divided by row_sum."""
    if state.acc.dtype == tl.float16:
        before = state.row_sum * tl.exp2(state.row_max - window.row_max)
        total = before + window.row_sum
        unit = 1 / tl.where(total == 0, 1.0, total)
        acc = state.acc.to(tl.float32) * (before * unit)[:, None] + window.acc.to(tl.float32) * unit[:, None]
        window = Softmax(acc.to(tl.float16), total, window.row_max)
    return window


@triton.jit
def add_8bit_tile(state, logits, v, v_scale, FP8_SUMS: tl.constexpr):
    """As `add_tile`. 8 bits span too little for the keys behind a sink, so p is rounded against its tile's maximum.

    Each tile is summed from zero and added in float32: tensor cores keep only 14 bits of a running FP8 sum.
    """
    LARGEST: tl.constexpr = INT8_P_MAX if v.dtype == tl.int8 else FP8_P_MAX
    tile_max = tl.maximum(tl.max(logits, 1), UNSET)
    p = tl.exp2(logits - tile_max[:, None])  # [rows, TILE_K]
    new_max = tl.maximum(state.row_max, tile_max)
    alpha, weight = tl.exp2(state.row_max - new_max), tl.exp2(tile_max - new_max)  # [rows]
    pv = product(as_8bit_operand(p * LARGEST, v.dtype), v, FP8_SUMS)  # [rows, WIDTH]
    acc = state.acc * alpha[:, None] + pv * (weight * (v_scale / LARGEST))[:, None]
    return Softmax(acc, state.row_sum * alpha + tl.max(row_sums(p.to(tl.float16), tl.float32), 1) * weight, new_max)


@triton.jit
def no_overflow(state):
    """Whether no row's sum has vanished or overflowed, and row_max is small enough to cancel exactly in an FMA."""
    bounded = state.row_sum + tl.sum(tl.abs(state.acc), 1) < 1e36
    valid = bounded & (state.row_sum > VANISHED) & (tl.abs(state.row_max) < 65536.0)
    return tl.min(valid.to(tl.int32), 0) == 1


@triton.jit
def kept_if(ok, state):
    """The state, or an empty one."""
    return Softmax(tl.where(ok, state.acc, 0.0), tl.where(ok, state.row_sum, 0.0), tl.where(ok, state.row_max, UNSET))


@triton.jit
def log_sum(state):
    """The LSE [rows]. A row that saw no key has -inf."""
    return state.row_max + tl.log2(state.row_sum)


@triton.jit
def normalized(state):
    """The output [rows, WIDTH]. A row that saw no key gives zeros."""
    return state.acc * (1.0 / tl.where(state.row_sum == 0, 1.0, state.row_sum))[:, None]


@triton.jit
def joined_parts(Out, Lse, first, step, COUNT: tl.constexpr, WIDTH: tl.constexpr):
    """The output [len(first), WIDTH] and LSE of one softmax, from COUNT parts (split-K) that lie `step` apart."""
    row_max = tl.full(first.shape, UNSET, tl.float32)
    for part in tl.static_range(COUNT):
        row_max = tl.maximum(row_max, tl.load(Lse + first + part * step))
    acc, total = tl.zeros([first.shape[0], WIDTH], tl.float32), tl.zeros(first.shape, tl.float32)
    for part in tl.static_range(COUNT):
        weight = tl.exp2(tl.load(Lse + first + part * step) - row_max)
        acc += weight[:, None] * tl.load(Out + (first + part * step)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
        total += weight
    return normalized(Softmax(acc, total, row_max)), row_max + tl.log2(total)
