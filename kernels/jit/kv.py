"""Reads keys and values tile by tile, through TMA or through pointers, and scores them against a tile of queries.

A tile is named by `keys`: its first key if they lie in a row, or else a vector of them all.

Gathering a scale for each key would cost the main loop a sixth more instructions. So `pack` writes each key's index
into the lowest bits of its scale, and a list of keys holds their scales. A hidden key's scale is far below zero.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..spec.operands import Keys
from ..spec.precision import P_MAX
from .addressing import head_start, readable, strides_of
from .products import product


class KVSource(NamedTuple):
    """`Keys` as a kernel's argument. A field that does not apply is None, which compiles its code away."""

    K: Any  # a pointer, or a TMA descriptor
    V: Any
    k_strides: Any  # None with TMA
    v_strides: Any
    KScale: Any
    VScale: Any
    Bias: Any
    stride: Any  # from one head to the next, of whatever has a value for each key
    BIAS_BY_HEAD: Any  # True if heads that share their keys each have a bias of their own


class KVHead(NamedTuple):
    """Where one program's keys lie in a `KVSource`."""

    batch: Any
    kv_head: Any
    index: Any  # of the k/v head, counting through the batch
    length: Any
    bias_start: Any


def kv_source(keys: Keys) -> KVSource:
    """The length is not in it, as Triton compiles anew for an int in a tuple that is 1 or a multiple of 16."""
    (k, v, bias, spread), k_values = keys, readable(keys.k.values)
    by_key = [x for x in (bias, spread, k.scale if k.block == 1 else None) if x is not None]
    by_head = bias is not None and bias.ndim == 3 and bias.shape[1] > k_values.shape[1]
    return KVSource(
        k_values, v.values, strides_of(k_values)[:3], strides_of(v.values)[:3], k.scale, v.scale, bias,
        by_key[0].shape[-1] if by_key else None, tl.constexpr(True) if by_head else None,
    )  # fmt: skip


def kv_arguments(keys: Keys | None, tile_k: int, tma: bool) -> tuple:
    """Two TMA descriptors or None, the source, and its length. Triton 3.6 cannot launch a descriptor in a tuple."""
    if keys is None:
        return (None,) * 4
    source = kv_source(keys)
    if not tma:
        return None, None, source, keys.k.length
    width = source.K.shape[3]
    v_tile = [width, tile_k] if keys.v.dtype in P_MAX else [tile_k, width]
    k, v = (
        TensorDescriptor(x, list(x.shape), [*(stride or width for stride in strides), 1], [1, 1, *tile])
        for x, strides, tile in ((source.K, source.k_strides, [tile_k, width]), (source.V, source.v_strides, v_tile))
    )
    return k, v, source._replace(K=None, V=None, k_strides=None, v_strides=None), keys.k.length


@triton.jit
def kv_head(kv, length, batch_head, heads, kv_heads):
    index = batch_head // (heads // kv_heads)
    bias_start = (index if kv.BIAS_BY_HEAD is None else batch_head).to(tl.int64)
    if kv.stride is not None:
        bias_start *= kv.stride
    return KVHead(index // kv_heads, index % kv_heads, index, length, bias_start)


@triton.jit
def columns_of(keys, COUNT: tl.constexpr):
    return keys + tl.arange(0, COUNT) if keys.numel == 1 else keys


@triton.jit
def load_tile(X, strides, at, keys, COUNT: tl.constexpr, form, MASKED: tl.constexpr = False):
    """[COUNT, WIDTH]. With MASKED, rows past the end read as zeros, whatever memory holds."""
    if strides is None:
        tile = X.load([at.batch, at.kv_head, keys, 0]).reshape(COUNT, form.WIDTH)
    else:
        rows, channels = tl.arange(0, COUNT), tl.arange(0, form.WIDTH)
        # Packed rows are contiguous, and a constant stride spares registers.
        row_stride = form.WIDTH if X.dtype.element_ty == tl.int8 or form.BLOCK_K == 1 else strides[2]
        first = head_start(X, strides, at.batch, at.kv_head)
        if keys.numel == 1:
            first += tl.cast(keys, tl.int64) * row_stride
        else:
            rows = keys
        pointers = first + (rows[:, None] * row_stride + channels[None, :])
        tile = tl.load(pointers, (keys + rows < at.length)[:, None], 0.0) if MASKED else tl.load(pointers)
    return tile


@triton.jit
def load_values(kv, at, keys, form, MASKED: tl.constexpr = False):
    """[TILE_K, WIDTH]."""
    if kv.VScale is None:
        tile = load_tile(kv.V, kv.v_strides, at, keys, form.TILE_K, form, MASKED)
    else:
        tile = load_transposed(kv, at, keys, 0, form.WIDTH, form)
    return tile


@triton.jit
def load_transposed(kv, at, start, channel, CHANNELS: tl.constexpr, form):
    """[TILE_K, CHANNELS] of 8-bit values. Their product needs its summed axis contiguous, so blocks lie transposed."""
    BLOCK: tl.constexpr = form.V_BLOCK
    first_row, first_column = start // BLOCK * form.WIDTH + channel, 0 if form.TILE_K == BLOCK else start % BLOCK
    if kv.v_strides is None:
        tile = kv.V.load([at.batch, at.kv_head, first_row, first_column]).reshape(CHANNELS, form.TILE_K).T
    else:
        first = head_start(kv.V, kv.v_strides, at.batch, at.kv_head) + tl.cast(first_row, tl.int64) * BLOCK
        first += tl.multiple_of(first_column, form.TILE_K)
        pointers = first + (tl.arange(0, CHANNELS)[:, None] * BLOCK + tl.arange(0, form.TILE_K)[None, :])
        # Without these two hints, Triton 3.8 loads it a byte at a time in `any_tiles`.
        tile = tl.load(tl.multiple_of(tl.max_contiguous(pointers, (1, form.TILE_K)), (1, 16))).T
    return tile


@triton.jit
def block_scale(Scale, at, start, BLOCK: tl.constexpr):
    return 1.0 if Scale is None else tl.load(Scale + at.index * tl.cdiv(at.length, BLOCK) + start // BLOCK)


@triton.jit
def key_scales(kv, at, keys, COUNT: tl.constexpr):
    """[COUNT], where each key has its own."""
    return tl.load(kv.KScale + at.index.to(tl.int64) * kv.stride + columns_of(keys, COUNT))


@triton.jit
def score_tile(q, q_scale, kv, at, keys, COUNT: tl.constexpr, form, MASKED: tl.constexpr = False):
    """Q.K [rows, COUNT], and the scale [rows] that turns it into logits in log2 units."""
    qk = product(q, load_tile(kv.K, kv.k_strides, at, keys, COUNT, form, MASKED).T, form.FP8_SUMS)
    if kv.KScale is None or form.K_SCALE_BLOCK > 1:
        q_scale *= block_scale(kv.KScale, at, keys, form.K_SCALE_BLOCK)
    else:
        qk *= key_scales(kv, at, keys, COUNT)[None, :]
    return qk, q_scale


@triton.jit
def tile_logits(q, q_scale, kv, at, keys, form):
    """Logits [rows, TILE_K] and their maximum [rows], for a tile that needs no mask."""
    qk, scale = score_tile(q, q_scale, kv, at, keys, form.TILE_K, form)
    if kv.Bias is not None:
        logits = qk * scale[:, None] + key_bias(kv, at, keys, form.TILE_K)[None, :]
        tile_max = tl.max(logits, 1)
    else:  # the maximum is taken before scaling, so that the scaling fuses with the subtraction of row_max
        logits, tile_max = qk * scale[:, None], tl.max(qk, 1) * scale
    return logits, tile_max


@triton.jit
def listed_logits(q, q_scale, kv, at, entries, form):
    """As `tile_logits`, for entries of a list. Also returns their keys."""
    keys = entries & index_bits(at.length)
    logits = product(q, load_tile(kv.K, kv.k_strides, at, keys, form.TILE_K, form).T, form.FP8_SUMS)
    if kv.KScale is not None:
        logits *= entries.to(tl.float32, bitcast=True)[None, :]
    if kv.Bias is None:
        bias = tl.minimum(entries.to(tl.float32, bitcast=True), 0.0)
    else:
        bias = key_bias(kv, at, keys, form.TILE_K)
    logits = logits * q_scale[:, None] + bias[None, :]
    return logits, tl.max(logits, 1), keys


@triton.jit
def index_bits(length):
    """A mask of the bits that an index below `length` needs."""
    return (1 << (length.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 126) - 1


@triton.jit
def key_bias(kv, at, keys, COUNT: tl.constexpr):
    """[COUNT]. It is -inf past the last key."""
    return tl.load(kv.Bias + at.bias_start + columns_of(keys, COUNT))
