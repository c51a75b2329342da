"""Splits a call into chunks of heads that run one after another, so that its workspace stays bounded.

The budget goes by shapes alone, and never by how much memory is free.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..spec.call import Call, Execution
from ..spec.constants import (
    AUDIT_LISTS,
    AUDIT_PARTS,
    AUDIT_ROWS,
    DENSE_PARTS,
    EXACT_ROWS,
    LIST_WINDOW,
    PLAN_ROWS,
    POOL_GROUP,
    QUERY_BLOCK,
)
from ..spec.operands import cdiv, is_aligned, padded_width, pool_size
from .options import Options

WORKSPACE_PER_Q = 1.24  # the budget, as a multiple of q's size
SMALL_WORKSPACE = 255 * 10**6  # bytes: a call that needs less is never split, as the extra launches would cost more
ORDER_BYTES = 8  # for each query and each key of a head: its int32 in the plan, and in the copy that a call reads


class HeadChunk(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice
    whole: bool = False  # it is the only chunk, which spares a short call the slicing

    def of_q(self, x: Tensor) -> Tensor:
        """This chunk's part of a tensor that starts (batch, heads), or (batch, 1) for all heads alike."""
        if self.whole:
            return x
        return x[self.batch] if x.shape[1] == 1 else x[self.batch, self.heads]

    def of_kv(self, x: Tensor) -> Tensor:
        return x if self.whole else x[self.batch, self.kv_heads]


def head_chunks(q: Tensor, k: Tensor, fitting: int, *, unshared: bool = False) -> Iterator[HeadChunk]:
    """Chunks of at most `fitting` k/v heads, and at least one. With `unshared`, no k/v head serves two heads.

    A chunk's part of a contiguous tensor is contiguous.
    """
    batch, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    gqa_group = heads // kv_heads
    if unshared and gqa_group > 1:
        for item, head in itertools.product(range(batch), range(heads)):
            kv_head = head // gqa_group
            yield HeadChunk(slice(item, item + 1), slice(head, head + 1), slice(kv_head, kv_head + 1))
    elif fitting >= kv_heads:
        for items in _even_slices(batch, fitting // kv_heads):
            yield HeadChunk(items, slice(0, heads), slice(0, kv_heads), whole=fitting >= batch * kv_heads)
    else:
        for item in range(batch):
            for part in _even_slices(kv_heads, max(1, fitting)):
                yield HeadChunk(slice(item, item + 1), slice(part.start * gqa_group, part.stop * gqa_group), part)


def _even_slices(total: int, most: int) -> Iterator[slice]:
    size = cdiv(total, cdiv(total, most))
    return (slice(start, min(total, start + size)) for start in range(0, total, size))


def scratch_bytes(q_bytes: int) -> int:
    """About the most memory that a call takes beyond its inputs and its output."""
    return int(max(SMALL_WORKSPACE, WORKSPACE_PER_Q * q_bytes))


def for_attending(call: Call, options: Options, execution: Execution) -> int:
    """How many k/v heads the budget holds at once."""
    return _budget(call, execution) // attending_bytes(call, options, call.q.shape[2], call.k.shape[2])


def for_planning(call: Call, options: Options, execution: Execution, trial_lengths: tuple[int, int]) -> tuple[int, int]:
    """How many k/v heads are sorted at once, and how many of those are tried at once.

    Each of three trials attends so many queries and keys. By then the sorting has freed its memory.
    """
    (batch, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    gqa_group, budget = heads // kv_heads, _budget(call, execution)
    held, ordering = 52 * gqa_group * q_len + _dequantized(call), 64 * kv_len + 16 * gqa_group * PLAN_ROWS * head_dim
    trials = attending_bytes(call, options, *trial_lengths, kinds=3) + 3 * 4 * gqa_group * trial_lengths[0] * head_dim
    sorted_at_once = min(budget // (held + ordering), batch * kv_heads)
    return sorted_at_once, (budget - sorted_at_once * held) // trials


def _budget(call: Call, execution: Execution) -> int:
    """Less the orders, which are held for all heads at once."""
    tokens = call.q.shape[:3].numel() + call.k.shape[:3].numel()
    orders = ORDER_BYTES * tokens if call.sparsity and call.sparsity.needs_plan else 0
    workspace = call.workspace or scratch_bytes(call.q.numel() * call.v.element_size())
    return int(execution.workspace_fraction * (workspace - orders))


def attending_bytes(call: Call, options: Options, q_len: int, kv_len: int, kinds: int = 1) -> int:
    """An upper estimate for one k/v head, if each of its heads runs in so many `kinds` of order."""
    gqa_group, width, spec = call.q.shape[1] // call.k.shape[1], padded_width(call.q.shape[3]), options.spec
    copies = [dtype.itemsize for dtype in (spec.k_dtype, spec.v_dtype) if dtype]
    for x, dtype in ((call.k, spec.k_dtype), (call.v, spec.v_dtype), *((x, None) for x in (call.sink or ())[:2])):
        copies += [2] * ((dtype is None or options.checks_rounding) and not is_aligned(x))
    total = (width * sum(copies) + 16) * (kv_len + (call.sink.k.shape[2] if call.sink else 0)) + _dequantized(call)
    by_head = 16 * q_len + (0 if is_aligned(call.q) else 2 * width * q_len)
    q_blocks, key_blocks = cdiv(q_len, options.block_size[0]), cdiv(kv_len, spec.block)
    total += 4 * width * key_blocks * len(spec.moments - {"variance"})
    if options.sparsity is not None:
        spans = options.sparsity.query_spans(q_len)
        dense = sum(stop - start + 2 * options.block_size[0] for start, stop in spans) + EXACT_ROWS * (kinds == 1)
        audited = AUDIT_ROWS * (options.is_audited + options.checks_rounding)
        by_head += 12 * q_len + 4 * (width + 1) * (DENSE_PARTS * dense + AUDIT_PARTS * audited)
        if spec.gathered:  # each program has a list
            q_blocks = max(q_blocks + DENSE_PARTS * dense // QUERY_BLOCK, AUDIT_LISTS)
    if spec.gathered:  # for each query block: its moments, its marks and their counts, its list and its tail
        pools = kv_len // pool_size(options.sparsity.unprotected(0, kv_len)[1] if options.sparsity else kv_len) + 64
        by_head += q_blocks * (10 * width + kv_len // 4 + 4 * LIST_WINDOW + (4 + 2 * width // POOL_GROUP) * pools)
        total += 4 * width * pools + 50 * width**2
    elif call.block_size is not None:
        by_head += q_blocks * (4 * width + 8 * key_blocks)
    return total + kinds * gqa_group * by_head


def _dequantized(call: Call) -> int:
    """A sparse call widens `Quantized` q and k."""
    return 0 if call.scales is None else 3 * (call.q[0].numel() + call.k[0].numel()) // call.k.shape[1]
