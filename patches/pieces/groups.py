"""Divides a module's heads into the fewest groups that fit in the room.

Planning and attending have kernels that take as long for one head as for forty. So each group is as large as it can
be, and is given the rest of the room as its workspace.
"""

import functools
from typing import NamedTuple

import torch

from ...kernels.pipeline import chunking
from ...kernels.pipeline.options import options_of
from ...kernels.spec.call import Call
from ...kernels.spec.operands import cdiv
from ...kernels.spec.sparsity import SparsityConfig

VALUE_BYTES = 2


class Group(NamedTuple):
    heads: slice
    workspace: int  # bytes, for each item of the batch


class Shape(NamedTuple):
    heads: int
    tokens: int
    head_dim: int
    holds_q_and_k: bool  # They are made before the first group. If not, the output of all heads is held after it.
    protected_tokens: int


@functools.lru_cache(maxsize=64)
def groups_of(shape: Shape, room: int, fewest: int) -> tuple[Group, ...]:
    """`room` is in values, beyond what is held for all heads."""
    head, workspace = shape.tokens * shape.head_dim * VALUE_BYTES, _workspace(shape)
    tensors = head * (2 if shape.holds_q_and_k else 4)  # A group makes v and its output, and q and k if it must.
    held = tensors + chunking.ORDER_BYTES * 2 * shape.tokens
    groups, done = list[Group](), 0
    while left := shape.heads - done:
        # A group's q and k make way for its output, which is half their size. Without them, no output exists at first.
        spare_heads = done if shape.holds_q_and_k else shape.heads * (done == 0)
        free = room * VALUE_BYTES + head * spare_heads
        # Planning for one more group would cost more than running the last heads in two chunks.
        count = left if left * held + cdiv(left, 2) * workspace <= free else free // (held + workspace)
        count = max(1, min(count, cdiv(shape.heads, fewest)))
        groups.append(Group(slice(done, done + count), max(workspace, free - count * tensors)))
        done += count
    return tuple(groups)


def _workspace(shape: Shape) -> int:
    """The bytes for one head of a usual sparse call. A call that needs more runs its heads in turn."""
    q = torch.empty(1, 1, shape.tokens, shape.head_dim, dtype=torch.bfloat16, device="meta")
    sparsity = SparsityConfig(protected=((0, shape.protected_tokens),))
    call = Call(q, q, q, precision="int8", sparsity=sparsity, audit=True)
    return chunking.attending_bytes(call, options_of(call), shape.tokens, shape.tokens)
