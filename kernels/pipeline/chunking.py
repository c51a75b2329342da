"""Splits a call into chunks of heads that run one after another, so that its workspace stays bounded.

The budget goes by shapes alone, and never by how much memory is free.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..spec.call import Call, Execution
from ..spec.constants import AUDIT_PARTS, AUDIT_ROWS, PLAN_ROWS
from ..spec.operands import cdiv, is_aligned, padded_width

WORKSPACE_PER_Q = 1.2  # the budget, as a multiple of q's size
SMALL_WORKSPACE = 255 * 10**6  # bytes: a call that needs less is never split, as the extra launches would cost more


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
    """Chunks of at most `fitting` k/v heads, and at least one. With `unshared`, no k/v head serves two heads."""
    batch, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    gqa_group = heads // kv_heads
    if unshared and gqa_group > 1:
        for items in _even_slices(batch, max(1, fitting)):
            for head in range(heads):
                yield HeadChunk(items, slice(head, head + 1), slice(head // gqa_group, head // gqa_group + 1))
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


def for_attending(call: Call, execution: Execution) -> int:
    """How many k/v heads the budget holds at once."""
    return _budget(call, execution) // _attending_bytes(call, call.q.shape[2], call.k.shape[2])


def for_planning(call: Call, execution: Execution, trial_lengths: tuple[int, int]) -> int:
    """Ordering frees its own memory before the trials, which attend so many queries and keys."""
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    tokens = heads // kv_heads * q_len + kv_len
    ordering = 48 * tokens + 16 * heads // kv_heads * PLAN_ROWS * head_dim + _dequantized(call)
    return _budget(call, execution) // (12 * tokens + max(ordering, _attending_bytes(call, *trial_lengths)))


def _budget(call: Call, execution: Execution) -> int:
    """Less the orders, which are held for all heads at once."""
    orders = (
        8 * (call.q.shape[:3].numel() + call.k.shape[:3].numel()) * bool(call.sparsity and call.sparsity.needs_plan)
    )
    return int(execution.workspace_fraction * (scratch_bytes(call.q.numel() * call.v.element_size()) - orders))


def _attending_bytes(call: Call, q_len: int, kv_len: int) -> int:
    """An upper estimate for one k/v head."""
    gqa_group, width, mode = call.q.shape[1] // call.k.shape[1], padded_width(call.q.shape[3]), call.mode
    qk_bytes, v_bytes = (dtype.itemsize if dtype else 2 for dtype in (mode.qk, mode.pv))
    packed = (width * (qk_bytes + v_bytes) + 8 * (call.mask is not None)) * (
        kv_len + (call.sink.k.shape[2] if call.sink else 0)
    )
    packed += 0 if is_aligned(call.q) else 2 * width * gqa_group * call.q.shape[2]
    if call.block_size is None:
        in_place = mode.qk is None and all(map(is_aligned, (call.q, call.k, call.v, *(call.sink or ())[:2])))
        return 8 * (gqa_group * q_len + kv_len) + (0 if in_place else packed)
    q_blocks, key_blocks = cdiv(q_len, call.block_size[0]), cdiv(kv_len, call.block_size[1])
    pooled = cdiv(key_blocks, call.block_size[1]) * call.block_size[1]
    tables = 8 * gqa_group * q_blocks * (key_blocks + pooled) + 4 * gqa_group * q_len
    moments = 12 * width * (gqa_group * q_blocks + key_blocks) + width * (qk_bytes + v_bytes) * pooled
    if not call.is_audited:
        return packed + tables + moments + _dequantized(call)
    rows = 4 * AUDIT_PARTS * AUDIT_ROWS + 2 * (AUDIT_PARTS + 1) * (AUDIT_ROWS + q_blocks + width)
    aligned_copies = 0 if is_aligned(call.k) and is_aligned(call.v) else 4 * kv_len * width
    return packed + tables + moments + (width + 2) * gqa_group * rows + aligned_copies + _dequantized(call)


def _dequantized(call: Call) -> int:
    """A sparse call widens `Quantized` q and k."""
    return 0 if call.scales is None else 3 * (call.q[0].numel() + call.k[0].numel()) // call.k.shape[1]
