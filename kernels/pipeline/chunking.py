"""Splits a call into chunks of heads that run one after another, so that its workspace stays bounded.

The budget goes by shapes alone, and never by how much memory is free.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..spec.call import Call, Execution
from ..spec.constants import AUDIT_PARTS, PLAN_ROWS
from ..spec.operands import audit_rows_per_block, cdiv, guard_counts, is_aligned, padded_width
from ..spec.precision import MODES, Mode

WORKSPACE_PER_Q = 1.4  # the budget, as a multiple of q's size
SMALL_WORKSPACE = 64 * 2**20  # bytes: a call that needs less is never split, as the extra launches would cost more


class HeadChunk(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice

    def of_q(self, x: Tensor) -> Tensor:
        """This chunk's part of a tensor that starts (batch, heads), or (batch, 1) for all heads alike."""
        return x[self.batch] if x.shape[1] == 1 else x[self.batch, self.heads]

    def of_kv(self, x: Tensor) -> Tensor:
        return x[self.batch, self.kv_heads]


def head_chunks(q: Tensor, k: Tensor, fitting: int, *, unshared: bool = False) -> Iterator[HeadChunk]:
    """Chunks of at most `fitting` k/v heads, and at least one. With `unshared`, no k/v head serves two heads."""
    batch, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    gqa_group = heads // kv_heads
    if unshared and gqa_group > 1:
        for head in range(heads):
            yield HeadChunk(slice(0, batch), slice(head, head + 1), slice(head // gqa_group, head // gqa_group + 1))
    elif fitting >= kv_heads:
        for items in _even_slices(batch, fitting // kv_heads):
            yield HeadChunk(items, slice(0, heads), slice(0, kv_heads))
    else:
        for item in range(batch):
            for part in _even_slices(kv_heads, max(1, fitting)):
                yield HeadChunk(slice(item, item + 1), slice(part.start * gqa_group, part.stop * gqa_group), part)


def _even_slices(total: int, most: int) -> Iterator[slice]:
    size = cdiv(total, cdiv(total, most))
    return (slice(start, min(total, start + size)) for start in range(0, total, size))


def for_attending(call: Call, execution: Execution) -> int:
    """How many k/v heads the budget holds at once."""
    guarded = call.sparsity is not None and call.sparsity.limit > 0
    return _budget(call, execution) // _attending_bytes(call, call.mode, call.q.shape[2], guarded)


def for_trials(call: Call, execution: Execution, q_len: int) -> int:
    """Planning may also use the room that the output will take."""
    return _budget(call, execution, outputs=1) // _attending_bytes(call, MODES["int8"], q_len, guarded=False)


def for_ordering(call: Call, execution: Execution) -> int:
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    gqa_group = heads // kv_heads
    needed = 64 * (gqa_group * q_len + kv_len) + 16 * gqa_group * PLAN_ROWS * head_dim + _aligned_copy(call)
    return _budget(call, execution, outputs=1) // (needed + _dequantized(call))


def _budget(call: Call, execution: Execution, outputs: int = 0) -> int:
    usual = max(SMALL_WORKSPACE, (WORKSPACE_PER_Q + outputs) * call.q.numel() * call.v.element_size())
    return int(execution.workspace_fraction * usual)


def _attending_bytes(call: Call, mode: Mode, q_len: int, guarded: bool) -> int:
    """An upper estimate for one k/v head."""
    (_, heads, _, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    gqa_group, width = heads // kv_heads, padded_width(head_dim)
    qk_bytes, v_bytes = (dtype.itemsize if dtype else 2 for dtype in (mode.qk, mode.pv))
    packed = (width * qk_bytes + 4) * (gqa_group * q_len + kv_len) + width * v_bytes * kv_len
    if call.sink is not None:
        packed += 4 * width * call.sink.k.shape[2]
    if call.block_size is None:
        in_place = mode.qk is None and all(map(is_aligned, (call.q, call.k, call.v, *(call.sink or ())[:2])))
        return 4 * gqa_group * (q_len + kv_len) if in_place else packed
    q_blocks, key_blocks = cdiv(q_len, call.block_size[0]), cdiv(kv_len, call.block_size[1])
    tables = 12 * gqa_group * q_blocks * key_blocks
    if call.sparsity is None:
        return packed + tables
    moments = 4 * width * (2 * gqa_group * q_blocks + 4 * key_blocks)
    if not call.is_audited:
        return packed + tables + moments + _dequantized(call)
    passes = 1 + (len(guard_counts(max(1, int(call.sparsity.density * key_blocks)), key_blocks)) if guarded else 1)
    audit = 2 * width * AUDIT_PARTS * passes * gqa_group * q_blocks * audit_rows_per_block(q_len, call.block_size[0])
    return packed + tables + moments + audit + 2 * _aligned_copy(call) + _dequantized(call)


def _dequantized(call: Call) -> int:
    """A sparse call widens `Quantized` q and k, and packs each a second time for its moments."""
    return 0 if call.scales is None else 3 * (call.q[0].numel() + call.k[0].numel()) // call.k.shape[1]


def _aligned_copy(call: Call) -> int:
    """The bytes of a copy of k or v, which is made where the kernels cannot read them in place."""
    return 0 if is_aligned(call.k) and is_aligned(call.v) else 2 * call.k.shape[2] * padded_width(call.k.shape[3])
