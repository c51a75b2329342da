"""Reads keys and values tile by tile, through TMA or through pointers, and scores them against a tile of queries."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..spec.operands import Keys, Packed
from .addressing import head_start, strides_of


class KVSource(NamedTuple):
    """`Keys` as a kernel's argument. A field that does not apply is None, which compiles its code away."""

    K: Any  # a pointer, or a TMA descriptor
    V: Any
    k_strides: Any  # None with TMA
    v_strides: Any
    block_scale: Any  # of quantised keys: one for each block,
    row_scale: Any  # or one for each key
    Bias: Any
    bias_strides: Any


class KVOffsets(NamedTuple):
    """Where one program's keys lie in a `KVSource`."""

    batch: Any
    kv_head: Any
    length: Any  # tokens
    scale_start: Any  # in blocks
    bias_start: Any


def kv_arguments(keys: Keys | None, tile_k: int, tma: bool) -> tuple:
    """K, V, the rest of the source, its bias's heads, and its length.

    Triton 3.6 cannot launch with a descriptor in a tuple, and would compile anew for each value of an int in one.
    """
    if keys is None:
        return (None,) * 5
    k, v = (x and (_descriptor(x, tile_k) if tma else x.values) for x in (keys.k, keys.v))
    strides = (None if tma or x is None else strides_of(x.values) for x in (keys.k, keys.v))
    scales = (None, keys.k.scale) if keys.k.scaled_by_row else (keys.k.scale, None)
    bias_strides, bias_heads = (None, None) if keys.bias is None else (strides_of(keys.bias), keys.bias.shape[1])
    return k, v, KVSource(None, None, *strides, *scales, keys.bias, bias_strides), bias_heads, keys.k.length


def is_transposed(v: Packed) -> bool:
    return v.values.stride(3) != 1


def _descriptor(x: Packed, tile_k: int) -> TensorDescriptor:
    width = x.values.shape[3]
    values, tile = (x.values.mT, [1, 1, width, tile_k]) if is_transposed(x) else (x.values, [1, 1, tile_k, width])
    strides = [stride or width for stride in strides_of(values)]
    return TensorDescriptor(values, list(values.shape), strides, tile)


@triton.jit
def kv_offsets(bias_strides, bias_heads, length, batch_head, q_block, heads, kv_heads, BLOCK_K: tl.constexpr):
    batch, head = batch_head // heads, batch_head % heads
    kv_head = head // (heads // kv_heads)
    bias_start = tl.cast(q_block, tl.int64)
    if bias_strides is not None:
        bias_start = head_start(bias_start * bias_strides[2], bias_strides, batch, head // (heads // bias_heads))
    return KVOffsets(batch, kv_head, length, (batch * kv_heads + kv_head) * tl.cdiv(length, BLOCK_K), bias_start)


@triton.jit
def load_tile(
    X, strides, at, start, TILE_K: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, MASKED: tl.constexpr
):
    """[TILE_K, WIDTH] from token `start`. With MASKED, rows past the end read as zeros, whatever memory holds."""
    if strides is None:
        if TRANSPOSED:
            tile = X.load([at.batch, at.kv_head, 0, start]).reshape(WIDTH, TILE_K).T
        else:
            tile = X.load([at.batch, at.kv_head, start, 0]).reshape(TILE_K, WIDTH)
    else:
        rows, channels = tl.arange(0, TILE_K), tl.arange(0, WIDTH)
        first = head_start(X, strides, at.batch, at.kv_head) + tl.cast(start, tl.int64) * strides[2]
        if TRANSPOSED:  # padded to whole blocks
            tile = tl.load(first + (channels[:, None] * strides[3] + rows[None, :])).T
        else:
            pointers = first + (rows[:, None] * strides[2] + channels[None, :])
            tile = tl.load(pointers, (start + rows < at.length)[:, None], 0.0) if MASKED else tl.load(pointers)
    return tile


@triton.jit
def score_tile(q, q_scale, kv, at, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, MASKED: tl.constexpr):
    """Q.K [rows, TILE_K], and the scale [rows] that turns it into logits in log2 units."""
    k = load_tile(kv.K, kv.k_strides, at, start, TILE_K, WIDTH=q.shape[1], TRANSPOSED=False, MASKED=MASKED)
    qk = dot_rows(q, k)
    if kv.row_scale is not None:
        qk *= tl.load(kv.row_scale + at.scale_start.to(tl.int64) * BLOCK_K + start + tl.arange(0, TILE_K))[None, :]
    return qk, q_scale * load_block_scale(kv, at, start, BLOCK_K)


@triton.jit
def tile_logits(q, q_scale, kv, at, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, MASKED: tl.constexpr):
    """Logits [rows, TILE_K] and their maximum [rows]."""
    qk, scale = score_tile(q, q_scale, kv, at, start, BLOCK_K, TILE_K, MASKED)
    if MASKED or kv.Bias is not None:
        logits = qk * scale[:, None] + column_bias(kv, at, start, TILE_K)[None, :]
        tile_max = tl.max(logits, 1)
    else:  # the maximum is taken before scaling, so that the scaling fuses with the subtraction of row_max
        logits, tile_max = qk * scale[:, None], tl.max(qk, 1) * scale
    return logits, tile_max


@triton.jit
def dot_rows(a, b):
    """a @ b.T, in float32."""
    return tl.dot(a, b.T, out_dtype=tl.int32 if a.dtype == tl.int8 else tl.float32).to(tl.float32)


@triton.jit
def load_block_scale(kv, at, start, BLOCK_K: tl.constexpr):
    return 1.0 if kv.block_scale is None else tl.load(kv.block_scale + at.scale_start + start // BLOCK_K)


@triton.jit
def column_bias(kv, at, start, TILE_K: tl.constexpr):
    """[TILE_K]: the source's bias, or zeros. Either way it is -inf past the last key."""
    columns = start + tl.arange(0, TILE_K)
    if kv.Bias is None:
        bias = tl.where(columns < at.length, 0.0, float("-inf"))
    else:
        bias = tl.load(kv.Bias + at.bias_start + columns)
    return bias
