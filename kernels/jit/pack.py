"""Gathers, centres, quantises and pools k and v in one read, a block to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import NO_TOKEN, TINY
from ..spec.operands import ChannelStats, KeyMoments, Packed, PackSpec, cdiv, padded_width
from ..spec.precision import QK_MAX, V_MAX
from .addressing import (
    finite,
    head_start,
    is_finite,
    load_channels,
    load_rows,
    scratch,
    storage_type,
    store_channels,
    strides_of,
)
from .launch import launch
from .products import rounded
from .quantize import magnitude_bits, rotated

FEW = tl.constexpr(8)
SMALLEST, NONE, INFINITY_BITS = tl.constexpr(TINY), tl.constexpr(NO_TOKEN), tl.constexpr(0x7F800000)


def pack(
    k: Tensor | None, v: Tensor | None, stats: ChannelStats, spec: PackSpec
) -> tuple[Packed | None, Packed | None, KeyMoments]:
    """Values are (batch, kv_heads, padded tokens, width). For 8-bit v: (batch, kv_heads, blocks * width, block)."""
    x = v if k is None else k
    batch, heads, length, head_dim = x.shape
    length = length if spec.order is None else spec.order.shape[2]
    blocks, width = cdiv(length, spec.block), padded_width(head_dim)

    def packed(dtype: torch.dtype | None, transposed: bool) -> Packed | None:
        if dtype is None:
            return None
        shape = (blocks * width, spec.block) if transposed else (blocks * spec.block, width)
        scale = scratch(x, batch, heads, blocks) if dtype in QK_MAX else None
        return Packed(scratch(x, batch, heads, *shape, dtype=storage_type(dtype, x)), length, dtype, scale)

    def moment(name: str) -> Tensor | None:
        return scratch(x, batch, heads, blocks, head_dim) if name in spec.moments else None

    packed_k, packed_v = packed(spec.k_dtype, False), packed(spec.v_dtype, spec.v_dtype in V_MAX)
    log_weight = scratch(x, batch, heads, blocks) if spec.moments else None
    moments = KeyMoments(moment("k_mean"), moment("k_variance"), moment("v_mean"), log_weight)
    launch(
        _pack, batch * heads * blocks,
        k, None if k is None else strides_of(k), v, None if v is None else strides_of(v), spec.order, spec.bias, stats,
        packed_k and packed_k.values, packed_k and packed_k.scale, packed_v and packed_v.values,
        packed_v and packed_v.scale, moments, heads, length,
        HEAD_DIM=head_dim, WIDTH=width, BLOCK=spec.block, K_MAX=QK_MAX.get(spec.k_dtype), V_MAX=V_MAX.get(spec.v_dtype),
        ROTATE=spec.rotate, CENTRE_V=spec.centre_v,
        num_warps=max(1, spec.block * width // 4096),  # few, as sums across warps cost more than the reading
    )  # fmt: skip
    return packed_k, packed_v, moments


@triton.jit(do_not_specialize=["heads", "length"], do_not_specialize_on_alignment=["Order"])
def _pack(
    K, k_strides, V, v_strides, Order, Bias, stats, KOut, KScale, VOut, VScale, moments, heads, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, K_MAX: tl.constexpr, V_MAX: tl.constexpr,
    ROTATE: tl.constexpr, CENTRE_V: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same tokens of neighbouring heads, which lie together in token-major memory.
    blocks = tl.cdiv(length, BLOCK)
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads % blocks
    batch = tl.program_id(0) // heads // blocks
    batch_head = (batch * heads + head).to(tl.int64)
    index, slots, channels = batch_head * blocks + block, tl.arange(0, BLOCK), tl.arange(0, WIDTH)

    if K is not None:
        tokens, weights, log_weight = _block_rows(Order, Bias, batch_head, block, slots, length, BLOCK)
        k = load_rows(head_start(K, k_strides, batch, head), k_strides, tokens, tokens >= 0, HEAD_DIM, WIDTH)
        k = k.to(tl.float32)  # [BLOCK, WIDTH]
        k_is_finite = tl.max(magnitude_bits(k)) < INFINITY_BITS
        k = finite(k)
        if moments.k_mean is not None:
            mean = tl.sum(k * weights[:, None], 0)
            store_channels(moments.k_mean, index, mean, HEAD_DIM)
            if moments.k_variance is not None:
                apart = k - mean[None, :]
                store_channels(moments.k_variance, index, tl.sum(apart * weights[:, None] * apart, 0), HEAD_DIM)
        if KOut is not None:
            if stats.k_mean is not None:
                k = _centred(k, load_channels(stats.k_mean, batch_head, HEAD_DIM, WIDTH), tokens)
                k *= (1 / load_channels(stats.smooth_scale, batch_head, HEAD_DIM, WIDTH, other=1.0))[None, :]
            if ROTATE:
                k = rotated(k)
            places = (index * BLOCK + slots[:, None]) * WIDTH + channels[None, :]
            tl.store(KOut + places, _quantized(k, KScale, index, 1.0, KOut.dtype.element_ty, K_MAX))

    if V is not None:
        held = slots
        if V_MAX is not None:  # the order in which `as_8bit_operand` leaves the probabilities
            held = slots // 16 * 16 + slots // 2 % 2 * 8 + slots // 4 % 4 * 2 + slots % 2
        tokens, weights, log_weight = _block_rows(Order, Bias, batch_head, block, held, length, BLOCK)
        v = load_rows(head_start(V, v_strides, batch, head), v_strides, tokens, tokens >= 0, HEAD_DIM, WIDTH)
        v = v.to(tl.float32)  # [BLOCK, WIDTH]
        v_amax_bits = tl.max(magnitude_bits(v))
        v = finite(v)
        if moments.v_mean is not None:
            store_channels(moments.v_mean, index, tl.sum(v * weights[:, None], 0), HEAD_DIM)
        if VOut is not None:
            if CENTRE_V:
                centre = load_channels(
                    stats.v_mean if V_MAX is not None else stats.v_coarse_mean, batch_head, HEAD_DIM, WIDTH
                )
                v = _centred(v, centre, tokens)
            if V_MAX is None:
                places = (index * BLOCK + slots[:, None]) * WIDTH + channels[None, :]
            else:
                v *= (1 / load_channels(stats.v_scale, batch_head, HEAD_DIM, WIDTH, other=1.0))[None, :]
                places = (index * WIDTH + channels[None, :]) * BLOCK + slots[:, None]
            # Odd blocks are negated, so that the MAGIC which comes with each product cancels as a row is summed.
            sign = 1.0 - 2.0 * (block % 2)
            tl.store(VOut + places, _quantized(v, VScale, index, sign, VOut.dtype.element_ty, V_MAX))

    if moments.log_weight is not None:
        tl.store(moments.log_weight + index, log_weight)

    # A block that is not finite is read again, a few rows at a time, which leaves the registers to the code above.
    if stats.non_finite is not None and K is not None:
        if not k_is_finite:
            for first in range(0, BLOCK, FEW):
                few, _, _ = _block_rows(Order, Bias, batch_head, block, first + tl.arange(0, FEW), length, BLOCK)
                x = load_rows(head_start(K, k_strides, batch, head), k_strides, few, few >= 0, HEAD_DIM, WIDTH)
                x = x.to(tl.float32)  # NaN counts as both infinities
                _note_first(stats.non_finite, 3 * batch_head + 1, few, ~is_finite(x) & ~(x < 0), HEAD_DIM)
                _note_first(stats.non_finite, 3 * batch_head + 2, few, ~is_finite(x) & ~(x > 0), HEAD_DIM)
    if stats.non_finite is not None and V is not None:
        if v_amax_bits >= INFINITY_BITS:
            v_amax_bits = 0
            for first in range(0, BLOCK, FEW):
                few, _, _ = _block_rows(Order, Bias, batch_head, block, first + tl.arange(0, FEW), length, BLOCK)
                x = load_rows(head_start(V, v_strides, batch, head), v_strides, few, few >= 0, HEAD_DIM, WIDTH)
                _note_first(stats.non_finite, 3 * batch_head, few, ~is_finite(x.to(tl.float32)), HEAD_DIM)
                v_amax_bits = tl.maximum(v_amax_bits, tl.max(magnitude_bits(finite(x))))
        tl.atomic_max(stats.v_amax.to(tl.pointer_type(tl.int32)) + batch_head, v_amax_bits, sem="relaxed")


@triton.jit
def _block_rows(Order, Bias, batch_head, block, slots, length, BLOCK: tl.constexpr):
    """The tokens in a block's slots, or -1 if hidden; their weights, which sum to 1; and log2 of their total."""
    rows = block * BLOCK + slots
    visible, highest = rows < length, 0.0
    if Bias is None:
        weights, total = visible.to(tl.float32), tl.minimum(BLOCK, length - block * BLOCK).to(tl.float32)
    else:
        bias = tl.load(Bias + batch_head * tl.cdiv(length, BLOCK) * BLOCK + rows)
        visible &= bias > float("-inf")
        highest = tl.maximum(tl.max(bias, 0), -1e30)
        weights = tl.exp2(bias - highest)
        total = tl.sum(weights, 0)
    if Order is not None:
        rows = tl.load(Order + batch_head * length + rows, visible, other=0)
    return tl.where(visible, rows, -1), weights / tl.maximum(total, 1.0), highest + tl.log2(total)


@triton.jit
def _centred(x, centre, tokens):
    """Hidden rows stay zeros. One FMA does that, where a select would be a second instruction at half the rate."""
    return tl.fma(tl.where(tokens >= 0, -1.0, 0.0)[:, None], centre[None, :], x)


@triton.jit
def _note_first(Table, row, tokens, found, HEAD_DIM: tl.constexpr):
    channels, first = tl.arange(0, found.shape[1]), tl.min(tl.where(found, tokens[:, None], NONE), 0)
    tl.atomic_min(Table + row * HEAD_DIM + channels, first, channels < HEAD_DIM, sem="relaxed")


@triton.jit
def _quantized(x, Scale, index, sign, DTYPE: tl.constexpr, LARGEST: tl.constexpr):
    if LARGEST is not None:
        scale = tl.maximum(tl.max(tl.abs(x)), SMALLEST) / LARGEST * sign
        tl.store(Scale + index, scale)
        x *= 1.0 / scale
    return rounded(x, DTYPE)
