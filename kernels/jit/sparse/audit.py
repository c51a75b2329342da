"""After the main loop: measures its output on the audit's rows, and puts back the infinities that packing took out."""

import math

import triton
import triton.language as tl
from torch import Tensor

from ...spec.call import SparseStats
from ...spec.constants import AUDIT_CEILING, AUDIT_PARTS, AUDIT_ROWS, FLAT, NO_TOKEN
from ...spec.operands import Audit, Guarded, Operands, padded_width
from ..addressing import head_start, is_finite, load_channels, load_rows, strides_of
from ..launch import launch
from ..queries import load_queries, q_arguments, tokens_at
from .audit_rows import join_parts

PARTS, ROWS, TILE = tl.constexpr(AUDIT_PARTS), tl.constexpr(AUDIT_ROWS), tl.constexpr(32)
CEILING, FLOOR, NONE = tl.constexpr(AUDIT_CEILING), tl.constexpr(FLAT**2), tl.constexpr(NO_TOKEN)
VARIANCE_PER_DEVIATION = tl.constexpr(math.pi / 2)  # of a normal distribution, over its squared mean deviation
NO_AUDIT = Audit._make([None] * len(Audit._fields))


def finish(
    operands: Operands,
    non_finite: Tensor | None,
    audit: Audit | None,
    guarded: Guarded | None,
    out: Tensor,
    lse: Tensor | None,
    stats: SparseStats | None,
) -> None:
    (batch, heads, q_len, head_dim), tables = out.shape, operands.tables
    launch(
        _finish, batch * heads, *q_arguments(operands.q), non_finite, out, strides_of(out), lse,
        *((tables.audit_slots, tables.kept_keys, operands.lookup.counts) if stats else (None,) * 3),
        audit or NO_AUDIT, guarded and guarded.level, guarded and guarded.error,
        *(stats or (None,) * 4), stats and stats.density.stride(0),
        heads, operands.keys.k.values.shape[1], q_len, operands.keys.k.length,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), BLOCK_Q=operands.block_size[0], BLOCK_K=operands.block_size[1],
        CAUSAL=operands.causal, num_warps=16, num_stages=1,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=["slots", "stats_stride", "heads", "kv_heads", "q_len", "kv_len"],
    do_not_specialize_on_alignment=["QOrder", "Density", "Error", "GuardLevel", "ExpectedError"],
)
def _finish(
    queries, QOrder, slots, NonFinite, Out, out_strides, Lse, AuditSlots, KeptKeys, Counts, audit, Level, Expected,
    Density, Error, GuardLevel, ExpectedError, stats_stride, heads, kv_heads, q_len, kv_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    batch_head = tl.program_id(0)
    kv_index, channels = batch_head // (heads // kv_heads), tl.arange(0, WIDTH)[None, :]
    Out = head_start(Out, out_strides, batch_head // heads, batch_head % heads)
    if Density is not None:
        place = batch_head // heads * stats_stride + batch_head % heads
        q_blocks, key_blocks = tl.cdiv(slots, BLOCK_Q), tl.cdiv(kv_len, BLOCK_K)
        kept = tl.zeros([256], tl.int32)
        for first in range(0, q_blocks, 256):
            blocks = first + tl.arange(0, 256)
            kept += tl.load(Counts + batch_head.to(tl.int64) * q_blocks + blocks, blocks < q_blocks, other=0)
        tl.store(Density + place, tl.div_rn(tl.sum(kept, 0).to(tl.float32), (q_blocks * key_blocks).to(tl.float32)))
        tl.store(GuardLevel + place, 0 if Level is None else tl.load(Level + batch_head))
        if Expected is not None:
            tl.store(ExpectedError + place, tl.load(Expected + batch_head))

    if Error is not None:
        centre, unit = audit_scale(audit, KeptKeys, kv_index, key_blocks, HEAD_DIM, WIDTH)
        AT_ONCE: tl.constexpr = 8192 // WIDTH if WIDTH > 32 else ROWS  # few turns, as each waits for memory
        squares, size, counted = 0.0, 0.0, 0.0
        for first in range(0, ROWS, AT_ONCE):
            index = first + tl.arange(0, AT_ONCE)
            exact, _ = join_parts(audit.out, audit.lse, batch_head * PARTS, PARTS, ROWS, index, WIDTH)
            tokens = tokens_at(QOrder, batch_head, tl.load(AuditSlots + index), slots)
            out, valid = load_rows(Out, out_strides, tokens, tokens >= 0, HEAD_DIM, WIDTH), is_finite(exact)
            valid &= channels < HEAD_DIM
            # Any attention rounds its output, and more so beside a large constant. That is not counted.
            residual = in_units(exact - out.to(tl.float32), unit, valid)
            rounding = in_units(exact - exact.to(out.dtype).to(tl.float32), unit, valid)
            varying = in_units(exact - centre[None, :], unit, valid)
            squares += tl.sum(residual * residual - rounding * rounding)
            size, counted = size + tl.sum(varying * varying), counted + tl.sum(valid.to(tl.float32))
        tl.store(Error + place, relative_error(squares, size, counted))

    if NonFinite is not None:
        bad_v = load_channels(NonFinite, 3 * kv_index, HEAD_DIM, WIDTH, NONE)  # [WIDTH]: the first such token
        high_k = load_channels(NonFinite, 3 * kv_index + 1, HEAD_DIM, WIDTH, NONE)
        low_k = load_channels(NonFinite, 3 * kv_index + 2, HEAD_DIM, WIDTH, NONE)
        if tl.min(tl.minimum(bad_v, tl.minimum(high_k, low_k)), 0) < NONE:
            tl.debug_barrier()
            for first in range(0, q_len, TILE):
                rows = first + tl.arange(0, TILE)
                seen = (rows if CAUSAL else tl.full([TILE], NONE - 1, tl.int32))[:, None]
                q = load_queries(queries, batch_head, heads, tl.where(rows < q_len, rows, -1), HEAD_DIM, WIDTH)
                q = q.to(tl.float32)  # an infinite key spoils the rows whose logit it does not send to -inf
                spoils = ((high_k[None, :] <= seen) & (q >= 0)) | ((low_k[None, :] <= seen) & (q <= 0))
                bad_row = (tl.max(spoils.to(tl.int32), 1) == 1) & (rows < q_len)
                bad = bad_row[:, None] | ((bad_v[None, :] <= seen) & (rows < q_len)[:, None])
                pointers = Out + rows.to(tl.int64)[:, None] * out_strides[2] + channels
                tl.store(pointers, float("nan"), bad & (channels < HEAD_DIM))
                if Lse is not None:
                    tl.store(Lse + batch_head.to(tl.int64) * q_len + rows, float("nan"), bad_row)


@triton.jit
def audit_scale(audit, KeptKeys, kv_index, key_blocks, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The mean [WIDTH] of the values that may be skipped, or of all if none may, and 1 over v's spread."""
    first_block = kv_index.to(tl.int64) * key_blocks
    total, weight = tl.zeros([2 * TILE, WIDTH], tl.float32), tl.zeros([2 * TILE], tl.float32)
    for first in range(0, key_blocks, 2 * TILE):
        blocks = first + tl.arange(0, 2 * TILE)
        weights = tl.exp2(tl.load(audit.log_weight + first_block + blocks, blocks < key_blocks, other=float("-inf")))
        weights *= tl.where(tl.load(KeptKeys + blocks, blocks < key_blocks, other=0) == 1, 1e-20, 1.0)
        means = audit.v_block_mean + first_block * HEAD_DIM
        total += weights[:, None] * load_rows(means, (0, 0, HEAD_DIM, 1), blocks, blocks < key_blocks, HEAD_DIM, WIDTH)
        weight += weights
    deviation = load_channels(audit.v_scale, kv_index, HEAD_DIM, WIDTH)
    largest = tl.max(deviation, 0)
    deviation /= largest
    spread = largest * tl.sqrt(tl.sum(deviation * deviation, 0) * (VARIANCE_PER_DEVIATION / HEAD_DIM))
    return tl.sum(total, 0) / tl.maximum(tl.sum(weight, 0), 1e-37), 1 / spread


@triton.jit
def in_units(x, unit, valid):
    return tl.where(valid, tl.clamp(x * unit, -CEILING, CEILING, tl.PropagateNan.ALL), 0.0)


@triton.jit
def relative_error(squares, size, count):
    """From sums of squares over `count` numbers, in units of v's spread. With none, it is NaN."""
    return tl.sqrt(tl.maximum(squares, 0.0, tl.PropagateNan.ALL) / tl.maximum(size, count * FLOOR))
