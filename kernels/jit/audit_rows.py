"""Attends the audit's rows. Each row has its own kept blocks, so they loop over every key under a mask.

The rows are few, so the keys are split between programs (split-K), and `audit_reduce` joins the parts.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import AUDIT_PARTS, AUDIT_STEP
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands, Ranking, cdiv, index_mask
from .addressing import head_start, load_channels, load_rows, strides_of
from .audit_reduce import needs_more
from .kv import KVSource, is_transposed, kv_arguments, kv_offsets, load_tile, score_tile, tile_logits
from .launch import Launch, launch_on_ladder, launcher
from .select import count_at, load_sort_keys, topk_threshold
from .softmax import add_tile, empty_state, finish

PARTS, STEP = tl.constexpr(AUDIT_PARTS), tl.constexpr(AUDIT_STEP)


class AuditWorkspace(NamedTuple):
    """Pass 0 is exact attention, and pass 1 + n the guard's level n."""

    outs: Tensor  # (batch * heads, passes, parts, rows, width)
    lses: Tensor  # (batch * heads, passes, parts, rows), log2 units
    norms: Tensor  # (batch * heads, passes, row tiles, 4), as `reduce_errors` leaves them


class Selection(NamedTuple):
    """A row keeps the key blocks whose sort keys reach its threshold. With no `Scores` it keeps all."""

    Scores: Any
    thresholds: Any
    key_blocks: Any
    index_mask: Any


def attend_sample(
    operands: Operands, ranking: Ranking | None, workspace: AuditWorkspace, passes: range, limit: float
) -> None:
    """Without a ranking, every key counts. Passes after the first level skip the heads that are within `limit`."""
    q, keys = operands.q, operands.keys
    _, heads, _, q_dim = q.values.shape
    batch_heads, all_passes, _, rows, width = workspace.outs.shape
    chosen = (None,) * 5
    if ranking is not None:
        scores, (q_blocks, key_blocks) = ranking.scores, ranking.scores.shape[2:]
        thresholds = scores.new_empty(batch_heads, len(passes), q_blocks, dtype=torch.int32)
        chosen = scores, scores.stride(2), key_blocks, index_mask(key_blocks), thresholds
        launcher(_thresholds, thresholds.numel())(
            *chosen, ranking.kept, workspace.norms, limit, passes.start, len(passes), all_passes, rows, q_blocks,
            num_warps=1,
        )  # fmt: skip
    parts = AUDIT_PARTS - (operands.extra_kv is None)

    def arguments(config: KernelConfig, tma: bool) -> Launch:
        return Launch.of(
            batch_heads * len(passes) * parts * cdiv(rows, config.tile_q),
            q.values, strides_of(q.values), q.scale, operands.scale, operands.q_order if ranking is None else None,
            *kv_arguments(keys, config.tile_k, tma), *kv_arguments(operands.extra_kv, config.tile_k, tma),
            *chosen, operands.v_scale, *workspace, limit, passes.start, len(passes), all_passes,
            rows // cdiv(q.length, operands.block_size[0]), heads, keys.k.values.shape[1], q.length,
            Q_DIM=q_dim, V_DIM=width if operands.v_scale is None else operands.v_scale.shape[2], WIDTH=width,
            BLOCK_Q=operands.block_size[0], BLOCK_K=operands.block_size[1], TILE_Q=config.tile_q, TILE_K=config.tile_k,
            FP8_PV=is_transposed(keys.v),
        )  # fmt: skip

    launch_on_ladder(_attend_sample, operands, arguments, "sample")


@triton.jit(
    do_not_specialize=[
        "row_stride", "key_blocks", "index_mask", "count", "first", "passes", "all_passes", "rows", "q_blocks",
    ]
)  # fmt: skip
def _thresholds(
    Scores,
    row_stride,
    key_blocks,
    index_mask,
    Thresholds,
    count,
    Norms,
    limit,
    first,
    passes,
    all_passes,
    rows,
    q_blocks,
):
    q_block, batch_head = tl.program_id(0) % q_blocks, (tl.program_id(0) // q_blocks // passes).to(tl.int64)
    this_pass = first + tl.program_id(0) // q_blocks % passes
    if needs_more(Norms, batch_head, this_pass, all_passes, rows, limit):
        count = count_at(this_pass - 1, count, key_blocks)
        threshold = topk_threshold(
            Scores + (batch_head * q_blocks + q_block) * row_stride, count, key_blocks, index_mask
        )
        tl.store(Thresholds + tl.program_id(0), threshold)


@triton.jit(
    do_not_specialize=[
        "bias_heads", "kv_len", "tail_heads", "tail_len", "row_stride", "key_blocks", "index_mask",
        "first", "passes", "all_passes", "per_block", "heads", "kv_heads", "q_len",
    ],
    do_not_specialize_on_alignment=["QOrder"],
)  # fmt: skip
def _attend_sample(
    Q, q_strides, QScale, scale, QOrder,
    K, V, kv, bias_heads, kv_len, TailK, TailV, tail_kv, tail_heads, tail_len,
    Scores, row_stride, key_blocks, index_mask, Thresholds, VScale, Outs, Lses, Norms, limit, first, passes, all_passes,
    per_block, heads, kv_heads, q_len,
    Q_DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr,
):  # fmt: skip
    kv = KVSource(K, V, kv[2], kv[3], kv[4], kv[5], kv[6], kv[7])
    if TailK is not None:
        tail_kv = KVSource(TailK, TailV, tail_kv[2], tail_kv[3], tail_kv[4], tail_kv[5], tail_kv[6], tail_kv[7])
    q_blocks = tl.cdiv(q_len, BLOCK_Q)
    rows = q_blocks * per_block
    tiles, parts = tl.cdiv(rows, TILE_Q), PARTS - (TailK is None)
    tile, part, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles % parts, tl.program_id(0) // tiles // parts
    batch_head, this_pass = job // passes, first + job % passes
    if not needs_more(Norms, batch_head.to(tl.int64), this_pass, all_passes, rows, limit):
        return

    index = tl.minimum(tile * TILE_Q + tl.arange(0, TILE_Q), rows - 1)
    q_block = index // per_block
    places = q_block * BLOCK_Q + index * STEP % tl.minimum(q_len - q_block * BLOCK_Q, BLOCK_Q)
    q_scale = tl.full([TILE_Q], scale, tl.float32)
    if QScale is not None:
        q_scale *= tl.load(QScale + batch_head.to(tl.int64) * q_blocks * BLOCK_Q + places)
    if QOrder is not None:
        places = tl.load(QOrder + batch_head.to(tl.int64) * q_len + places)
    q = load_rows(
        head_start(Q, q_strides, batch_head // heads, batch_head % heads), q_strides, places, places >= 0, Q_DIM, WIDTH
    )
    thresholds = q_block
    if Scores is not None:
        Scores += (batch_head.to(tl.int64) * q_blocks + q_block) * row_stride
        thresholds = tl.load(Thresholds + job * q_blocks + q_block)

    state = empty_state(TILE_Q, WIDTH)
    if part < PARTS - 1:
        at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        selection = Selection(Scores, thresholds, key_blocks, index_mask)
        whole = kv_len // TILE_K
        for tile_k in range(part * whole // (PARTS - 1), (part + 1) * whole // (PARTS - 1)):
            state = _add_kept(
                state, q, q_scale, kv, at, selection, tile_k * TILE_K, BLOCK_K, TILE_K, FP8_PV, MASKED=False
            )
        if (part == 0) & (whole * TILE_K < kv_len):
            state = _add_kept(
                state, q, q_scale, kv, at, selection, whole * TILE_K, BLOCK_K, TILE_K, FP8_PV, MASKED=True
            )
    elif TailK is not None:
        tail_at = kv_offsets(None, None, tail_len, batch_head, 0, heads, kv_heads, BLOCK_K)
        Biases = head_start(tail_kv.Bias, tail_kv.bias_strides, batch_head // heads, batch_head % heads)
        Biases += q_block.to(tl.int64) * tail_kv.bias_strides[2]
        for start in tl.range(0, tail_len, TILE_K, num_stages=1):
            blocks = start + tl.arange(0, TILE_K)[None, :]
            kept = load_sort_keys(Scores[:, None], blocks, key_blocks, index_mask) >= thresholds[:, None]
            bias = tl.where(kept, float("-inf"), tl.load(Biases[:, None] + blocks))
            products, factor = score_tile(q, q_scale, tail_kv, tail_at, start, BLOCK_K, TILE_K, MASKED=False)
            logits = products * factor[:, None] + bias
            v = load_tile(tail_kv.V, tail_kv.v_strides, tail_at, start, TILE_K, WIDTH, TRANSPOSED=FP8_PV, MASKED=False)
            state = add_tile(state, logits, tl.max(logits, 1), v, FP8_PV)

    out, lse = finish(state)
    if VScale is not None:
        out *= load_channels(VScale, batch_head // (heads // kv_heads), V_DIM, WIDTH)[None, :]
    index = tile * TILE_Q + tl.arange(0, TILE_Q)
    places = ((batch_head.to(tl.int64) * all_passes + this_pass) * PARTS + part) * rows + index
    tl.store(Lses + places, lse, index < rows)
    tl.store(Outs + places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], out, (index < rows)[:, None])


@triton.jit
def _add_kept(
    state, q, q_scale, kv, at, selection, start,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, MASKED: tl.constexpr,
):  # fmt: skip
    """Adds a tile to the rows that keep its block."""
    logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, MASKED)
    # A fused multiply-add may put a huge logit far above its own rounded maximum.
    tile_max, row_mask = tl.maximum(tile_max * (1 + 2**-22), tile_max * (1 - 2**-22)), None
    if selection.Scores is not None:
        blocks = tl.full(tile_max.shape, start // BLOCK_K, tl.int32)
        sort_keys = load_sort_keys(selection.Scores, blocks, selection.key_blocks, selection.index_mask)
        row_mask = tl.where(sort_keys >= selection.thresholds, 0.0, float("inf"))
        tile_max -= row_mask
    v = load_tile(kv.V, kv.v_strides, at, start, TILE_K, q.shape[1], FP8_PV, MASKED)
    return add_tile(state, logits, tile_max, v, FP8_PV, row_mask)
