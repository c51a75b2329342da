"""Rounding tiles to 8 bits, and the kernel behind `quantize_fp8`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import cdiv, padded_width
from ..spec.precision import FP8, FP8_MAX, Quantized
from .addressing import head_start, load_rows, storage_type, strides_of
from .launch import launch

SMALLEST, LARGEST_FP8, TILE = tl.constexpr(TINY), tl.constexpr(FP8_MAX), tl.constexpr(32)


def quantize(x: Tensor, head_scale: Tensor | None) -> Quantized:
    batch, heads, length, head_dim = x.shape
    values = x.new_empty(x.shape, dtype=storage_type(FP8, x))
    scale = x.new_empty(x.shape[:3], dtype=torch.float32) if head_scale is None else head_scale
    launch(
        _quantize, batch * heads * cdiv(length, TILE.value), x, strides_of(x), values, scale, heads, length,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), BY_TOKEN=head_scale is None,
    )  # fmt: skip
    return Quantized(values.to(FP8), scale)


@triton.jit(do_not_specialize=["heads", "length"])
def _quantize(
    X, strides, Values, Scale, heads, length, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BY_TOKEN: tl.constexpr
):
    batch_head, tile = tl.program_id(0) // tl.cdiv(length, TILE), tl.program_id(0) % tl.cdiv(length, TILE)
    rows, channels = tile * TILE + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :]
    start = head_start(X, strides, batch_head // heads, batch_head % heads)
    x = load_rows(start, strides, rows, rows < length, HEAD_DIM, WIDTH).to(tl.float32)  # [TILE, WIDTH]
    places = batch_head.to(tl.int64) * length + rows
    if BY_TOKEN:
        scale = row_amax(x) / LARGEST_FP8
        tl.store(Scale + places, scale, rows < length)
        x /= scale[:, None]
    else:
        x /= tl.load(Scale + batch_head)
    tl.store(Values + places[:, None] * HEAD_DIM + channels, x, (rows < length)[:, None] & (channels < HEAD_DIM))


@triton.jit
def magnitude_bits(x):
    """Magnitudes order as their bits do, with NaN highest. So a maximum of these does not lose a NaN."""
    return x.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def row_amax(x):
    """[rows]: never zero, and NaN for a row that is not finite, so that rounding does not hide that."""
    amax = tl.max(magnitude_bits(x), 1).to(tl.float32, bitcast=True)
    return tl.maximum(amax, SMALLEST) + 0 * amax


@triton.jit
def rotated(x):
    """x times the orthonormal Hadamard matrix."""
    x *= x.shape[1] ** -0.5
    for stage in tl.static_range(8):
        if 1 << stage < x.shape[1]:
            x = _butterfly(x, 1 << stage)
    return x


@triton.jit
def _butterfly(x, APART: tl.constexpr):
    """One stage of the Hadamard transform: channels a and b that lie APART become a + b and a - b."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    pairs = x.reshape(ROWS, WIDTH // (2 * APART), 2, APART)
    is_second = tl.arange(0, 2)[None, None, :, None].to(tl.float32)
    return (tl.sum(pairs, 2, keep_dims=True) - 2 * is_second * pairs).reshape(ROWS, WIDTH)
