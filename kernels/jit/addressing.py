"""Addressing rows of a (batch, heads, tokens, head_dim) tensor. Offsets are 64-bit: long clips pass 2**31."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.precision import FP8

# Triton's interpreter misreads these two types. With wider ones in their place it still runs every line.
INTERPRETER_TYPES = {torch.bfloat16: torch.float32, FP8: torch.float16}


def storage_type(dtype: torch.dtype, beside: Tensor) -> torch.dtype:
    return INTERPRETER_TYPES.get(dtype, dtype) if beside.is_cpu else dtype


def scratch(beside: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty tensor on the same device."""
    return beside.new_empty(shape, dtype=storage_type(dtype, beside))


def readable(x: Tensor) -> Tensor:
    """A caller's tensor as a kernel's argument. On a GPU it is x itself."""
    return x.to(INTERPRETER_TYPES[FP8]) if x.is_cpu and x.dtype == FP8 else x


def strides_of(x: Tensor) -> tuple[int, ...]:
    """Triton compiles anew for a stride that is 1 or no multiple of 16, so those that are never used become 0."""
    (batch, heads, rows, _), strides = x.shape, x.stride()
    return strides[0] * (batch > 1), strides[1] * (heads > 1), strides[2] * (rows > 1), strides[3]


@triton.jit
def head_start(X, strides, batch, head):
    return X + batch.to(tl.int64) * strides[0] + head.to(tl.int64) * strides[1]


@triton.jit
def load_rows(start, strides, rows, in_bounds, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, first_channel=0):
    """[len(rows), WIDTH], zero where a row is not `in_bounds` and past HEAD_DIM. `start` is a pointer, or one a row."""
    channels = first_channel + tl.arange(0, WIDTH)
    pointers = (start + rows.to(tl.int64) * strides[2])[:, None] + channels.to(tl.int64)[None, :] * strides[3]
    return tl.load(pointers, in_bounds[:, None] & (channels < HEAD_DIM)[None, :], other=0.0)


@triton.jit
def load_channels(X, index, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, other=0.0):
    """Row `index` of a contiguous table that is HEAD_DIM wide."""
    channels = tl.arange(0, WIDTH)
    return tl.load(X + index.to(tl.int64) * HEAD_DIM + channels, channels < HEAD_DIM, other=other)


@triton.jit
def store_channels(X, index, values, HEAD_DIM: tl.constexpr):
    channels = tl.arange(0, values.shape[0])
    tl.store(X + index.to(tl.int64) * HEAD_DIM + channels, values, channels < HEAD_DIM)


@triton.jit
def spread_rows(index, count, length):
    """One row from each of `count` equal stretches, at a place that varies, so that no period of a grid is favoured."""
    return (tl.cast(index * 64 + index * 37 % 64, tl.int64) * length // (count * 64)).to(tl.int32)


@triton.jit
def is_finite(x):
    return tl.abs(x) < float("inf")


@triton.jit
def finite(x):
    """x in float32, with zeros for infinities and NaN."""
    x = x.to(tl.float32)
    return tl.where(is_finite(x), x, 0.0)
