"""Orders that need no data, and a plan's orders as a call reads them."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.call import Call
from ..spec.constants import PLAN_ROWS
from ..spec.layout import spread_rows
from ..spec.spans import Spans, clipped, total
from ..spec.sparsity import Plan, SparsityConfig

Grid = tuple[int, int, int]


class Tokens(NamedTuple):
    """The queries or the keys of a call, as int32 token numbers. Only `protected` holds protected ones."""

    protected: Tensor
    natural: Tensor
    cubes: Tensor  # empty if the grid is not known, or does not fit
    sample: Tensor  # PLAN_ROWS of them, or none


def tokens_of(sparsity: SparsityConfig, q_len: int, kv_len: int, device: torch.device) -> tuple[Tokens, Tokens]:
    sides = (sparsity.query_spans(q_len), (), q_len), (sparsity.key_spans(kv_len), sparsity.protected_keys, kv_len)
    found = (_on_host(*side, sparsity.grid, pinned=device.type == "cuda") for side in sides)
    queries, keys = (Tokens(*joined.to(device, non_blocking=True).split_with_sizes(sizes)) for joined, sizes in found)
    return queries, keys


def natural_plan(sparsity: SparsityConfig, q: Tensor, k: Tensor) -> Plan:
    queries, keys = tokens_of(sparsity, q.shape[2], k.shape[2], q.device)
    q_order, k_order = torch.cat([queries.protected, queries.natural]), torch.cat([keys.natural, keys.protected])
    return Plan(sparsity, q_order.repeat(*q.shape[:2], 1), k_order.repeat(*k.shape[:2], 1))


def orders_for(call: Call) -> tuple[Tensor, Tensor] | None:
    """On the call's device, for its batch. Protected queries are padded to whole blocks, as `tables_for` expects.

    So no block of the others depends on the prompt's length, and the conditions of a step have the same blocks.
    """
    plan, sparsity, device = call.plan, call.sparsity, call.q.device
    if plan is None or sparsity is None or plan.q_order is None or plan.k_order is None:
        return None
    q_order, k_order = plan.q_order.to(device, non_blocking=True), plan.k_order.to(device, non_blocking=True)
    if plan.made_for is not None:
        made = tokens_of(plan.made_for, q_order.shape[2], k_order.shape[2], device)
        queries, keys = tokens_of(sparsity, call.q.shape[2], call.k.shape[2], device)
        q_order = _renumbered(q_order[:, :, len(made[0].protected) :], made[0], queries)
        k_order = _renumbered(k_order[:, :, : len(made[1].natural)], made[1], keys)
        q_order = torch.cat([queries.protected.expand(*q_order.shape[:2], -1), q_order], 2)
        k_order = torch.cat([k_order, keys.protected.expand(*k_order.shape[:2], -1)], 2)
    protected = total(sparsity.query_spans(call.q.shape[2]))
    if padding := -protected % sparsity.unit[0]:
        empty = q_order.new_full((*q_order.shape[:2], padding), -1)
        q_order = torch.cat([q_order[:, :, :protected], empty, q_order[:, :, protected:]], 2)
    if (times := call.q.shape[0] // q_order.shape[0]) > 1:
        q_order, k_order = q_order.repeat(times, 1, 1), k_order.repeat(times, 1, 1)
    return q_order, k_order


def _renumbered(order: Tensor, old: Tokens, new: Tokens) -> Tensor:
    return new.natural[torch.searchsorted(old.natural, order.contiguous(), out_int32=True)]


def in_spans(spans: Spans, length: int) -> Tensor:
    inside = torch.zeros(length, dtype=torch.bool, device="cpu")
    for start, stop in spans:
        inside[start:stop] = True
    return inside


def staged(table: Tensor, pinned: bool) -> Tensor:
    """A copy to a GPU from memory that is not pinned may wait for the GPU."""
    return table.pin_memory() if pinned else table


@functools.lru_cache(maxsize=8)
def _on_host(spans: Spans, extra: Spans, length: int, grid: Grid | None, pinned: bool) -> tuple[Tensor, list[int]]:
    """The grid may cover the tokens that are not protected, all but the `extra` keys, or all."""
    protected = in_spans(spans, length)
    natural = (~protected).nonzero()[:, 0]
    cubes = natural[:0]
    for outside in (spans, clipped(extra, length), ()) if grid else ():
        if grid and math.prod(grid) == length - total(outside):
            cubes = (~in_spans(outside, length)).nonzero()[:, 0][cube_order(grid)]
            cubes = cubes[~protected[cubes]]
            break
    sample = natural[spread_rows(PLAN_ROWS, len(natural), natural.device)] if len(natural) else natural
    lists = protected.nonzero()[:, 0], natural, cubes, sample
    return staged(torch.cat(lists).int(), pinned), [len(tokens) for tokens in lists]


def cube_order(grid: Grid) -> Tensor:
    """Morton order: a run of tokens is a small cube in time and space."""
    code = torch.zeros(grid, dtype=torch.int64, device="cpu")
    for axis, size in enumerate(grid):
        place, bit = torch.arange(size, device="cpu")[:, None], torch.arange(size.bit_length(), device="cpu")
        code += ((place >> bit & 1) << (3 * bit + 2 - axis)).sum(1).view([-1 if a == axis else 1 for a in range(3)])
    return code.flatten().argsort()
