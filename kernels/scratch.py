"""Upper estimates of the scratch memory that one k/v head needs, in bytes."""

from .call import Call
from .operands import AUDIT_PARTS, PLAN_ROWS, audit_rows_per_block, blocks_in, guard_counts, is_aligned, padded_width
from .precision import Mode


def for_attending(call: Call, mode: Mode) -> int:
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    sharing, width = heads // kv_heads, padded_width(head_dim)
    qk_bytes, v_bytes = (dtype.itemsize if dtype else 2 for dtype in (mode.qk, mode.pv))
    packed = (width * qk_bytes + 4) * (sharing * q_len + kv_len) + width * v_bytes * kv_len
    if call.block_size is None:
        return packed
    q_blocks, key_blocks = blocks_in(q_len, call.block_size[0]), blocks_in(kv_len, call.block_size[1])
    tables = 12 * sharing * q_blocks * key_blocks
    if call.request is None:
        return packed + tables
    moments = 4 * width * (2 * sharing * q_blocks + 4 * key_blocks)
    passes = 1 + len(guard_counts(max(1, int(call.request.density * key_blocks)), key_blocks))
    audit = 2 * width * AUDIT_PARTS * passes * sharing * q_blocks * audit_rows_per_block(q_len, call.block_size[0])
    return packed + tables + moments + audit + 2 * _aligned_copy(call)


def for_ordering(call: Call) -> int:
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    sharing = heads // kv_heads
    return 64 * (sharing * q_len + kv_len) + 16 * sharing * PLAN_ROWS * head_dim + _aligned_copy(call)


def _aligned_copy(call: Call) -> int:
    """Of k or v, where the kernels cannot read them as they are."""
    return 0 if is_aligned(call.k) and is_aligned(call.v) else 2 * call.k.shape[2] * padded_width(call.k.shape[3])
