"""Gathers, centres, quantises and pools a tensor in one read, a block to a program."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import Packed, Recipe, blocks_in, is_aligned, padded_width
from ..spec.precision import FP8, LARGEST
from .addressing import head_start, load_channels, load_rows, store_channels, strides_of
from .launch import launcher

SMALLEST = tl.constexpr(TINY)
# Triton's interpreter misreads these two types. With wider ones in their place it still runs every line.
INTERPRETER_TYPES = {torch.bfloat16: torch.float32, FP8: torch.float16}


def pack(x: Tensor, recipe: Recipe) -> Packed:
    """Values are (batch, heads, padded tokens, padded head dim), or x itself where the main loop can read that."""
    return _pack(x, recipe, transposed=False)


def pack_values(v: Tensor, recipe: Recipe) -> Packed:
    """As `pack`, but FP8 products need the summed axis contiguous: FP8 values are a view of transposed memory."""
    return _pack(v, recipe, transposed=recipe.dtype == FP8)


def storage_type(dtype: torch.dtype, beside: Tensor) -> torch.dtype:
    return INTERPRETER_TYPES.get(dtype, dtype) if beside.is_cpu else dtype


def _pack(x: Tensor, recipe: Recipe, transposed: bool) -> Packed:
    x = x.to(storage_type(FP8, x)) if x.dtype == FP8 else x
    batch, heads, length, head_dim = x.shape
    length = length if recipe.order is None else recipe.order.shape[2]
    blocks, width = blocks_in(length, recipe.block), padded_width(head_dim)
    padded = blocks * recipe.block

    def floats(wanted: object, *shape: int) -> Tensor | None:
        return x.new_empty(batch, heads, *shape, dtype=torch.float32) if wanted else None

    values = None
    if not _readable_as_it_is(x, recipe):
        dtype = storage_type(recipe.dtype, x)
        values = x.new_empty(batch, heads, *((width, padded) if transposed else (padded, width)), dtype=dtype)
    by_products = (
        floats(recipe.scale_by, padded if recipe.scale_by == "row" else blocks),
        floats(1 in recipe.moments, blocks, head_dim),
        floats(2 in recipe.moments, blocks, head_dim),
        floats(recipe.moments, blocks),
        floats(recipe.probe is not None, padded),
    )
    if values is not None or recipe.moments:
        tables = [t for t in (recipe.centre, recipe.gain, recipe.probe) if t is not None]
        strides = (*strides_of(x)[:2], *x.stride()[2:])  # so that a slice of one token compiles nothing new
        launcher(_pack_block, batch * heads * blocks)(
            x, strides, recipe.order, recipe.centre, recipe.gain, recipe.bias, recipe.probe, values, *by_products,
            heads, heads // tables[0].shape[1] if tables else 1, length,
            head_dim, width, recipe.block, recipe.scale_by == "row", LARGEST.get(recipe.dtype), transposed,
            width.bit_length() - 1 if recipe.rotate else 0,
            num_warps=max(1, recipe.block * width // 4096),  # few, as sums across warps cost more than the reading
        )  # fmt: skip
    values = x if values is None else values.mT if transposed else values
    return Packed(values, length, recipe.dtype, *by_products, recipe.rotate, recipe.scale_by == "row")


def _readable_as_it_is(x: Tensor, recipe: Recipe) -> bool:
    hiding = recipe.bias if x.dtype == FP8 else None  # a cache's unwritten bytes often read as NaN
    steps = recipe.order, recipe.centre, recipe.gain, recipe.scale_by, hiding
    return x.dtype == recipe.dtype and all(step is None for step in steps) and is_aligned(x)


@triton.jit(do_not_specialize=["heads", "sharing", "length"], do_not_specialize_on_alignment=["Order"])
def _pack_block(
    X, strides, Order, Centre, Gain, Bias, Probe, Values, Scale, Mean, Power, LogWeight, Products,
    heads, sharing, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    SCALE_BY_ROW: tl.constexpr, LARGEST: tl.constexpr, TRANSPOSED: tl.constexpr, BUTTERFLIES: tl.constexpr,
):  # fmt: skip
    # Neighbouring programs take the same tokens of neighbouring heads, which lie together in token-major memory.
    blocks = tl.cdiv(length, BLOCK)
    head, block, batch = (
        tl.program_id(0) % heads,
        tl.program_id(0) // heads % blocks,
        tl.program_id(0) // heads // blocks,
    )
    pair = (batch * heads + head).to(tl.int64)
    index = pair * blocks + block
    slots = tl.arange(0, BLOCK)
    held = slots
    if TRANSPOSED:  # the order in which `softmax.as_fp8_operand` leaves the probabilities
        held = slots // 16 * 16 + slots // 2 % 2 * 8 + slots // 4 % 4 * 2 + slots % 2
    rows = block * BLOCK + held
    real = rows < length
    bias = None
    if Bias is not None:
        bias = tl.load(Bias + index * BLOCK + held)
        real &= bias > float("-inf")
    if Order is not None:
        rows = tl.load(Order + pair * length + rows, real, other=0)

    x = load_rows(head_start(X, strides, batch, head), strides, rows, real, HEAD_DIM, WIDTH).to(tl.float32)
    if Probe is not None:
        probe = load_channels(Probe, pair // sharing, HEAD_DIM, WIDTH)
        tl.store(Products + index * BLOCK + slots, tl.sum(x * probe[None, :], 1))
    if Centre is not None:
        x = tl.where(real[:, None], x - load_channels(Centre, pair // sharing, HEAD_DIM, WIDTH)[None, :], 0.0)
    if Gain is not None:
        x *= load_channels(Gain, pair // sharing, HEAD_DIM, WIDTH)[None, :]
    if LogWeight is not None:
        _pool(x, bias, tl.minimum(BLOCK, length - block * BLOCK), Mean, Power, LogWeight, index, HEAD_DIM)
    if BUTTERFLIES > 0:
        x *= WIDTH**-0.5
        for stage in tl.static_range(BUTTERFLIES):
            x = _butterfly(x, 1 << stage)
    if Scale is not None:
        # Magnitudes order as their bits do, with NaN highest: a model's NaN reaches the scale, and is not rounded away.
        peaks = tl.max(tl.maximum(tl.abs(x), SMALLEST, tl.PropagateNan.ALL).to(tl.int32, bitcast=True), 1)
        if SCALE_BY_ROW:
            scale = peaks.to(tl.float32, bitcast=True) / LARGEST
            tl.store(Scale + index * BLOCK + slots, scale)
            x *= (1.0 / scale)[:, None]
        else:
            scale = tl.max(peaks, 0).to(tl.float32, bitcast=True) / LARGEST
            tl.store(Scale + index, scale)
            x *= 1.0 / scale
    if Values is not None:
        channels = tl.arange(0, WIDTH)
        if TRANSPOSED:
            places = (pair * WIDTH + channels[None, :]) * (blocks * BLOCK) + block * BLOCK + slots[:, None]
        else:
            places = (index * BLOCK + slots[:, None]) * WIDTH + channels[None, :]
        tl.store(Values + places, _rounded(x, Values.dtype.element_ty))


@triton.jit
def _pool(x, bias, size, Mean, Power, LogWeight, index, HEAD_DIM: tl.constexpr):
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
    if Power is not None:
        store_channels(Power, index, tl.sum(weighted * x, 0) * share, HEAD_DIM)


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
