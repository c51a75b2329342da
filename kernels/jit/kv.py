"""Reads keys and values tile by tile, through TMA or through pointers, and scores them against a tile of queries."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..spec.operands import Keys, Operands, padded_width
from ..spec.precision import FP8, P_MAX, QK_MAX
from .addressing import head_start, readable, storage_type, strides_of
from .products import product

TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.int8: tl.int8,
    FP8: tl.float8e4nv,
}


class KVSource(NamedTuple):
    """`Keys` as a kernel's argument. A field that does not apply is None, which compiles its code away."""

    K: Any  # a pointer, or a TMA descriptor
    V: Any
    k_strides: Any  # None with TMA
    v_strides: Any
    KScale: Any  # of quantised keys: one for each block,
    RowScale: Any  # or one for each key
    VScale: Any  # of quantised values, for each block
    Bias: Any
    bias_strides: Any


class KVOffsets(NamedTuple):
    """Where one program's keys lie in a `KVSource`."""

    batch: Any
    kv_head: Any
    length: Any  # tokens
    scale_start: Any  # in blocks
    bias_start: Any


def kv_arguments(keys: Keys | None) -> tuple[KVSource | None, int | None, int | None]:
    """The source, its bias's heads, and its length. Triton would compile anew for each value of an int in a tuple."""
    if keys is None:
        return None, None, None
    (k, v, bias), k_values = keys, readable(keys.k.values)
    scales = (None, k.scale) if k.scaled_by_row else (k.scale, None)
    bias_strides, bias_heads = (None, None) if bias is None else (strides_of(bias)[:3], bias.shape[1])
    strides = strides_of(k_values)[:3], strides_of(v.values)[:3]
    return KVSource(k_values, v.values, *strides, *scales, v.scale, bias, bias_strides), bias_heads, k.length


def kv_arguments_for_tma(keys: Keys | None, tile_k: int, tma: bool) -> tuple:
    """K and V in front of `kv_arguments`, since Triton 3.6 cannot launch with a descriptor in a tuple."""
    source, bias_heads, length = kv_arguments(keys)
    if source is None:
        return (None,) * 5
    k, v, width = source.K, source.V, source.K.shape[3]
    if tma:
        v_tile = [width, tile_k] if keys.v.dtype in P_MAX else [tile_k, width]
        k, v = (
            TensorDescriptor(x, list(x.shape), [*(stride or width for stride in strides), 1], [1, 1, *tile])
            for x, strides, tile in ((k, source.k_strides, [tile_k, width]), (v, source.v_strides, v_tile))
        )
    return k, v, KVSource(None, None, *((None, None) if tma else source[2:4]), *source[4:]), bias_heads, length


def formats(operands: Operands) -> dict[str, Any]:
    """The constexprs that every kernel which loops over keys takes."""
    q, k, head_dim = operands.q, operands.keys.k, operands.q.values.shape[3]
    return {
        "HEAD_DIM": head_dim,
        "WIDTH": padded_width(head_dim),
        "BLOCK_Q": operands.block_size[0],
        "BLOCK_K": operands.block_size[1],
        "QK_TYPE": TRITON_TYPES[storage_type(k.dtype, k.values)],
        "Q_MAX": QK_MAX.get(k.dtype) if q.scale is None else None,
        "ROTATE": q.rotate,
        "FP8_SUMS": operands.fp8_sums,
    }


@triton.jit
def kv_offsets(bias_strides, bias_heads, length, batch_head, q_block, heads, kv_heads, BLOCK_K: tl.constexpr):
    batch, head = batch_head // heads, batch_head % heads
    kv_head = head // (heads // kv_heads)
    bias_start = tl.cast(q_block, tl.int64)
    if bias_strides is not None:
        bias_start = head_start(bias_start * bias_strides[2], bias_strides, batch, head // (heads // bias_heads))
    return KVOffsets(batch, kv_head, length, (batch * kv_heads + kv_head) * tl.cdiv(length, BLOCK_K), bias_start)


@triton.jit
def load_tile(X, strides, at, start, TILE_K: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr):
    """[TILE_K, WIDTH] from token `start`. With MASKED, rows past the end read as zeros, whatever memory holds."""
    if strides is None:
        tile = X.load([at.batch, at.kv_head, start, 0]).reshape(TILE_K, WIDTH)
    else:
        rows, channels = tl.arange(0, TILE_K), tl.arange(0, WIDTH)
        row_stride = WIDTH if X.dtype.element_ty == tl.int8 else strides[2]  # a constant spares registers
        first = head_start(X, strides, at.batch, at.kv_head) + tl.cast(start, tl.int64) * row_stride
        pointers = first + (rows[:, None] * row_stride + channels[None, :])
        tile = tl.load(pointers, (start + rows < at.length)[:, None], 0.0) if MASKED else tl.load(pointers)
    return tile


@triton.jit
def load_values(kv, at, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, WIDTH: tl.constexpr, MASKED: tl.constexpr):
    """[TILE_K, WIDTH]."""
    if kv.VScale is None:
        tile = load_tile(kv.V, kv.v_strides, at, start, TILE_K, WIDTH, MASKED)
    else:
        tile = load_transposed(kv, at, start, 0, BLOCK_K, TILE_K, WIDTH, CHANNELS=WIDTH)
    return tile


@triton.jit
def load_transposed(
    kv, at, start, channel, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, WIDTH: tl.constexpr, CHANNELS: tl.constexpr
):
    """[TILE_K, CHANNELS] of 8-bit values. Their product needs its summed axis contiguous, so blocks lie transposed."""
    first_row, first_column = start // BLOCK_K * WIDTH + channel, 0 if TILE_K == BLOCK_K else start % BLOCK_K
    if kv.v_strides is None:
        tile = kv.V.load([at.batch, at.kv_head, first_row, first_column]).reshape(CHANNELS, TILE_K).T
    else:
        first = head_start(kv.V, kv.v_strides, at.batch, at.kv_head) + tl.cast(first_row, tl.int64) * BLOCK_K
        first += tl.multiple_of(first_column, TILE_K)
        tile = tl.load(first + (tl.arange(0, CHANNELS)[:, None] * BLOCK_K + tl.arange(0, TILE_K)[None, :])).T
    return tile


@triton.jit
def block_scale(Scale, at, start, BLOCK_K: tl.constexpr):
    return 1.0 if Scale is None else tl.load(Scale + at.scale_start + start // BLOCK_K)


@triton.jit
def score_tile(
    q, q_scale, kv, at, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr, MASKED: tl.constexpr
):
    """Q.K [rows, TILE_K], and the scale [rows] that turns it into logits in log2 units."""
    qk = product(q, load_tile(kv.K, kv.k_strides, at, start, TILE_K, q.shape[1], MASKED).T, FP8_SUMS)
    if kv.RowScale is not None:
        qk *= tl.load(kv.RowScale + at.scale_start.to(tl.int64) * BLOCK_K + start + tl.arange(0, TILE_K))[None, :]
    return qk, q_scale * block_scale(kv.KScale, at, start, BLOCK_K)


@triton.jit
def tile_logits(
    q, q_scale, kv, at, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr, MASKED: tl.constexpr
):
    """Logits [rows, TILE_K] and their maximum [rows]."""
    qk, scale = score_tile(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED)
    if MASKED or kv.Bias is not None:
        logits = qk * scale[:, None] + column_bias(kv, at, start, TILE_K)[None, :]
        tile_max = tl.max(logits, 1)
    else:  # the maximum is taken before scaling, so that the scaling fuses with the subtraction of row_max
        logits, tile_max = qk * scale[:, None], tl.max(qk, 1) * scale
    return logits, tile_max


@triton.jit
def column_bias(kv, at, start, TILE_K: tl.constexpr):
    """[TILE_K]: the source's bias, or zeros. Either way it is -inf past the last key."""
    columns = start + tl.arange(0, TILE_K)
    if kv.Bias is None:
        bias = tl.where(columns < at.length, 0.0, float("-inf"))
    else:
        bias = tl.load(kv.Bias + at.bias_start + columns)
    return bias
