"""Attends single rows from many query blocks: the audit's rows, and each block's mean query.

Each row has its own kept blocks, so they loop over every key under a mask. The rows are few, so the keys are split
between programs (split-K), and whoever reads the result joins the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device.ladder import hardware_of
from ...spec.constants import AUDIT_PARTS
from ...spec.kernel_config import KernelConfig
from ...spec.operands import Operands, Tail, cdiv, padded_width
from ..addressing import head_start, load_channels, load_rows, scratch
from ..key_loops import RowMask, add_values, any_tiles, pv_loop, whole_tiles, with_first_shift
from ..kv import formats, kv_arguments, kv_offsets, score_tile
from ..launch import Launch, launch_on_ladder
from ..queries import as_operand, load_queries, q_arguments, through_memory, tokens_at
from ..softmax import UNSET, VANISHED, empty_state, kept_if, log_sum, no_overflow, normalized
from .select import NO_GUARD, GuardState

PARTS = tl.constexpr(AUDIT_PARTS)


def attend_audit_rows(operands: Operands) -> tuple[Tensor, Tensor]:
    out, lse = empty_rows(operands, None, torch.float32)
    attend_rows(operands, None, None, NO_GUARD, 0, None, out, lse)
    return out, lse


def empty_rows(operands: Operands, tail: Tail | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Outputs and LSEs. A tail adds a part, and a row for each mean query."""
    q, audited = operands.q.values, len(operands.tables.audit_slots)
    parts, rows = (AUDIT_PARTS, audited) if tail is None else (AUDIT_PARTS + 1, audited + tail.q_mean.shape[2])
    shape = (*q.shape[:2], parts, rows)
    return scratch(q, *shape, padded_width(q.shape[3]), dtype=dtype), scratch(q, *shape)


def attend_rows(
    operands: Operands,
    tail: Tail | None,
    skip_bias: Tensor | None,
    state: GuardState,
    this_round: int,
    centre: Tensor | None,
    out: Tensor,
    lse: Tensor,
) -> None:
    """The audit's rows attend to the blocks where `skip_bias` is -inf, or to all without it. Means take the others.

    `centre` is taken off the output, so that 16 bits can hold it.
    """
    (batch, heads, parts, rows), tables = lse.shape, operands.tables

    def arguments(config: KernelConfig, _: bool) -> Launch:
        return Launch.of(
            batch * heads * parts * cdiv(rows, config.tile_q),
            *q_arguments(operands.q), tables.audit_slots, tail and tail.q_mean, operands.scale,
            *kv_arguments(operands.keys), *kv_arguments(tail and tail.keys)[::2], skip_bias, state, this_round,
            operands.v_mean, operands.v_scale, centre, out, lse, heads, operands.keys.k.values.shape[1], rows,
            len(tables.audit_slots), tables.dense_blocks,
            **formats(operands), TILE_Q=config.tile_q, TILE_K=config.tile_k, PV=pv_loop(operands),
            WARPGROUPS=hardware_of(out.device).warpgroups, STAGES=config.stages,
        )  # fmt: skip

    launch_on_ladder(_attend_rows, operands, arguments, "rows")


@triton.jit(
    do_not_specialize=[
        "slots", "bias_heads", "kv_len", "tail_len", "this_round", "heads", "kv_heads", "rows", "audited", "protected",
    ],
    do_not_specialize_on_alignment=["QOrder"],
)  # fmt: skip
def _attend_rows(
    queries, QOrder, slots, AuditSlots, QMean, scale, kv, bias_heads, kv_len, tail_kv, tail_len,
    SkipBias, guard, this_round, VMean, VScale, Centre, Out, Lse, heads, kv_heads, rows, audited, protected,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, PV: tl.constexpr, WARPGROUPS: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    ALL_PARTS: tl.constexpr = PARTS + (QMean is not None)
    tile, job = tl.program_id(0) % tl.cdiv(rows, TILE_Q), tl.program_id(0) // tl.cdiv(rows, TILE_Q)
    batch_head, part = job // ALL_PARTS, job % ALL_PARTS
    if SkipBias is not None:
        if this_round > 0:
            if tl.load(guard.next_round + batch_head) != this_round:
                return
    if QMean is not None:
        if (tile * TILE_Q >= audited) & (rows - tile * TILE_Q <= protected):  # these means have no key to attend
            stored = _out_rows(job, tile, rows, audited, TILE_Q)
            tl.store(Lse + stored, float("-inf"), stored >= 0)
            tl.store(Out + stored[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], 0.0, (stored >= 0)[:, None])
            return

    kv_index, q_blocks = batch_head // (heads // kv_heads), tl.cdiv(slots, BLOCK_Q)
    index, is_mean = tile * TILE_Q + tl.arange(0, TILE_Q), tile * TILE_Q >= audited
    places = tl.load(AuditSlots + index, index < audited, other=slots)
    x = load_queries(queries, batch_head, heads, tokens_at(QOrder, batch_head, places, slots), HEAD_DIM, WIDTH)
    q_block = tl.where(is_mean, tl.maximum(rows - 1 - index, 0), places // BLOCK_Q)  # [TILE_Q]
    if QMean is not None:
        QMean += batch_head.to(tl.int64) * q_blocks * HEAD_DIM
        x = x.to(tl.float32) + load_rows(QMean, (0, 0, HEAD_DIM, 1), q_block, index >= audited, HEAD_DIM, WIDTH)
    q, q_scale = as_operand(x, queries.SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)
    if WARPGROUPS and Q_MAX is not None:
        q, q_scale = through_memory(q, q_scale, Out, WIDTH, Lse, _out_rows(job, tile, rows, audited, TILE_Q), WIDTH)

    state = empty_state(TILE_Q, WIDTH)
    if part < PARTS:
        at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        row_mask = None
        if SkipBias is not None:
            first_bias = SkipBias + batch_head.to(tl.int64) * tl.cdiv(kv_len, BLOCK_K) * q_blocks
            row_mask = RowMask(first_bias, q_block, q_blocks, is_mean)
        first, stop = part * (kv_len // TILE_K) // PARTS, (part + 1) * (kv_len // TILE_K) // PARTS
        if stop > first:
            if PV != "running maximum":
                state = with_first_shift(state, q, q_scale, kv, at, None, first, BLOCK_K, TILE_K, FP8_SUMS)
            state = whole_tiles(
                state, q, q_scale, kv, at, None, first, stop, BLOCK_K, TILE_K, PV, FP8_SUMS, STAGES, row_mask, True
            )
        ok = no_overflow(state, least=VANISHED if SkipBias is None else -1.0)  # a row may keep no block of this part
        first, stop = tl.where(ok, stop, first), tl.where(part == PARTS - 1, tl.cdiv(kv_len, TILE_K), stop)
        state = any_tiles(
            kept_if(ok, state), q, q_scale, kv, at, None, first, stop, BLOCK_K, TILE_K, FP8_SUMS, None, row_mask, True
        )
    elif QMean is not None:
        tail_at = kv_offsets(None, None, tail_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        Biases = head_start(tail_kv.Bias, tail_kv.bias_strides, batch_head // heads, batch_head % heads)
        Biases += q_block.to(tl.int64) * tail_kv.bias_strides[2]
        for start in tl.range(0, tail_len, TILE_K, num_stages=1):
            qk, qk_scale = score_tile(q, q_scale, tail_kv, tail_at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
            logits = qk * qk_scale[:, None] + tl.load(Biases[:, None] + start + tl.arange(0, TILE_K)[None, :])
            state = add_values(state, logits, 0.0, tail_kv, tail_at, start, BLOCK_K, FP8_SUMS, SUM_ROUNDED=True)

    out = normalized(state)  # [TILE_Q, WIDTH]
    if VScale is not None:
        out *= load_channels(VScale, kv_index, HEAD_DIM, WIDTH)[None, :]
    if VMean is not None:
        out += load_channels(VMean, kv_index, HEAD_DIM, WIDTH)[None, :]
    if Centre is not None:
        out -= load_channels(Centre, kv_index, HEAD_DIM, WIDTH)[None, :]
    stored = _out_rows(job, tile, rows, audited, TILE_Q)
    tl.store(Lse + stored, log_sum(state), stored >= 0)
    tl.store(Out + stored[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], out, (stored >= 0)[:, None])


@triton.jit
def _out_rows(job, tile, rows, audited, TILE_Q: tl.constexpr):
    """A tile's rows, or -1. Means go backwards, so that a last tile of protected blocks can be skipped."""
    index = tile * TILE_Q + tl.arange(0, TILE_Q)
    row = tl.where(index < audited, index, audited + rows - 1 - index)
    return tl.where(index < rows, job.to(tl.int64) * rows + row, -1)


@triton.jit
def join_parts(Out, Lse, first_part, COUNT: tl.constexpr, rows, index, WIDTH: tl.constexpr):
    """The output [len(index), WIDTH] and the LSE of one softmax over COUNT parts. With no key, zeros and -inf."""
    places, row_max = first_part.to(tl.int64) * rows + index, tl.full(index.shape, UNSET, tl.float32)
    for part in tl.static_range(COUNT):
        row_max = tl.maximum(row_max, tl.load(Lse + places + part * rows))
    acc, total = tl.zeros([index.shape[0], WIDTH], tl.float32), tl.zeros(index.shape, tl.float32)
    for part in tl.static_range(COUNT):
        weight = tl.exp2(tl.load(Lse + places + part * rows) - row_max)
        acc += weight[:, None] * tl.load(Out + (places + part * rows)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :])
        total += weight
    return acc / tl.where(total == 0, 1.0, total)[:, None], row_max + tl.log2(total)
