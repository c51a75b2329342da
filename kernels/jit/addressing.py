"""Addressing rows of a (batch, heads, tokens, head_dim) tensor. Offsets are 64-bit: long clips pass 2**31."""

import triton
import triton.language as tl


@triton.jit
def head_start(X, strides, batch, head):
    return X + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_rows(start, strides, rows, in_bounds, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """[len(rows), WIDTH], zero where a row is not `in_bounds` and past HEAD_DIM. `start` is a pointer, or one a row."""
    channels = tl.arange(0, WIDTH)
    pointers = (start + rows.to(tl.int64) * strides[2])[:, None] + channels.to(tl.int64)[None, :] * strides[3]
    return tl.load(pointers, in_bounds[:, None] & (channels < HEAD_DIM)[None, :], other=0.0)


@triton.jit
def load_channels(X, index, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """Row `index` of a contiguous table that is HEAD_DIM wide."""
    channels = tl.arange(0, WIDTH)
    return tl.load(X + index.to(tl.int64) * HEAD_DIM + channels, channels < HEAD_DIM, other=0.0)


@triton.jit
def store_channels(X, index, values, HEAD_DIM: tl.constexpr):
    channels = tl.arange(0, values.shape[0])
    tl.store(X + index.to(tl.int64) * HEAD_DIM + channels, values, channels < HEAD_DIM)


@triton.jit
def spread_rows(index, count, length):
    """One row from each of `count` equal stretches, at a place that varies, so that no period of a grid is favoured."""
    return ((index * 64 + index * 37 % 64).to(tl.int64) * length // (count * 64)).to(tl.int32)


def strides_of(x):
    """Triton compiles anew for a stride that is 1 or no multiple of 16, so those that are never used become 0."""
    return tuple(stride if size > 1 else 0 for size, stride in zip(x.shape, x.stride(), strict=True))
