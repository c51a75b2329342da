"""Attends single rows from many query blocks: the audit's rows, and each block's mean query.

Each row has its own kept blocks, so they loop over every key under a mask. The rows are few, so the keys are split
between programs (split-K), and whoever reads the result joins the parts.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import AUDIT_PARTS, AUDIT_ROWS
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands, Tail, cdiv, padded_width
from .addressing import head_start, load_channels, load_rows
from .kv import block_scale, formats, kv_arguments, kv_offsets, load_values, score_tile, tile_logits
from .launch import Launch, launch_on_ladder
from .queries import as_operand, load_queries, q_arguments, tokens_at
from .replay import scratch
from .select import NO_GUARD, GuardState
from .softmax import UNSET, add_8bit_tile, add_tile, at_least, empty_state, log_sum, normalized

PARTS, ROWS = tl.constexpr(AUDIT_PARTS), tl.constexpr(AUDIT_ROWS)


def attend_audit_rows(operands: Operands) -> tuple[Tensor, Tensor]:
    out, lse = empty_rows(operands, None, torch.float32)
    attend_rows(operands, None, None, NO_GUARD, 0, None, out, lse)
    return out, lse


def empty_rows(operands: Operands, tail: Tail | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Outputs and LSEs. A tail adds a part, and a row for each mean query."""
    q = operands.q.values
    parts, rows = (AUDIT_PARTS, AUDIT_ROWS) if tail is None else (AUDIT_PARTS + 1, AUDIT_ROWS + tail.q_mean.shape[2])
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
    batch, heads, parts, rows = lse.shape

    def arguments(config: KernelConfig, _: bool) -> Launch:
        return Launch.of(
            batch * heads * parts * cdiv(rows, config.tile_q),
            *q_arguments(operands.q), operands.tables.audit_slots, tail and tail.q_mean, operands.scale,
            *kv_arguments(operands.keys), *kv_arguments(tail and tail.keys)[::2], skip_bias, state, this_round,
            operands.v_mean, operands.v_scale, centre, out, lse, heads, operands.keys.k.values.shape[1], rows,
            **formats(operands), TILE_Q=config.tile_q, TILE_K=config.tile_k,
        )  # fmt: skip

    launch_on_ladder(_attend_rows, operands, arguments, "rows")


@triton.jit(
    do_not_specialize=["slots", "bias_heads", "kv_len", "tail_len", "this_round", "heads", "kv_heads", "rows"],
    do_not_specialize_on_alignment=["QOrder"],
)
def _attend_rows(
    queries, QOrder, slots, AuditSlots, QMean, scale, kv, bias_heads, kv_len, tail_kv, tail_len,
    SkipBias, guard, this_round, VMean, VScale, Centre, Out, Lse, heads, kv_heads, rows,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    ALL_PARTS: tl.constexpr = PARTS + (QMean is not None)
    tile, job = tl.program_id(0) % tl.cdiv(rows, TILE_Q), tl.program_id(0) // tl.cdiv(rows, TILE_Q)
    batch_head, part = job // ALL_PARTS, job % ALL_PARTS
    if SkipBias is not None:
        if this_round > 0:
            if tl.load(guard.next_round + batch_head) != this_round:
                return

    kv_index, q_blocks = batch_head // (heads // kv_heads), tl.cdiv(slots, BLOCK_Q)
    index, is_mean = tile * TILE_Q + tl.arange(0, TILE_Q), tile * TILE_Q >= ROWS
    places = tl.load(AuditSlots + index, index < ROWS, other=slots)
    x = load_queries(queries, batch_head, heads, tokens_at(QOrder, batch_head, places, slots), HEAD_DIM, WIDTH)
    q_block = tl.where(is_mean, tl.minimum(index - ROWS, q_blocks - 1), places // BLOCK_Q)  # [TILE_Q]
    if QMean is not None:
        QMean += batch_head.to(tl.int64) * q_blocks * HEAD_DIM
        x = x.to(tl.float32) + load_rows(QMean, (0, 0, HEAD_DIM, 1), q_block, index >= ROWS, HEAD_DIM, WIDTH)
    q, q_scale = as_operand(x, queries.SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)

    state = empty_state(TILE_Q, WIDTH)
    if part < PARTS:
        at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        if SkipBias is not None:
            SkipBias += batch_head.to(tl.int64) * tl.cdiv(kv_len, BLOCK_K) * q_blocks
        whole = kv_len // TILE_K
        for start in range(part * whole // PARTS * TILE_K, (part + 1) * whole // PARTS * TILE_K, TILE_K):
            state = _add_keys(
                state, q, q_scale, kv, at, start, SkipBias, q_block, q_blocks, is_mean, BLOCK_K, TILE_K, FP8_SUMS,
                MASKED=False,
            )  # fmt: skip
        if (part == 0) & (whole * TILE_K < kv_len):
            state = _add_keys(
                state, q, q_scale, kv, at, whole * TILE_K, SkipBias, q_block, q_blocks, is_mean, BLOCK_K, TILE_K,
                FP8_SUMS, MASKED=True,
            )  # fmt: skip
    elif QMean is not None:
        tail_at = kv_offsets(None, None, tail_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        Biases = head_start(tail_kv.Bias, tail_kv.bias_strides, batch_head // heads, batch_head % heads)
        Biases += q_block.to(tl.int64) * tail_kv.bias_strides[2]
        for start in tl.range(0, tail_len, TILE_K, num_stages=1):
            qk, qk_scale = score_tile(q, q_scale, tail_kv, tail_at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
            logits = qk * qk_scale[:, None] + tl.load(Biases[:, None] + start + tl.arange(0, TILE_K)[None, :])
            state = _add_values(
                state, logits, tl.max(logits, 1), None, tail_kv, tail_at, start, BLOCK_K, FP8_SUMS, MASKED=False
            )

    out = normalized(state)  # [TILE_Q, WIDTH]
    if VScale is not None:
        out *= load_channels(VScale, kv_index, HEAD_DIM, WIDTH)[None, :]
    if VMean is not None:
        out += load_channels(VMean, kv_index, HEAD_DIM, WIDTH)[None, :]
    if Centre is not None:
        out -= load_channels(Centre, kv_index, HEAD_DIM, WIDTH)[None, :]
    stored = job.to(tl.int64) * rows + index
    tl.store(Lse + stored, log_sum(state), index < rows)
    tl.store(Out + stored[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], out, (index < rows)[:, None])


@triton.jit
def _add_keys(
    state, q, q_scale, kv, at, start, SkipBias, q_block, q_blocks, is_mean,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED)
    tile_max, row_bias = at_least(tile_max), None
    if SkipBias is not None:
        skipped = tl.load(SkipBias + start // BLOCK_K * q_blocks + q_block)
        row_bias = tl.where(is_mean, skipped, tl.where(skipped == float("-inf"), 0.0, float("-inf")))
    return _add_values(state, logits, tile_max, row_bias, kv, at, start, BLOCK_K, FP8_SUMS, MASKED)


@triton.jit
def _add_values(
    state,
    logits,
    tile_max,
    row_bias,
    kv,
    at,
    start,
    BLOCK_K: tl.constexpr,
    FP8_SUMS: tl.constexpr,
    MASKED: tl.constexpr,
):
    v = load_values(kv, at, start, BLOCK_K, TILE_K=logits.shape[1], WIDTH=state.acc.shape[1], MASKED=MASKED)
    if kv.VScale is None:
        state = add_tile(state, logits, tile_max, v, row_bias, SUM_ROUNDED=True)
    else:
        state = add_8bit_tile(
            state, logits, tile_max, v, block_scale(kv.VScale, at, start, BLOCK_K), FP8_SUMS, row_bias
        )
    return state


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
