"""One tile's step of the online softmax of FlashAttention (Dao et al., 2022), in log2 units."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..spec.precision import FP8_HEADROOM

HEADROOM = tl.constexpr(FP8_HEADROOM)
UNSET = tl.constexpr(-3e38)  # finite, so that a row which has seen no key yet subtracts without NaN


class Softmax(NamedTuple):
    """The float32 state that a loop over keys carries. acc / row_sum is the output, whatever row_max is."""

    acc: Any  # [rows, WIDTH]: the sum of p * v, where p = 2 ** (logit - row_max)
    row_sum: Any  # [rows]: the sum of p
    row_max: Any  # [rows]: the running maximum of the logits, or a fixed shift in its place


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    acc, row_sum = tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32)
    return Softmax(acc, row_sum, tl.full([ROWS], UNSET, tl.float32))


@triton.jit
def add_tile(state, logits, tile_max, v, FP8_PV: tl.constexpr, row_mask=None):
    """Adds logits [rows, TILE_K] and v [TILE_K, WIDTH]. `row_mask` [rows] is +inf to skip the tile, else 0."""
    if FP8_PV:
        # FP8 spans 12 nats, too few for the keys behind a sink. So row_max also moves down to each tile's maximum, as
        # far as float32 can hold what has been summed.
        exponent = (state.row_sum.to(tl.int32, bitcast=True) >> 23) - 127
        new_max = tl.maximum(tile_max - HEADROOM, state.row_max + (exponent - 30))
    else:
        new_max = tl.maximum(state.row_max, tile_max)
    alpha = tl.exp2(state.row_max - new_max)  # [rows]
    p = tl.exp2(logits - (new_max if row_mask is None else new_max + row_mask)[:, None])  # [rows, TILE_K]
    if FP8_PV:
        # Tensor cores keep about 14 bits of a running FP8 sum, which loses 39% of a mean over 32,760 keys. So each
        # tile is summed from zero, and added in float32.
        acc = tl.fma(state.acc, alpha[:, None], tl.dot(as_fp8_operand(p, v.dtype), v))
    else:
        acc = tl.dot(p.to(v.dtype), v, state.acc * alpha[:, None])
    return Softmax(acc, state.row_sum * alpha + tl.sum(p, 1), new_max)


@triton.jit
def add_tile_with_fixed_shift(state, logits, v):
    """As `add_tile`, with no maximum and no rescaling. p may pass 1, so v's type needs float32's range."""
    p = tl.exp2(logits - state.row_max[:, None])  # [rows, TILE_K]
    return Softmax(tl.dot(p.to(v.dtype), v, state.acc), state.row_sum + tl.sum(p, 1), state.row_max)


@triton.jit
def no_overflow(state):
    """Whether no row's sum has overflowed or vanished, and row_max is small enough to cancel exactly in an FMA."""
    bounded = state.row_sum + tl.sum(tl.abs(state.acc), 1) < 1e36
    valid = bounded & (state.row_sum > 1e-12) & (tl.abs(state.row_max) < 65536.0)
    return tl.min(valid.to(tl.int32), 0) == 1


@triton.jit
def finish(state):
    """The output [rows, WIDTH] and the LSE [rows] in log2 units. A row that saw no key gives zeros and -inf."""
    out = state.acc * (1.0 / tl.where(state.row_sum == 0, 1.0, state.row_sum))[:, None]
    return out, state.row_max + tl.log2(state.row_sum)


@triton.jit
def as_fp8_operand(p, DTYPE: tl.constexpr):
    """Permutes p's columns as FlashAttention-3 does, which spares a shuffle between threads.

    A product leaves each thread 2 + 2 of every 16 columns, and an FP8 operand needs 4 neighbours. `pack` stores v's
    rows in the same order, so P.V is unchanged.
    """
    ROWS: tl.constexpr = p.shape[0]
    COLUMNS: tl.constexpr = p.shape[1]
    return p.to(DTYPE).reshape(ROWS, COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
