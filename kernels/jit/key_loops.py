"""The inner loops, over the tiles of one source of keys.

`whole_tiles` does nearly all the work. Where `pv_loop` allows, it subtracts a fixed shift, not a running maximum,
so it never rescales. `any_tiles` takes what needs a mask, and redoes every tile where that shift has overflowed.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..spec.operands import Operands
from ..spec.precision import FP8
from .kv import block_scale, column_bias, load_tile, load_transposed, load_values, score_tile, tile_logits
from .products import MAGIC, as_8bit_operand, product, product_plus_magic, row_sums
from .softmax import FP8_P_MAX, INT8_P_MAX, UNSET, Softmax, add_8bit_tile, add_tile

INT8_HEADROOM, FP8_HEADROOM = (tl.constexpr(math.log2(largest.value)) for largest in (INT8_P_MAX, FP8_P_MAX))
PV_LOOPS = {torch.float16: "running maximum", torch.int8: "int8", FP8: "fp8"}


class RowMask(NamedTuple):
    """For a tile whose rows each have their own kept blocks."""

    SkipBias: Any  # one head's `Tail.lift`, which is -inf for a kept block
    q_block: Any  # [rows]
    block_stride: Any
    takes_skipped: Any  # whether the rows attend to the skipped blocks, with that bias, or to the kept ones


def pv_loop(operands: Operands) -> str:
    """The PV of `whole_tiles`. Float16 lacks the range for a fixed shift, and `row_sum` needs the true maximum."""
    return PV_LOOPS.get(operands.keys.v.dtype, "fixed shift") if operands.normalize else "running maximum"


@triton.jit
def whole_tiles(
    state, q, q_scale, kv, at, Lut, first, stop,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, PV: tl.constexpr, FP8_SUMS: tl.constexpr, STAGES: tl.constexpr,
    row_mask=None, SUM_ROUNDED: tl.constexpr = False,
):  # fmt: skip
    """The caller checks the result with `no_overflow`. SUM_ROUNDED is as in `add_tile`."""
    if PV == "int8":
        state = _int8_tiles(state, q, q_scale, kv, at, Lut, first, stop, row_mask, BLOCK_K, TILE_K, STAGES)
    else:
        for index in tl.range(first, stop, num_stages=STAGES):
            start = _tile_start(Lut, index, BLOCK_K, TILE_K)
            logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
            v = load_values(kv, at, start, BLOCK_K, TILE_K, WIDTH=q.shape[1], MASKED=False)  # [TILE_K, WIDTH]
            row_bias = _row_bias(row_mask, start, BLOCK_K)
            if PV == "running maximum":
                state = add_tile(state, logits, tile_max, v, row_bias, SUM_ROUNDED)
            elif PV == "fixed shift":
                p = tl.exp2(logits - (state.row_max - row_bias)[:, None])  # [TILE_Q, TILE_K]
                acc = tl.dot(p.to(v.dtype), v, state.acc)
                total = tl.max(row_sums(p.to(v.dtype)), 1) if SUM_ROUNDED else tl.sum(p, 1)
                state = Softmax(acc, state.row_sum + total, state.row_max)
            else:  # FP8, against the tile's own maximum
                tile_shift = tl.maximum(tile_max, UNSET) - FP8_HEADROOM  # [TILE_Q]
                p, weight = tl.exp2(logits - tile_shift[:, None]), tl.exp2(tile_shift - (state.row_max - row_bias))
                pv = product(as_8bit_operand(p, v.dtype), v, FP8_SUMS)  # [TILE_Q, WIDTH]
                acc = tl.fma(pv, (weight * block_scale(kv.VScale, at, start, BLOCK_K))[:, None], state.acc)
                total = tl.max(row_sums(p.to(tl.float16)), 1) if SUM_ROUNDED else tl.sum(p, 1)
                state = Softmax(acc, state.row_sum + weight * total, state.row_max)
    return state


@triton.jit
def _int8_tiles(
    state, q, q_scale, kv, at, Lut, first, stop, row_mask,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """Both products in INT8, with p in 7 bits against its tile's maximum.

    At that rate the scalar instructions set the pace. So products come as MAGIC + their value, which needs no
    conversion, and MAGIC is taken off once a row.

    Rows are summed before rounding, so a weight that rounds to zero goes to the mean of v, which was taken off. Sums of
    the rounded weights would give it to the nearest keys, which sharpens every row and costs a clip 5 dB.
    """
    ROWS: tl.constexpr = q.shape[0]
    HALF: tl.constexpr = q.shape[1] // 2
    low, high = state.acc.reshape(ROWS, 2, HALF).permute(0, 2, 1).split()  # half of P.V at a time needs fewer registers
    sums, excess, largest_scale = tl.zeros([ROWS, 8], tl.float32), tl.zeros([ROWS], tl.float32), 0.0
    for index in tl.range(first, stop, num_stages=STAGES):
        start = _tile_start(Lut, index, BLOCK_K, TILE_K)
        if kv.Bias is None:
            k = load_tile(kv.K, kv.k_strides, at, start, TILE_K, WIDTH=q.shape[1], MASKED=False)
            k_scale = block_scale(kv.KScale, at, start, BLOCK_K)
            qk, scale, largest_scale = product_plus_magic(q, k.T), q_scale * k_scale, tl.maximum(largest_scale, k_scale)
            top = tl.fma(tl.max(qk, 1) + 2, scale, -INT8_HEADROOM)  # 2 outweighs its rounding, so p stays below 128
            p = tl.exp2(tl.fma(qk, scale[:, None], -top[:, None]))  # [TILE_Q, TILE_K]
            tile_shift = tl.fma(scale, -MAGIC, top)  # [TILE_Q]
        else:
            logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, "float32", MASKED=False)
            tile_shift = tl.maximum(tile_max, UNSET) - INT8_HEADROOM
            p = tl.exp2(logits - tile_shift[:, None])
        weight = tl.exp2(tile_shift - (state.row_max - _row_bias(row_mask, start, BLOCK_K)))
        sums = tl.fma(tl.sum(p.reshape(ROWS, TILE_K // 8, 8), 1), weight[:, None], sums)  # within each thread
        p8, weight = as_8bit_operand(p, tl.int8), weight * block_scale(kv.VScale, at, start, BLOCK_K)
        v = load_transposed(kv, at, start, 0, BLOCK_K, TILE_K, 2 * HALF, HALF)  # [TILE_K, HALF]
        low = tl.fma(product_plus_magic(p8, v), weight[:, None], low)
        v = load_transposed(kv, at, start, HALF, BLOCK_K, TILE_K, 2 * HALF, HALF)
        high = tl.fma(product_plus_magic(p8, v), weight[:, None], high)
        excess = tl.fma(weight, MAGIC, excess)
    acc = tl.join(low, high).permute(0, 2, 1).reshape(ROWS, 2 * HALF) - excess[:, None]
    # With so large a scale, the margin above takes much of p's range: such a row must be redone.
    total = tl.where(q_scale * largest_scale > 0.25, float("inf"), tl.sum(sums, 1))
    return Softmax(acc, state.row_sum + total, state.row_max)


@triton.jit
def any_tiles(
    state, q, q_scale, kv, at, Lut, first, stop, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr,
    causal_rows=None, row_mask=None, SUM_ROUNDED: tl.constexpr = False,
):  # fmt: skip
    """With masks and a running maximum. It has one stage, to leave registers to the hot loop."""
    for index in tl.range(first, stop, num_stages=1):
        start = _tile_start(Lut, index, BLOCK_K, TILE_K)
        columns = start + tl.arange(0, TILE_K)  # [TILE_K]
        qk, scale = score_tile(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=True)
        logits = qk * scale[:, None]  # [TILE_Q, TILE_K]
        if kv.Bias is not None:
            logits += column_bias(kv, at, start, TILE_K)[None, :]
        visible = (columns < at.length)[None, :]
        if causal_rows is not None:
            visible &= columns[None, :] <= causal_rows[:, None]
        logits, row_bias = tl.where(visible, logits, float("-inf")), _row_bias(row_mask, start, BLOCK_K)
        state = add_values(state, logits, row_bias, kv, at, start, BLOCK_K, FP8_SUMS, SUM_ROUNDED)
    return state


@triton.jit
def add_values(
    state, logits, row_bias, kv, at, start, BLOCK_K: tl.constexpr, FP8_SUMS: tl.constexpr, SUM_ROUNDED: tl.constexpr
):
    """One step with a running maximum, for v of any type."""
    v = load_values(kv, at, start, BLOCK_K, TILE_K=logits.shape[1], WIDTH=state.acc.shape[1], MASKED=True)
    if kv.VScale is None:
        state = add_tile(state, logits, tl.max(logits, 1), v, row_bias, SUM_ROUNDED)
    else:
        state = add_8bit_tile(state, logits, v, block_scale(kv.VScale, at, start, BLOCK_K), row_bias, FP8_SUMS)
    return state


@triton.jit
def with_first_shift(
    state, q, q_scale, kv, at, Lut, first, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr
):
    """Takes the first tile's maximum as the fixed shift of the whole row, or zero if padding hides that tile.

    It is never above the row's maximum, so no p that matters underflows, and a sum overflows only where a later logit
    is some 70 nats higher.
    """
    start = _tile_start(Lut, first, BLOCK_K, TILE_K)
    _, shift = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
    return Softmax(state.acc, state.row_sum, tl.where(shift == float("-inf"), 0.0, shift))


@triton.jit
def _tile_start(Lut, index, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr):
    """The first token of the loop's `index`-th tile of keys."""
    PARTS: tl.constexpr = BLOCK_K // TILE_K
    start = index * TILE_K
    if Lut is not None:
        start = tl.load(Lut + index // PARTS) * BLOCK_K + index % PARTS * TILE_K
    return start


@triton.jit
def _row_bias(row_mask, start, BLOCK_K: tl.constexpr):
    bias = 0.0
    if row_mask is not None:
        skipped = tl.load(row_mask.SkipBias + start // BLOCK_K * row_mask.block_stride + row_mask.q_block)
        bias = tl.where(row_mask.takes_skipped, skipped, tl.where(skipped == float("-inf"), 0.0, float("-inf")))
    return bias
