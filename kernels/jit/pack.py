"""Gathers, centres, quantises and pools a tensor in one read, a block to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import Packed, PackSpec, cdiv, is_aligned, padded_width
from ..spec.precision import FP8, LARGEST
from .addressing import head_start, load_channels, load_rows, store_channels, strides_of
from .launch import launcher

SMALLEST = tl.constexpr(TINY)
# Triton's interpreter misreads these two types. With wider ones in their place it still runs every line.
INTERPRETER_TYPES = {torch.bfloat16: torch.float32, FP8: torch.float16}


def pack(x: Tensor, spec: PackSpec) -> Packed:
    """Values are (batch, heads, padded tokens, padded head dim), or x itself where the main loop can read that."""
    return _pack(x, spec, transposed=False)


def pack_values(v: Tensor, spec: PackSpec) -> Packed:
    """As `pack`, but FP8 products need the summed axis contiguous: FP8 values are a view of transposed memory."""
    return _pack(v, spec, transposed=spec.dtype == FP8)


def storage_type(dtype: torch.dtype, beside: Tensor) -> torch.dtype:
    return INTERPRETER_TYPES.get(dtype, dtype) if beside.is_cpu else dtype


def _pack(x: Tensor, spec: PackSpec, transposed: bool) -> Packed:
    x = x.to(storage_type(FP8, x)) if x.dtype == FP8 else x
    batch, heads, length, head_dim = x.shape
    length = length if spec.order is None else spec.order.shape[2]
    blocks, width = cdiv(length, spec.block), padded_width(head_dim)
    padded = blocks * spec.block

    def floats(wanted: object, *shape: int) -> Tensor | None:
        return x.new_empty(batch, heads, *shape, dtype=torch.float32) if wanted else None

    values = None
    if not _readable_as_it_is(x, spec):
        dtype = storage_type(spec.dtype, x)
        values = x.new_empty(batch, heads, *((width, padded) if transposed else (padded, width)), dtype=dtype)
    by_products = (
        floats(spec.scale_by, padded if spec.scale_by == "row" else blocks),
        floats(1 in spec.moments, blocks, head_dim),
        floats(2 in spec.moments, blocks, head_dim),
        floats(spec.moments, blocks),
        floats(spec.lse_k_mean is not None, padded),
    )
    if values is not None or spec.moments:
        tables = [t for t in (spec.k_mean, spec.channel_scale, spec.lse_k_mean) if t is not None]
        strides = (*strides_of(x)[:2], *x.stride()[2:])  # so that a slice of one token compiles nothing new
        launcher(_pack_block, batch * heads * blocks)(
            x, strides, spec.order, spec.k_mean, spec.channel_scale, spec.bias, spec.lse_k_mean, values, *by_products,
            heads, heads // tables[0].shape[1] if tables else 1, length,
            HEAD_DIM=head_dim, WIDTH=width, BLOCK=spec.block, SCALE_BY_ROW=spec.scale_by == "row",
            LARGEST=LARGEST.get(spec.dtype), TRANSPOSED=transposed,
            BUTTERFLIES=width.bit_length() - 1 if spec.rotate else 0,
            num_warps=max(1, spec.block * width // 4096),  # few, as sums across warps cost more than the reading
        )  # fmt: skip
    values = x if values is None else values.mT if transposed else values
    return Packed(values, length, spec.dtype, *by_products, spec.rotate, spec.scale_by == "row")


def _readable_as_it_is(x: Tensor, spec: PackSpec) -> bool:
    bias = spec.bias if x.dtype == FP8 else None  # a cache's unwritten bytes often read as NaN
    steps = spec.order, spec.k_mean, spec.channel_scale, spec.scale_by, bias
    return x.dtype == spec.dtype and all(step is None for step in steps) and is_aligned(x)


@triton.jit(do_not_specialize=["heads", "gqa_group", "length"], do_not_specialize_on_alignment=["Order"])
def _pack_block(
    X, strides, Order, KMean, ChannelScale, Bias, LseKMean, Values, Scale, Mean, MeanSq, LogWeight, LseCorrection,
    heads, gqa_group, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SCALE_BY_ROW: tl.constexpr, LARGEST: tl.constexpr, TRANSPOSED: tl.constexpr, BUTTERFLIES: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same tokens of neighbouring heads, which lie together in token-major memory.
    blocks = tl.cdiv(length, BLOCK)
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads % blocks
    batch = tl.program_id(0) // heads // blocks
    batch_head = (batch * heads + head).to(tl.int64)
    index = batch_head * blocks + block
    slots = tl.arange(0, BLOCK)
    held = slots
    if TRANSPOSED:  # the order in which `softmax.as_fp8_operand` leaves the probabilities
        held = slots // 16 * 16 + slots // 2 % 2 * 8 + slots // 4 % 4 * 2 + slots % 2
    rows = block * BLOCK + held
    in_bounds = rows < length
    bias = None
    if Bias is not None:
        bias = tl.load(Bias + index * BLOCK + held)
        in_bounds &= bias > float("-inf")
    if Order is not None:
        rows = tl.load(Order + batch_head * length + rows, in_bounds, other=0)

    # [BLOCK, WIDTH]
    x = load_rows(head_start(X, strides, batch, head), strides, rows, in_bounds, HEAD_DIM, WIDTH).to(tl.float32)
    if LseKMean is not None:
        lse_k_mean = load_channels(LseKMean, batch_head // gqa_group, HEAD_DIM, WIDTH)
        tl.store(LseCorrection + index * BLOCK + slots, tl.sum(x * lse_k_mean[None, :], 1))
    if KMean is not None:
        k_mean = load_channels(KMean, batch_head // gqa_group, HEAD_DIM, WIDTH)
        x = tl.where(in_bounds[:, None], x - k_mean[None, :], 0.0)
    if ChannelScale is not None:
        x *= load_channels(ChannelScale, batch_head // gqa_group, HEAD_DIM, WIDTH)[None, :]
    if LogWeight is not None:
        _pool(x, bias, tl.minimum(BLOCK, length - block * BLOCK), Mean, MeanSq, LogWeight, index, HEAD_DIM)
    if BUTTERFLIES > 0:
        x *= WIDTH**-0.5
        for stage in tl.static_range(BUTTERFLIES):
            x = _butterfly(x, 1 << stage)
    if Scale is not None:
        # Magnitudes order as their bits do, with NaN highest: a model's NaN reaches the scale, and is not rounded away.
        amax = tl.max(tl.maximum(tl.abs(x), SMALLEST, tl.PropagateNan.ALL).to(tl.int32, bitcast=True), 1)
        if SCALE_BY_ROW:
            scale = amax.to(tl.float32, bitcast=True) / LARGEST
            tl.store(Scale + index * BLOCK + slots, scale)
            x *= (1.0 / scale)[:, None]
        else:
            scale = tl.max(amax, 0).to(tl.float32, bitcast=True) / LARGEST
            tl.store(Scale + index, scale)
            x *= 1.0 / scale
    if Values is not None:
        channels = tl.arange(0, WIDTH)
        if TRANSPOSED:
            places = (batch_head * WIDTH + channels[None, :]) * (blocks * BLOCK) + block * BLOCK + slots[:, None]
        else:
            places = (index * BLOCK + slots[:, None]) * WIDTH + channels[None, :]
        tl.store(Values + places, _rounded(x, Values.dtype.element_ty))


@triton.jit
def _pool(x, bias, size, Mean, MeanSq, LogWeight, index, HEAD_DIM: tl.constexpr):
    """x is [BLOCK, WIDTH], and zero past its `size` rows."""
    weighted, highest, total = x, 0.0, size.to(tl.float32)
    if bias is not None:
        highest = tl.maximum(tl.max(bias, 0), -1e30)
        weights = tl.exp2(bias - highest)
        weighted, total = x * weights[:, None], tl.sum(weights, 0)
    tl.store(LogWeight + index, highest + tl.log2(total))
    share = 1 / tl.maximum(total, 1.0)
    if Mean is not None:
        store_channels(Mean, index, tl.sum(weighted, 0) * share, HEAD_DIM)
    if MeanSq is not None:
        store_channels(MeanSq, index, tl.sum(weighted * x, 0) * share, HEAD_DIM)


@triton.jit
def _butterfly(x, APART: tl.constexpr):
    """One stage of the Hadamard transform: channels a and b that lie APART become a + b and a - b."""
    ROWS: tl.constexpr = x.shape[0]
    WIDTH: tl.constexpr = x.shape[1]
    pairs = x.reshape(ROWS, WIDTH // (2 * APART), 2, APART)
    is_second = tl.arange(0, 2)[None, None, :, None].to(tl.float32)
    return (tl.sum(pairs, 2, keep_dims=True) - 2 * is_second * pairs).reshape(ROWS, WIDTH)


@triton.jit
def _rounded(x, DTYPE: tl.constexpr):
    if DTYPE == tl.int8:
        # Adding 1.5 * 2**23 leaves the nearest integer in the low bits, without the slow conversion unit.
        rounded = (x + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    else:
        rounded = x.to(DTYPE)
    return rounded
