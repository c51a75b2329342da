"""The inner loops, over the tiles of one source of keys.

`whole_tiles` does nearly all the work. Where `pv_loop` allows, it subtracts a fixed shift, not a running maximum,
so it never rescales. `any_tiles` takes what needs a mask, and redoes every tile where that shift has overflowed.

`Table` says which keys each turn takes: None for all of them in turn, or else a list of key blocks or of single keys.
"""

import math

import torch
import triton
import triton.language as tl

from ..device.ladder import hardware_of
from ..spec.operands import Operands, Outputs
from ..spec.precision import FP8
from .kv import block_scale, key_bias, listed_logits, load_tile, load_transposed, load_values, score_tile, tile_logits
from .products import MAGIC, as_8bit_operand, product, product_plus_magic
from .softmax import FP8_P_MAX, INT8_P_MAX, UNSET, Softmax, add_8bit_tile, add_tile, weight_sums

INT8_HEADROOM, FP8_HEADROOM = (tl.constexpr(math.log2(largest.value)) for largest in (INT8_P_MAX, FP8_P_MAX))
PV_LOOPS = {torch.float16: "running maximum", torch.int8: "int8", FP8: "fp8"}


def pv_loop(operands: Operands, outputs: Outputs) -> str:
    """How `whole_tiles` takes P.V. Float16 lacks the range for a fixed shift, and `row_sum` needs the true maximum.

    Gathered keys take a shift of zero, so they must be centred.
    """
    if outputs.row_sum is not None or (operands.marks is not None and operands.k_mean is None):
        return "running maximum"
    return PV_LOOPS.get(operands.keys.v.dtype, "fixed shift")


def sums_rounded_weights(operands: Operands) -> bool:
    """For gathered keys. Float16 values may not be centred, and without warpgroups that product sets the layout."""
    return operands.keys.v.dtype == torch.float16 or not hardware_of(operands.q.values.device).warpgroups


@triton.jit
def whole_tiles(state, q, q_scale, kv, at, Table, first, stop, form, PV: tl.constexpr, STAGES: tl.constexpr = None):
    """Unless it keeps a running maximum, the caller checks the result with `no_overflow`."""
    if PV == "int8":
        state = _int8_tiles(state, q, q_scale, kv, at, Table, first, stop, form, STAGES)
    else:
        for index in tl.range(first, stop, num_stages=STAGES):
            keys = _tile_keys(Table, index, form)
            if keys.numel == 1:
                logits, tile_max = tile_logits(q, q_scale, kv, at, keys, form)
            else:
                logits, tile_max, keys = listed_logits(q, q_scale, kv, at, keys, form)
            v = load_values(kv, at, keys, form)  # [TILE_K, WIDTH]
            if PV == "running maximum":
                state = add_tile(state, logits, tile_max, v, form)
            elif PV == "fixed shift":
                p = tl.exp2(logits - state.row_max[:, None])  # [TILE_Q, TILE_K]
                acc = tl.dot(p.to(v.dtype), v, state.acc)
                state = Softmax(acc, state.row_sum + weight_sums(p, v.dtype, form), state.row_max)
            else:  # FP8, against the tile's own maximum
                tile_shift = tl.maximum(tile_max, UNSET) - FP8_HEADROOM  # [TILE_Q]
                p, weight = tl.exp2(logits - tile_shift[:, None]), tl.exp2(tile_shift - state.row_max)
                pv = product(as_8bit_operand(p, v.dtype), v, form.FP8_SUMS)  # [TILE_Q, WIDTH]
                acc = tl.fma(pv, (weight * block_scale(kv.VScale, at, keys, form.V_BLOCK))[:, None], state.acc)
                state = Softmax(acc, state.row_sum + weight * tl.sum(p, 1), state.row_max)
    return state


@triton.jit
def _int8_tiles(state, q, q_scale, kv, at, Table, first, stop, form, STAGES: tl.constexpr):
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
        start = _tile_keys(Table, index, form)
        if kv.Bias is None:
            k = load_tile(kv.K, kv.k_strides, at, start, form.TILE_K, form)
            k_scale = block_scale(kv.KScale, at, start, form.K_SCALE_BLOCK)
            qk, scale, largest_scale = product_plus_magic(q, k.T), q_scale * k_scale, tl.maximum(largest_scale, k_scale)
            # The FMA rounds `top` by up to one step of Q.K. A margin of two steps keeps p below 128.
            top = tl.fma(tl.max(qk, 1) + 2, scale, -INT8_HEADROOM)
            p = tl.exp2(tl.fma(qk, scale[:, None], -top[:, None]))  # [TILE_Q, TILE_K]
            tile_shift = tl.fma(scale, -MAGIC, top)  # [TILE_Q]
        else:
            logits, tile_max = tile_logits(q, q_scale, kv, at, start, form)
            tile_shift = tl.maximum(tile_max, UNSET) - INT8_HEADROOM
            p = tl.exp2(logits - tile_shift[:, None])
        weight = tl.exp2(tile_shift - state.row_max)
        sums = tl.fma(tl.sum(p.reshape(ROWS, form.TILE_K // 8, 8), 1), weight[:, None], sums)  # within each thread
        p8, weight = as_8bit_operand(p, tl.int8), weight * block_scale(kv.VScale, at, start, form.V_BLOCK)
        v = load_transposed(kv, at, start, 0, HALF, form)  # [TILE_K, HALF]
        low = tl.fma(product_plus_magic(p8, v), weight[:, None], low)
        v = load_transposed(kv, at, start, HALF, HALF, form)
        high = tl.fma(product_plus_magic(p8, v), weight[:, None], high)
        excess = tl.fma(weight, MAGIC, excess)
    acc = tl.join(low, high).permute(0, 2, 1).reshape(ROWS, 2 * HALF) - excess[:, None]
    # With a large scale, that margin takes much of p's range. An infinite sum has the row redone.
    total = tl.where(q_scale * largest_scale > 0.25, float("inf"), tl.sum(sums, 1))
    return Softmax(acc, state.row_sum + total, state.row_max)


@triton.jit
def any_tiles(state, q, q_scale, kv, at, Table, first, stop, form, causal_rows=None):
    """With masks and a running maximum. It has one stage, to leave registers to the hot loop."""
    for index in tl.range(first, stop, num_stages=1):
        start = _tile_keys(Table, index, form)
        columns = start + tl.arange(0, form.TILE_K)
        qk, scale = score_tile(q, q_scale, kv, at, start, form.TILE_K, form, MASKED=True)
        logits = qk * scale[:, None]  # [TILE_Q, TILE_K]
        if kv.Bias is not None:
            logits += key_bias(kv, at, start, form.TILE_K)[None, :]
        visible = (columns < at.length)[None, :]
        if causal_rows is not None:
            visible &= columns[None, :] <= causal_rows[:, None]
        logits, v = tl.where(visible, logits, float("-inf")), load_values(kv, at, start, form, MASKED=True)
        if kv.VScale is None:
            state = add_tile(state, logits, tl.max(logits, 1), v, form)
        else:
            state = add_8bit_tile(state, logits, v, block_scale(kv.VScale, at, start, form.V_BLOCK), form.FP8_SUMS)
    return state


@triton.jit
def with_first_shift(state, q, q_scale, kv, at, Table, first, form):
    """Takes the first tile's maximum as the fixed shift of the whole row, or zero if a mask hides that tile.

    It is never above the row's maximum, so no p that matters underflows, and a sum overflows only where a later logit
    is some 70 nats higher.
    """
    _, shift = tile_logits(q, q_scale, kv, at, _tile_keys(Table, first, form), form)
    return Softmax(state.acc, state.row_sum, tl.where(shift == float("-inf"), 0.0, shift))


@triton.jit
def _tile_keys(Table, index, form):
    """The keys of the loop's `index`-th tile, as `kv` names them."""
    if Table is None:
        keys = index * form.TILE_K
    elif form.BLOCK_K == 1:
        keys = tl.load(Table + index * form.TILE_K + tl.arange(0, form.TILE_K))
    else:
        TILES: tl.constexpr = form.BLOCK_K // form.TILE_K
        block = index // TILES
        keys = tl.load(Table + block) * form.BLOCK_K + (index - block * TILES) * form.TILE_K
    return keys
