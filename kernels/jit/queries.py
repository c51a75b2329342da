"""Gathers and quantises queries inside the kernels that use them, and takes each block's moments."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from ..spec.operands import Queries, cdiv, padded_width
from .addressing import finite, head_start, load_channels, load_rows, readable, scratch, store_channels, strides_of
from .launch import launch
from .products import rounded
from .quantize import rotated, row_amax


class QSource(NamedTuple):
    """`Queries` as a kernel's argument, but for their order."""

    Q: Any
    strides: Any
    SmoothScale: Any
    Scale: Any


def q_arguments(q: Queries) -> tuple[QSource, Tensor | None, int]:
    """The source, its order and its slots."""
    values = readable(q.values)
    return QSource(values, strides_of(values), q.smooth_scale, q.scale), q.order, q.length


def query_moments(q: Queries, block: int) -> tuple[Tensor, Tensor]:
    batch, heads, _, head_dim = q.values.shape
    blocks, width = cdiv(q.length, block), padded_width(head_dim)
    mean, variance = (scratch(q.values, batch, heads, blocks, head_dim) for _ in range(2))
    launch(
        _query_moments, batch * heads * blocks, q.values, strides_of(q.values), q.order, q.length, mean, variance,
        heads, HEAD_DIM=head_dim, WIDTH=width, BLOCK=block, num_warps=max(1, block * width // 4096),
    )  # fmt: skip
    return mean, variance


@triton.jit(do_not_specialize=["length", "heads"], do_not_specialize_on_alignment=["Order"])
def _query_moments(
    Q, strides, Order, length, Mean, Variance, heads,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    blocks = tl.cdiv(length, BLOCK)
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads % blocks
    batch = tl.program_id(0) // heads // blocks
    batch_head = batch * heads + head
    tokens = tokens_at(Order, batch_head, block * BLOCK + tl.arange(0, BLOCK), length)
    x = finite(load_rows(head_start(Q, strides, batch, head), strides, tokens, tokens >= 0, HEAD_DIM, WIDTH))
    share = 1 / tl.sum((tokens >= 0).to(tl.float32), 0)
    mean = tl.sum(x, 0) * share  # [WIDTH]
    store_channels(Mean, batch_head * blocks + block, mean, HEAD_DIM)
    x = tl.where((tokens >= 0)[:, None], x - mean[None, :], 0.0)
    store_channels(Variance, batch_head * blocks + block, tl.sum(x * x, 0) * share, HEAD_DIM)


@triton.jit
def tokens_at(Order, batch_head, slots, length):
    """The token in each slot, or -1."""
    if Order is None:
        tokens = tl.where(slots < length, slots, -1)
    else:
        tokens = tl.load(Order + batch_head.to(tl.int64) * length + slots, slots < length, other=-1)
    return tokens


@triton.jit
def load_queries(source, batch_head, heads, tokens, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, first_channel=0):
    """[len(tokens), WIDTH], as the caller gave them."""
    start = head_start(source.Q, source.strides, batch_head // heads, batch_head % heads)
    return load_rows(start, source.strides, tokens, tokens >= 0, HEAD_DIM, WIDTH, first_channel)


@triton.jit
def as_operand(
    x, SmoothScale, kv_index, scale,
    HEAD_DIM: tl.constexpr, QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr,
):  # fmt: skip
    """Queries [rows, WIDTH] in the keys' type, and the scale [rows] that turns their products into logits."""
    q_scale = tl.full([x.shape[0]], scale, tl.float32)
    if Q_MAX is not None:
        x = x.to(tl.float32)
        if SmoothScale is not None:
            x *= load_channels(SmoothScale, kv_index, HEAD_DIM, x.shape[1])[None, :]
        if ROTATE:
            x = rotated(x)
        step = row_amax(x) / Q_MAX
        x *= (1 / step)[:, None]
        q_scale *= step
    return rounded(x, QK_TYPE), q_scale


@triton.jit
def through_memory(q, q_scale, Out, row_stride, Scale, rows, OUT_WIDTH: tl.constexpr):
    """Stores quantised queries in the rows that their output will take, and loads them back. Row -1 reads as zeros.

    On Hopper, Triton keeps an operand in shared memory only if it was loaded. In registers it makes the loop spill.
    """
    channels, in_bounds = tl.arange(0, q.shape[1])[None, :], rows >= 0
    STEP: tl.constexpr = Out.dtype.element_ty.primitive_bitwidth // q.dtype.primitive_bitwidth
    pointers = Out.to(tl.pointer_type(q.dtype)) + rows.to(tl.int64)[:, None] * row_stride * STEP + channels
    fits = in_bounds[:, None] & (channels < STEP * OUT_WIDTH)
    tl.store(pointers, q, fits)
    tl.store(Scale + rows, q_scale, in_bounds)
    tl.debug_barrier()
    return tl.load(pointers, fits, other=0.0), tl.load(Scale + rows, in_bounds, other=0.0)
