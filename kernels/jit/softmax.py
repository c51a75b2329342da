"""One tile's step of the streaming softmax of FlashAttention (Dao et al., 2022), in log2 units.

The state is (acc [rows, WIDTH], row_sum [rows], reference [rows]), all float32. Whatever the reference is,
row_sum = sum(2 ** (logit - reference)) and acc / row_sum is the output.
"""

import triton
import triton.language as tl

from ..spec.precision import FP8_HEADROOM

HEADROOM = tl.constexpr(FP8_HEADROOM)
UNSET = tl.constexpr(-3e38)  # finite, so that a row which has seen no key yet subtracts without NaN


@triton.jit
def empty_state(ROWS: tl.constexpr, WIDTH: tl.constexpr):
    return tl.zeros([ROWS, WIDTH], tl.float32), tl.zeros([ROWS], tl.float32), tl.full([ROWS], UNSET, tl.float32)


@triton.jit
def add_tile(state, logits, tile_max, v, FP8_PV: tl.constexpr, hiding=None):
    """Move the reference to the tile's maximum, and rescale what has been summed. `hiding` is +inf or 0 a row."""
    acc, row_sum, reference = state
    if FP8_PV:
        # FP8 spans 12 nats, too few for the keys behind a sink. So the reference also moves down to each tile's
        # maximum, as far as float32 can hold what has been summed.
        exponent = (row_sum.to(tl.int32, bitcast=True) >> 23) - 127
        moved = tl.maximum(tile_max - HEADROOM, reference + (exponent - 30))
    else:
        moved = tl.maximum(reference, tile_max)
    shrink = tl.exp2(reference - moved)
    weights = tl.exp2(logits - (moved if hiding is None else moved + hiding)[:, None])
    if FP8_PV:
        # Tensor cores keep about 14 bits of a running FP8 sum, which loses 39% of a mean over 32,760 keys:
        # sum each tile from zero.
        acc = tl.fma(acc, shrink[:, None], tl.dot(as_fp8_operand(weights, v.dtype), v))
    else:
        acc = tl.dot(weights.to(v.dtype), v, acc * shrink[:, None])
    return acc, row_sum * shrink + tl.sum(weights, 1), moved


@triton.jit
def add_tile_at_reference(state, logits, v):
    """Keep the reference: no maximum and no rescaling. The weights may pass 1, so v's type needs float32's range."""
    acc, row_sum, reference = state
    weights = tl.exp2(logits - reference[:, None])
    return tl.dot(weights.to(v.dtype), v, acc), row_sum + tl.sum(weights, 1), reference


@triton.jit
def is_sound(state):
    """Whether no sum has overflowed or vanished, and a fused multiply-add can still cancel the reference."""
    acc, row_sum, reference = state
    sound = (row_sum + tl.sum(tl.abs(acc), 1) < 1e36) & (row_sum > 1e-12) & (tl.abs(reference) < 65536.0)
    return tl.min(sound.to(tl.int32), 0) == 1


@triton.jit
def finish(state):
    """The output and the LSE in log2 units. A row that saw no key gives zeros and minus infinity."""
    acc, row_sum, reference = state
    return acc * (1.0 / tl.where(row_sum == 0, 1.0, row_sum))[:, None], reference + tl.log2(row_sum)


@triton.jit
def as_fp8_operand(weights, DTYPE: tl.constexpr):
    """A product leaves each thread 2 + 2 of every 16 columns, and an FP8 operand wants 4 neighbours.

    Renaming the columns, with v's rows packed in the same order, spares the shuffle between threads (as in
    FlashAttention-3).
    """
    ROWS: tl.constexpr = weights.shape[0]
    COLUMNS: tl.constexpr = weights.shape[1]
    return weights.to(DTYPE).reshape(ROWS, COLUMNS // 16, 2, 4, 2).permute(0, 1, 3, 2, 4).reshape(ROWS, COLUMNS)
