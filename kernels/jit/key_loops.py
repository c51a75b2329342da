"""The main loop's inner loops, over the tiles of one source of keys.

`whole_tiles` does nearly all the work. Unless v is float16, it subtracts a fixed shift in place of a running maximum,
so it never rescales. `any_tiles` takes what needs a mask, and redoes every tile where that shift has overflowed.
"""

import math

import triton
import triton.language as tl

from .kv import block_scale, column_bias, load_tile, load_values, score_tile, tile_logits
from .products import MAGIC, ONES, as_8bit_operand, product, product_plus_magic
from .softmax import FP8_P_MAX, INT8_P_MAX, UNSET, Softmax, add_8bit_tile, add_tile

INT8_HEADROOM, FP8_HEADROOM = (tl.constexpr(math.log2(largest.value)) for largest in (INT8_P_MAX, FP8_P_MAX))


@triton.jit
def whole_tiles(
    state, q, q_scale, kv, at, Lut, stop,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, PV: tl.constexpr, FP8_SUMS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The caller checks the result with `no_overflow`. PV names how p meets v."""
    if PV == "int8":
        state = _int8_tiles(state, q, q_scale, kv, at, Lut, stop, BLOCK_K, TILE_K, STAGES)
    else:
        for index in tl.range(0, stop, num_stages=STAGES):
            start = _tile_start(Lut, index, BLOCK_K, TILE_K)
            logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
            v = load_values(kv, at, start, BLOCK_K, TILE_K, WIDTH=q.shape[1], MASKED=False)  # [TILE_K, WIDTH]
            if PV == "running maximum":
                state = add_tile(state, logits, tile_max, v)
            elif PV == "fixed shift":
                p = tl.exp2(logits - state.row_max[:, None])  # [TILE_Q, TILE_K]
                state = Softmax(tl.dot(p.to(v.dtype), v, state.acc), state.row_sum + tl.sum(p, 1), state.row_max)
            else:  # FP8, against the tile's own maximum
                tile_shift = tl.maximum(tile_max, UNSET) - FP8_HEADROOM  # [TILE_Q]
                p, weight = tl.exp2(logits - tile_shift[:, None]), tl.exp2(tile_shift - state.row_max)
                pv = product(as_8bit_operand(p, v.dtype), v, FP8_SUMS)  # [TILE_Q, WIDTH]
                acc = tl.fma(pv, (weight * block_scale(kv.VScale, at, start, BLOCK_K))[:, None], state.acc)
                state = Softmax(acc, state.row_sum + weight * tl.sum(p, 1), state.row_max)
    return state


@triton.jit
def _int8_tiles(
    state, q, q_scale, kv, at, Lut, stop, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, STAGES: tl.constexpr
):
    """Both products in INT8, with p in 7 bits against its tile's maximum.

    At that rate the scalar instructions set the pace. So products come as MAGIC + their value, which needs no
    conversion, and MAGIC is taken off once a row.

    Rows are summed before rounding, so a weight that rounds to zero goes to the mean of v, which was taken off. Sums of
    the rounded weights would give it to the nearest keys, which sharpens every row and costs a clip 8 dB.
    """
    acc, excess = state.acc, tl.zeros_like(state.row_sum)
    sums, rounded_sums = tl.zeros([q.shape[0], 8], tl.float32), tl.zeros([q.shape[0], ONES], tl.int32)
    for index in tl.range(0, stop, num_stages=STAGES):
        start = _tile_start(Lut, index, BLOCK_K, TILE_K)
        if kv.Bias is None:
            k = load_tile(kv.K, kv.k_strides, at, start, TILE_K, WIDTH=q.shape[1], MASKED=False)
            qk, scale = product_plus_magic(q, k.T), q_scale * block_scale(kv.KScale, at, start, BLOCK_K)
            top = tl.fma(tl.max(qk, 1) + 2, scale, -INT8_HEADROOM)  # 2 outweighs its rounding, so p stays below 128
            p = tl.exp2(tl.fma(qk, scale[:, None], -top[:, None]))  # [TILE_Q, TILE_K]
            tile_shift = tl.fma(scale, -MAGIC, top)  # [TILE_Q]
        else:
            logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, "float32", MASKED=False)
            tile_shift = tl.maximum(tile_max, UNSET) - INT8_HEADROOM
            p = tl.exp2(logits - tile_shift[:, None])
        p8, weight = as_8bit_operand(p, tl.int8), tl.exp2(tile_shift - state.row_max)
        v_weight = weight * block_scale(kv.VScale, at, start, BLOCK_K)
        v = load_values(kv, at, start, BLOCK_K, TILE_K, WIDTH=q.shape[1], MASKED=False)  # [TILE_K, WIDTH]
        acc = tl.fma(product_plus_magic(p8, v), v_weight[:, None], acc)
        excess = tl.fma(v_weight, MAGIC, excess)
        sums = tl.fma(tl.sum(p.reshape(q.shape[0], TILE_K // 8, 8), 1), weight[:, None], sums)  # within each thread
        rounded_sums = tl.dot(p8, tl.full([TILE_K, ONES], 1, tl.int8), rounded_sums, out_dtype=tl.int32)  # see row_sums
    # With a huge scale every weight rounds to zero. Such a row must be redone, unless it had no weight at all.
    total = tl.sum(sums, 1)
    total = tl.where((total > 0) & (tl.max(rounded_sums, 1) == 0), float("inf"), total)
    return Softmax(acc - excess[:, None], state.row_sum + total, state.row_max)


@triton.jit
def any_tiles(
    state, q, q_scale, kv, at, Lut, first, stop, rows,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr, CAUSAL: tl.constexpr,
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
        if CAUSAL:
            visible &= columns[None, :] <= rows[:, None]
        logits = tl.where(visible, logits, float("-inf"))
        v = load_values(kv, at, start, BLOCK_K, TILE_K, WIDTH=q.shape[1], MASKED=True)
        if kv.VScale is None:
            state = add_tile(state, logits, tl.max(logits, 1), v)
        else:
            tile_max = tl.max(logits, 1) + tl.sum(tl.where(logits == logits, 0.0, logits), 1)  # keeps a NaN
            state = add_8bit_tile(state, logits, tile_max, v, block_scale(kv.VScale, at, start, BLOCK_K), FP8_SUMS)
    return state


@triton.jit
def with_first_shift(
    state, q, q_scale, kv, at, Lut, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr
):
    """Takes the first tile's maximum as the fixed shift of the whole row, or zero if padding hides that tile.

    It is never above the row's maximum, so no p that matters underflows, and a sum overflows only where a later logit
    is some 70 nats higher.
    """
    start = _tile_start(Lut, 0, BLOCK_K, TILE_K)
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
