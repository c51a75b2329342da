"""Splits a call into chunks of heads that run one after another, so that its workspace stays bounded.

The budget goes by shapes alone, and never by how much memory is free.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from ..spec.call import Call
from ..spec.constants import AUDIT_PARTS, PLAN_ROWS
from ..spec.operands import audit_rows_per_block, blocks_in, guard_counts, is_aligned, padded_width
from ..spec.precision import MODES, Mode


class Group(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice

    def of_q(self, x: Tensor) -> Tensor:
        """This group's part of a tensor that starts (batch, heads), or (batch, 1) for all heads alike."""
        return x[self.batch] if x.shape[1] == 1 else x[self.batch, self.heads]

    def of_kv(self, x: Tensor) -> Tensor:
        return x[self.batch, self.kv_heads]


def head_groups(q: Tensor, k: Tensor, fitting: int, *, unshared: bool = False) -> Iterator[Group]:
    """Groups of at most `fitting` k/v heads, and at least one. With `unshared`, no k/v head serves two heads."""
    batch, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    sharing = heads // kv_heads
    if unshared and sharing > 1:
        for head in range(heads):
            yield Group(slice(0, batch), slice(head, head + 1), slice(head // sharing, head // sharing + 1))
    elif fitting >= kv_heads:
        for items in _even_slices(batch, fitting // kv_heads):
            yield Group(items, slice(0, heads), slice(0, kv_heads))
    else:
        for item in range(batch):
            for part in _even_slices(kv_heads, max(1, fitting)):
                yield Group(slice(item, item + 1), slice(part.start * sharing, part.stop * sharing), part)


def _even_slices(total: int, most: int) -> Iterator[slice]:
    size = blocks_in(total, blocks_in(total, most))
    return (slice(start, min(total, start + size)) for start in range(0, total, size))


SCRATCH_PER_Q = 1.4  # the budget, as a multiple of q's size
SMALL_SCRATCH = 64 * 2**20  # bytes that are never worth the extra launches


def for_attending(call: Call) -> int:
    guarded = call.request is not None and call.request.limit > 0
    return _budget(call) // _attending_bytes(call, call.mode, call.q.shape[2], guarded)


def for_trials(call: Call, q_len: int) -> int:
    """Planning may also use the room that the output will take."""
    return _budget(call, outputs=1) // _attending_bytes(call, MODES["int8"], q_len, guarded=False)


def for_ordering(call: Call) -> int:
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    sharing = heads // kv_heads
    needed = 64 * (sharing * q_len + kv_len) + 16 * sharing * PLAN_ROWS * head_dim + _aligned_copy(call)
    return _budget(call, outputs=1) // (needed + _dequantized(call))


def _budget(call: Call, outputs: int = 0) -> int:
    usual = max(SMALL_SCRATCH, (SCRATCH_PER_Q + outputs) * call.q.numel() * call.v.element_size())
    return int(call.scratch_share * usual)


def _attending_bytes(call: Call, mode: Mode, q_len: int, guarded: bool) -> int:
    """An upper estimate for one k/v head."""
    (_, heads, _, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    sharing, width = heads // kv_heads, padded_width(head_dim)
    qk_bytes, v_bytes = (dtype.itemsize if dtype else 2 for dtype in (mode.qk, mode.pv))
    packed = (width * qk_bytes + 4) * (sharing * q_len + kv_len) + width * v_bytes * kv_len
    if call.sink is not None:
        packed += 4 * width * call.sink.k.shape[2]
    if call.block_size is None:
        in_place = mode.qk is None and all(map(is_aligned, (call.q, call.k, call.v, *(call.sink or ())[:2])))
        return 4 * sharing * (q_len + kv_len) if in_place else packed
    q_blocks, key_blocks = blocks_in(q_len, call.block_size[0]), blocks_in(kv_len, call.block_size[1])
    tables = 12 * sharing * q_blocks * key_blocks
    if call.request is None:
        return packed + tables
    moments = 4 * width * (2 * sharing * q_blocks + 4 * key_blocks)
    if not call.is_audited:
        return packed + tables + moments + _dequantized(call)
    passes = 1 + (len(guard_counts(max(1, int(call.request.density * key_blocks)), key_blocks)) if guarded else 1)
    audit = 2 * width * AUDIT_PARTS * passes * sharing * q_blocks * audit_rows_per_block(q_len, call.block_size[0])
    return packed + tables + moments + audit + 2 * _aligned_copy(call) + _dequantized(call)


def _dequantized(call: Call) -> int:
    """A sparse call widens `Quantized` q and k, and packs each a second time for its moments."""
    return 0 if call.scales is None else 3 * (call.q[0].numel() + call.k[0].numel()) // call.k.shape[1]


def _aligned_copy(call: Call) -> int:
    """Of k or v, where the kernels cannot read them as they are."""
    return 0 if is_aligned(call.k) and is_aligned(call.v) else 2 * call.k.shape[2] * padded_width(call.k.shape[3])
