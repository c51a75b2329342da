"""Reading a source of keys, tile by tile, through TMA or through pointers.

In a kernel, a source is the tuple (K, V, k_strides, v_strides, KScale, Bias, place). KScale is (a scale for each block,
a scale for each key). Either of those and Bias may be None, and `place_in` gives the place.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..spec.operands import Keys, Packed
from .addressing import head_start, strides_of


def source_arguments(keys: Keys | None, tile_k: int, tma: bool) -> tuple:
    """K, V, k_strides, v_strides, KScale, Bias, bias_strides, bias heads and length, as the kernels list them."""
    if keys is None:
        return (None,) * 9
    k, v = (x and (_descriptor(x, tile_k) if tma else x.values) for x in (keys.k, keys.v))
    strides = (None if tma or x is None else strides_of(x.values) for x in (keys.k, keys.v))
    bias = (None,) * 3 if keys.bias is None else (keys.bias, strides_of(keys.bias), keys.bias.shape[1])
    scales = (None, keys.k.scale) if keys.k.scaled_by_row else (keys.k.scale, None)
    return k, v, *strides, scales, *bias, keys.k.length


def is_transposed(v: Packed) -> bool:
    return v.values.stride(3) != 1


def _descriptor(x: Packed, tile_k: int) -> TensorDescriptor:
    width = x.values.shape[3]
    values, tile = (x.values.mT, [1, 1, width, tile_k]) if is_transposed(x) else (x.values, [1, 1, tile_k, width])
    strides = [stride or width for stride in strides_of(values)]
    return TensorDescriptor(values, list(values.shape), strides, tile)


@triton.jit
def place_in(bias_strides, bias_heads, length, pair, q_block, heads, kv_heads, BLOCK_K: tl.constexpr):
    """Batch, k/v head, length, and where one query block's scales and bias start. `pair` is batch * heads + head."""
    batch, head = pair // heads, pair % heads
    kv_head = head // (heads // kv_heads)
    bias_start = tl.cast(q_block, tl.int64)
    if bias_strides is not None:
        bias_start = head_start(bias_start * bias_strides[2], bias_strides, batch, head // (heads // bias_heads))
    return batch, kv_head, length, (batch * kv_heads + kv_head) * tl.cdiv(length, BLOCK_K), bias_start


@triton.jit
def load_tile(
    X, strides, source, start,
    TILE_K: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, AT_EDGE: tl.constexpr,
):  # fmt: skip
    """[TILE_K, WIDTH] from token `start`. With AT_EDGE, rows past the end read as zeros, whatever memory holds."""
    batch, head, length, _, _ = source[6]
    if strides is None:
        if TRANSPOSED:
            tile = X.load([batch, head, 0, start]).reshape(WIDTH, TILE_K).T
        else:
            tile = X.load([batch, head, start, 0]).reshape(TILE_K, WIDTH)
    else:
        rows, channels = tl.arange(0, TILE_K), tl.arange(0, WIDTH)
        first = head_start(X, strides, batch, head) + tl.cast(start, tl.int64) * strides[2]
        if TRANSPOSED:  # padded to whole blocks
            tile = tl.load(first + (channels[:, None] * strides[3] + rows[None, :])).T
        elif AT_EDGE:
            tile = tl.load(
                first + (rows[:, None] * strides[2] + channels[None, :]), (start + rows < length)[:, None], 0.0
            )
        else:
            tile = tl.load(first + (rows[:, None] * strides[2] + channels[None, :]))
    return tile


@triton.jit
def score_tile(q, q_factor, source, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, AT_EDGE: tl.constexpr):
    """Products [rows, TILE_K], and the factor [rows] that makes them logits in log2 units."""
    k = load_tile(source[0], source[2], source, start, TILE_K, q.shape[1], False, AT_EDGE)
    products = products_of(q, k)
    if source[4][1] is not None:
        products *= tl.load(source[4][1] + source[6][3].to(tl.int64) * BLOCK_K + start + tl.arange(0, TILE_K))[None, :]
    return products, q_factor * block_scale(source, start, BLOCK_K)


@triton.jit
def tile_logits(q, q_factor, source, start, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, AT_EDGE: tl.constexpr):
    """Logits and their row maximum. The scaling is left for the compiler to fuse with the reference's subtraction."""
    products, factor = score_tile(q, q_factor, source, start, BLOCK_K, TILE_K, AT_EDGE)
    if AT_EDGE or source[5] is not None:
        logits = products * factor[:, None] + column_bias(source, start, TILE_K)[None, :]
        tile_max = tl.max(logits, 1)
    else:
        logits, tile_max = products * factor[:, None], tl.max(products, 1) * factor
    return logits, tile_max


@triton.jit
def products_of(a, b):
    return tl.dot(a, b.T, out_dtype=tl.int32 if a.dtype == tl.int8 else tl.float32).to(tl.float32)


@triton.jit
def block_scale(source, start, BLOCK_K: tl.constexpr):
    return 1.0 if source[4][0] is None else tl.load(source[4][0] + source[6][3] + start // BLOCK_K)


@triton.jit
def column_bias(source, start, TILE_K: tl.constexpr):
    """The source's bias, which hides its padding too; without one, a bias that does only that."""
    columns = start + tl.arange(0, TILE_K)
    if source[5] is None:
        bias = tl.where(columns < source[6][2], 0.0, float("-inf"))
    else:
        bias = tl.load(source[5] + source[6][4] + columns)
    return bias
