"""Reading a source of keys, tile by tile, through TMA or through pointers.

In a kernel, a source is the tuple (K, V, k_strides, v_strides, KScale, Bias, batch, kv_head, length). KScale and Bias
already point at the program's own row, and may be None.
"""

import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from ..operands import Keys, Packed
from .rows import head_start, strides_of


def source_arguments(keys: Keys | None, tile_k: int, tma: bool) -> tuple:
    """K, V, k_strides, v_strides, KScale, Bias, bias_strides, bias heads and length, as the kernels list them."""
    if keys is None:
        return (None,) * 9
    k, v = (_descriptor(x, tile_k) if tma else x.values for x in (keys.k, keys.v))
    strides = (None if tma else strides_of(x.values) for x in (keys.k, keys.v))
    bias = (None,) * 3 if keys.bias is None else (keys.bias, strides_of(keys.bias), keys.bias.shape[1])
    return k, v, *strides, keys.k.scale, *bias, keys.k.length


def is_transposed(v: Packed) -> bool:
    return v.values.stride(3) != 1


def _descriptor(x: Packed, tile_k: int) -> TensorDescriptor:
    width = x.values.shape[3]
    values, tile = (x.values.mT, [1, 1, width, tile_k]) if is_transposed(x) else (x.values, [1, 1, tile_k, width])
    strides = [stride or width for stride in strides_of(values)]
    return TensorDescriptor(values, list(values.shape), strides, tile)


@triton.jit
def load_tile(
    X, strides, source, start,
    TILE_K: tl.constexpr, WIDTH: tl.constexpr, TRANSPOSED: tl.constexpr, AT_EDGE: tl.constexpr,
):  # fmt: skip
    """[TILE_K, WIDTH] from token `start`. With AT_EDGE, rows past the end read as zeros, whatever memory holds."""
    batch, head, length = source[6], source[7], source[8]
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
    factor = q_factor
    if source[4] is not None:
        factor = q_factor * tl.load(source[4] + start // BLOCK_K)
    if q.dtype == tl.int8:
        products = tl.dot(q, k.T, out_dtype=tl.int32).to(tl.float32)
    else:
        products = tl.dot(q, k.T)
    return products, factor
