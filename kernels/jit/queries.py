"""Gathers and quantises queries inside the kernels that use them."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..spec.operands import Queries
from .addressing import head_start, load_channels, load_rows, readable, strides_of
from .products import rounded
from .quantize import rotated, row_amax


class QSource(NamedTuple):
    """`Queries` as a kernel's argument."""

    Q: Any
    strides: Any
    logit_scale: Any
    Order: Any
    SmoothScale: Any
    Scale: Any


def q_source(q: Queries) -> QSource:
    values = readable(q.values)
    return QSource(values, strides_of(values), q.logit_scale, q.order, q.smooth_scale, q.scale)


@triton.jit
def tokens_at(Order, batch_head, slots, length):
    """The token in each slot, or -1."""
    if Order is None:
        tokens = tl.where(slots < length, slots, -1)
    else:
        tokens = tl.load(Order + batch_head.to(tl.int64) * length + slots, slots < length, other=-1)
    return tokens


@triton.jit
def load_queries(source, batch_head, heads, tokens, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """[len(tokens), WIDTH], as the caller gave them."""
    start = head_start(source.Q, source.strides, batch_head // heads, batch_head % heads)
    return load_rows(start, source.strides, tokens, tokens >= 0, HEAD_DIM, WIDTH)


@triton.jit
def as_operand(x, source, kv_index, form):
    """Queries [rows, WIDTH] in the keys' type, and the scale [rows] that turns their products into logits."""
    q_scale = tl.full([x.shape[0]], source.logit_scale, tl.float32)
    if form.Q_MAX is not None:
        x = x.to(tl.float32)
        if source.SmoothScale is not None:
            x *= load_channels(source.SmoothScale, kv_index, form.HEAD_DIM, form.WIDTH)[None, :]
        if form.ROTATE:
            x = rotated(x)
        step = row_amax(x) / form.Q_MAX
        x *= (1 / step)[:, None]
        q_scale *= step
    return rounded(x, form.QK_TYPE), q_scale


@triton.jit
def through_memory(q, q_scale, Rows, Scales, in_bounds, ROOM: tl.constexpr):
    """Stores quantised queries, each in the ROOM bytes at one of `Rows`, and loads them back.

    On Hopper, Triton keeps an operand in shared memory only if it was loaded. In registers it makes the loop spill.
    """
    channels = tl.arange(0, q.shape[1])[None, :]
    pointers, fits = Rows[:, None] + channels, in_bounds[:, None] & (channels < ROOM)
    tl.store(pointers, q, fits)
    tl.store(Scales, q_scale, in_bounds)
    tl.debug_barrier()
    return tl.load(pointers, fits, other=0.0), tl.load(Scales, in_bounds, other=0.0)
