"""Attends the audit's rows. Each row has its own kept blocks, so they walk every key under a mask.

The rows are few, so the keys are split between programs. Each writes a part, and `judge` joins them.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import AUDIT_PARTS, AUDIT_STEP
from ..spec.kernel_config import Rung
from ..spec.operands import Operands, Ranking, blocks_in, index_mask
from .addressing import head_start, load_channels, load_rows, strides_of
from .audit_reduce import needs_more
from .kv import is_transposed, load_tile, place_in, score_tile, source_arguments, tile_logits
from .launch import launch_on_ladder, launcher
from .select import count_at, find_cutoff, load_priorities
from .softmax import add_tile, empty_state, finish

PARTS, STEP = tl.constexpr(AUDIT_PARTS), tl.constexpr(AUDIT_STEP)


class Sheets(NamedTuple):
    """The audit's scratch. Pass 0 is the truth, and pass 1 + n the guard's level n."""

    outs: Tensor  # (batch * heads, passes, parts, rows, width)
    lses: Tensor  # (batch * heads, passes, parts, rows), log2 units
    norms: Tensor  # (batch * heads, passes, row tiles, 4), as `judge.measure` leaves them


def attend_sample(operands: Operands, ranking: Ranking | None, sheets: Sheets, passes: range, limit: float) -> None:
    """Without a ranking, every key counts. Passes after the first level skip the heads that are within `limit`."""
    q, keys = operands.q, operands.keys
    _, heads, _, q_dim = q.values.shape
    pairs, all_passes, _, rows, width = sheets.outs.shape
    chosen = (None,) * 5
    if ranking is not None:
        scores, (q_blocks, key_blocks) = ranking.scores, ranking.scores.shape[2:]
        cutoffs = scores.new_empty(pairs, len(passes), q_blocks, dtype=torch.int32)
        chosen = scores, scores.stride(2), key_blocks, index_mask(key_blocks), cutoffs
        launcher(_cutoffs, cutoffs.numel())(
            *chosen,
            ranking.kept,
            sheets.norms,
            limit,
            passes.start,
            len(passes),
            all_passes,
            rows,
            q_blocks,
            num_warps=1,
        )
    parts = AUDIT_PARTS - (operands.extra is None)

    def arguments(rung: Rung, tma: bool) -> tuple[int, tuple]:
        return pairs * len(passes) * parts * blocks_in(rows, rung.tile_q), (
            q.values, strides_of(q.values), q.scale, operands.scale, operands.q_order if ranking is None else None,
            *source_arguments(keys, rung.tile_k, tma), *source_arguments(operands.extra, rung.tile_k, tma),
            *chosen, operands.v_scale, *sheets, limit, passes.start, len(passes), all_passes,
            rows // blocks_in(q.length, operands.block_size[0]), heads, keys.k.values.shape[1], q.length,
            q_dim, width if operands.v_scale is None else operands.v_scale.shape[2], width, *operands.block_size,
            rung.tile_q, rung.tile_k, is_transposed(keys.v),
        )  # fmt: skip

    launch_on_ladder(_attend_sample, operands, arguments, "sample")


@triton.jit(
    do_not_specialize=[
        "pitch",
        "key_blocks",
        "index_mask",
        "count",
        "first",
        "passes",
        "all_passes",
        "rows",
        "q_blocks",
    ]
)
def _cutoffs(
    Scores, pitch, key_blocks, index_mask, Cutoffs, count, Norms, limit, first, passes, all_passes, rows, q_blocks
):
    q_block, pair = tl.program_id(0) % q_blocks, (tl.program_id(0) // q_blocks // passes).to(tl.int64)
    this_pass = first + tl.program_id(0) // q_blocks % passes
    if needs_more(Norms, pair, this_pass, all_passes, rows, limit):
        count = count_at(this_pass - 1, count, key_blocks)
        cutoff = find_cutoff(Scores + (pair * q_blocks + q_block) * pitch, count, key_blocks, index_mask)
        tl.store(Cutoffs + tl.program_id(0), cutoff)


@triton.jit(
    do_not_specialize=[
        "bias_heads", "kv_len", "tail_heads", "tail_len", "pitch", "key_blocks", "index_mask",
        "first", "passes", "all_passes", "per_block", "heads", "kv_heads", "q_len",
    ],
    do_not_specialize_on_alignment=["QOrder"],
)  # fmt: skip
def _attend_sample(
    Q, q_strides, QScale, scale, QOrder,
    K, V, k_strides, v_strides, KScale, Bias, bias_strides, bias_heads, kv_len,
    K2, V2, k2_strides, v2_strides, KScale2, Bias2, bias2_strides, tail_heads, tail_len,
    Scores, pitch, key_blocks, index_mask, Cutoffs, VScale, Outs, Lses, Norms, limit, first, passes, all_passes,
    per_block, heads, kv_heads, q_len,
    Q_DIM: tl.constexpr, V_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr,
):  # fmt: skip
    q_blocks = tl.cdiv(q_len, BLOCK_Q)
    rows = q_blocks * per_block
    tiles, parts = tl.cdiv(rows, TILE_Q), PARTS - (K2 is None)
    tile, part, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles % parts, tl.program_id(0) // tiles // parts
    pair, this_pass = job // passes, first + job % passes
    if not needs_more(Norms, pair.to(tl.int64), this_pass, all_passes, rows, limit):
        return

    serial = tl.minimum(tile * TILE_Q + tl.arange(0, TILE_Q), rows - 1)
    q_block = serial // per_block
    places = q_block * BLOCK_Q + serial * STEP % tl.minimum(q_len - q_block * BLOCK_Q, BLOCK_Q)
    q_factor = tl.full([TILE_Q], scale, tl.float32)
    if QScale is not None:
        q_factor *= tl.load(QScale + pair.to(tl.int64) * q_blocks * BLOCK_Q + places)
    if QOrder is not None:
        places = tl.load(QOrder + pair.to(tl.int64) * q_len + places)
    q = load_rows(head_start(Q, q_strides, pair // heads, pair % heads), q_strides, places, places >= 0, Q_DIM, WIDTH)
    cutoffs = q_block
    if Scores is not None:
        Scores += (pair.to(tl.int64) * q_blocks + q_block) * pitch
        cutoffs = tl.load(Cutoffs + job * q_blocks + q_block)

    state = empty_state(TILE_Q, WIDTH)
    if part < PARTS - 1:
        place = place_in(bias_strides, bias_heads, kv_len, pair, 0, heads, kv_heads, BLOCK_K)
        source = K, V, k_strides, v_strides, KScale, Bias, place
        choice = Scores, cutoffs, key_blocks, index_mask
        whole = kv_len // TILE_K
        for tile_k in range(part * whole // (PARTS - 1), (part + 1) * whole // (PARTS - 1)):
            state = _add_kept(state, q, q_factor, source, choice, tile_k * TILE_K, BLOCK_K, TILE_K, FP8_PV, False)
        if (part == 0) & (whole * TILE_K < kv_len):
            state = _add_kept(state, q, q_factor, source, choice, whole * TILE_K, BLOCK_K, TILE_K, FP8_PV, True)
    elif K2 is not None:
        place = place_in(None, None, tail_len, pair, 0, heads, kv_heads, BLOCK_K)
        tail = K2, V2, k2_strides, v2_strides, KScale2, None, place
        Biases = head_start(Bias2, bias2_strides, pair // heads, pair % heads) + q_block.to(tl.int64) * bias2_strides[2]
        for start in tl.range(0, tail_len, TILE_K, num_stages=1):
            blocks = start + tl.arange(0, TILE_K)[None, :]
            kept = load_priorities(Scores[:, None], blocks, key_blocks, index_mask) >= cutoffs[:, None]
            bias = tl.where(kept, float("-inf"), tl.load(Biases[:, None] + blocks))
            products, factor = score_tile(q, q_factor, tail, start, BLOCK_K, TILE_K, False)
            logits = products * factor[:, None] + bias
            v = load_tile(V2, v2_strides, tail, start, TILE_K, WIDTH, FP8_PV, False)
            state = add_tile(state, logits, tl.max(logits, 1), v, FP8_PV)

    out, lse = finish(state)
    if VScale is not None:
        out *= load_channels(VScale, pair // (heads // kv_heads), V_DIM, WIDTH)[None, :]
    serial = tile * TILE_Q + tl.arange(0, TILE_Q)
    places = ((pair.to(tl.int64) * all_passes + this_pass) * PARTS + part) * rows + serial
    tl.store(Lses + places, lse, serial < rows)
    tl.store(Outs + places[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], out, (serial < rows)[:, None])


@triton.jit
def _add_kept(
    state, q, q_factor, source, choice, start,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, AT_EDGE: tl.constexpr,
):  # fmt: skip
    """Adds a tile to the rows that keep its block."""
    logits, tile_max = tile_logits(q, q_factor, source, start, BLOCK_K, TILE_K, AT_EDGE)
    # A fused multiply-add may put a huge logit far above its own rounded maximum.
    tile_max, hiding = tl.maximum(tile_max * (1 + 2**-22), tile_max * (1 - 2**-22)), None
    if choice[0] is not None:
        priorities = load_priorities(
            choice[0], tl.full(tile_max.shape, start // BLOCK_K, tl.int32), choice[2], choice[3]
        )
        hiding = tl.where(priorities >= choice[1], 0.0, float("inf"))
        tile_max -= hiding
    v = load_tile(source[1], source[3], source, start, TILE_K, q.shape[1], FP8_PV, AT_EDGE)
    return add_tile(state, logits, tile_max, v, FP8_PV, hiding)
