"""The guard: selects blocks, tries them on the audit's rows, and gives a head that is over its limit more.

Every round is launched, and a head that has settled leaves it at once, so nothing waits for the CPU to decide.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import AUDIT_PARTS, AUDIT_ROWS, GUARD_ROUNDS, LEVELS_PER_OCTAVE, LOG2_E, MAX_GAIN, TINY
from ...spec.operands import Audit, Guarded, Operands, Tail, TailTerms, padded_width
from ..addressing import finite, is_finite, load_channels, scratch, storage_type
from ..first_order import add_first_order
from ..launch import launch
from ..queries import q_arguments, tokens_at
from .audit import audit_scale, in_units, relative_error
from .audit_rows import attend_rows, empty_rows, join_parts
from .select import GuardState, empty_lookup, select_round

PARTS, ROUNDS, TILE = (tl.constexpr(n) for n in (AUDIT_PARTS, GUARD_ROUNDS, 32))
MOST_TILES, SUMS = tl.constexpr(AUDIT_ROWS // TILE.value), tl.constexpr(5)
LEVELS, MOST_GAIN, SMALLEST = tl.constexpr(LEVELS_PER_OCTAVE), tl.constexpr(MAX_GAIN), tl.constexpr(TINY)


def guard(operands: Operands, scores: Tensor, tail: Tail | None, audit: Audit, limit: float) -> Guarded:
    (batch, heads, q_blocks, key_blocks), head_dim = scores.shape, operands.q.values.shape[3]
    width, tables, lookup = padded_width(head_dim), operands.tables, empty_lookup(scores)
    half = storage_type(torch.bfloat16, scores)
    state = GuardState(*(scratch(scores, batch, heads, dtype=torch.int32) for _ in GuardState._fields))
    error, (out, lse) = scratch(scores, batch, heads), empty_rows(operands, tail, half)
    if tail is None:
        terms, skip_bias = TailTerms(None, None, None, None, None), scores.new_zeros(batch, heads, key_blocks, q_blocks)
    else:
        slope = scratch(scores, batch, heads, width, width, dtype=half)
        terms = TailTerms(
            tail.q_mean, scratch(scores, *tail.q_mean.shape), slope, scratch(scores, batch, heads), tail.v_amax
        )
        skip_bias = tail.lift
    audited = len(tables.audit_slots)
    sums = scratch(scores, batch, heads, SUMS.value, MOST_TILES.value)
    selecting = scores, tables, lookup, tail and tail.keys.bias, skip_bias, state
    judging = (
        *q_arguments(operands.q), tables.audit_slots, tables.kept_keys, audit, out, lse,
        tail and tail.covariance, operands.scale / LOG2_E, terms, state, sums, error, limit, tables.kept,
        heads, audit.v_scale.shape[1], key_blocks, lse.shape[3], audited,
    )  # fmt: skip

    select_round(*selecting, 0)
    for this_round in range(GUARD_ROUNDS if limit else 1):
        attend_rows(operands, tail, skip_bias, state, this_round, audit.v_mean, out, lse)
        launch(
            _judge, batch * heads * audited // TILE.value, *judging, this_round,
            HEAD_DIM=head_dim, WIDTH=width, BLOCK_Q=operands.block_size[0],
            COVARIANCE_PARTS=tail and tail.covariance.shape[2], num_warps=8, num_stages=1,
        )  # fmt: skip
        if limit:
            select_round(*selecting, this_round + 1)
    return Guarded(lookup, state.level, error, tail and terms)


@triton.jit(
    do_not_specialize=["slots", "count", "heads", "kv_heads", "key_blocks", "rows", "audited", "this_round"],
    do_not_specialize_on_alignment=["QOrder"],
)
def _judge(
    queries, QOrder, slots, AuditSlots, KeptKeys, audit, Out, Lse, Covariance, scale, tail, state, Sums, Error, limit,
    count, heads, kv_heads, key_blocks, rows, audited, this_round,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, COVARIANCE_PARTS: tl.constexpr,
):  # fmt: skip
    """Fits a head's tail to the audit's rows, and decides whether the error that is left needs more blocks.

    Each program sums over one tile of those rows, and the last of a head's to finish decides.
    """
    tiles, q_blocks = audited // TILE, rows - audited
    batch_head, tile, level = tl.program_id(0) // tiles, tl.program_id(0) % tiles, 0
    if this_round > 0:
        if tl.load(state.next_round + batch_head) != this_round:
            return
        level, count = tl.load(state.level + batch_head), tl.load(state.count + batch_head)
    kv_index, channels = batch_head // (heads // kv_heads), tl.arange(0, WIDTH)[None, :]
    first_part, first_block = batch_head * (PARTS + (Covariance is not None)), batch_head.to(tl.int64) * q_blocks
    if Covariance is not None:
        if this_round == 0:  # each program needs it, so all store the same
            _store_slope(tail.slope, Covariance, batch_head, kv_index, scale, WIDTH, COVARIANCE_PARTS)
        for first in range(tile * TILE, q_blocks, audited):
            blocks = tl.minimum(first + tl.arange(0, TILE), q_blocks - 1)
            offsets = _offsets(Out, Lse, first_part, rows, audited + blocks, WIDTH)
            tl.store(tail.offset + (first_block + blocks[:, None]) * HEAD_DIM + channels, offsets, channels < HEAD_DIM)
        tl.debug_barrier()

    centre, unit = audit_scale(audit, KeptKeys, kv_index, key_blocks, HEAD_DIM, WIDTH)
    v_mean, index = load_channels(audit.v_mean, kv_index, HEAD_DIM, WIDTH), tile * TILE + tl.arange(0, TILE)
    exact, _ = join_parts(audit.out, audit.lse, batch_head * PARTS, PARTS, audited, index, WIDTH)  # [TILE, WIDTH]
    out, kept_lse = join_parts(Out, Lse, first_part, PARTS, rows, index, WIDTH)
    valid = is_finite(exact) & (channels < HEAD_DIM)
    term = tl.zeros([TILE, WIDTH], tl.float32)
    if Covariance is not None:
        pooled, tail_lse = join_parts(Out, Lse, first_part + PARTS, 1, rows, index, WIDTH)
        share = tl.where(tail_lse == float("-inf"), 0.0, 1 / (1 + tl.exp2(kept_lse - tail_lse)))  # [TILE]
        places = tl.load(AuditSlots + index)
        blocks = places // BLOCK_Q
        out += share[:, None] * (pooled + _offsets(Out, Lse, first_part, rows, audited + blocks, WIDTH) - out)
        tokens = tokens_at(QOrder, batch_head, places, slots)
        means = tail.q_mean + (first_block + blocks[:, None]) * HEAD_DIM
        term, _ = add_first_order(term, share, queries, batch_head, heads, tokens, None, means, tail.slope, HEAD_DIM)
    residual, term = in_units(exact - v_mean[None, :] - out, unit, valid), in_units(finite(term), unit, valid)
    varying = in_units(exact - centre[None, :], unit, valid)
    Sums += batch_head.to(tl.int64) * SUMS * MOST_TILES
    summed = residual * residual, residual * term, term * term, varying * varying, valid.to(tl.float32)
    for kind in tl.static_range(SUMS):
        tl.store(Sums + kind * MOST_TILES + tile, tl.sum(summed[kind]))
    tl.debug_barrier()
    if tl.atomic_add(state.judged + batch_head, 1) % tiles < tiles - 1:
        return

    squares, along, length = _total(Sums, 0, tiles), _total(Sums, 1, tiles), _total(Sums, 2, tiles)
    gain = tl.minimum(tl.where(along > 0, along / tl.maximum(length, SMALLEST), 0.0), MOST_GAIN)
    error = relative_error(squares - gain * (2 * along - gain * length), _total(Sums, 3, tiles), _total(Sums, 4, tiles))
    next_round = -1
    if (limit > 0) & ~(error <= limit) & (count < key_blocks):
        jump = tl.maximum(tl.ceil(tl.log2(error / limit) * LEVELS), this_round + 1.0)
        jump = tl.where((error == error) & (this_round + 1 < ROUNDS), jump, float("inf"))
        while (jump > 0) & (count < key_blocks):
            jump, level, count = jump - 1, level + 1, tl.minimum(key_blocks, (3 * count + 1) // 2)
        next_round, error = tl.where(count < key_blocks, this_round + 1, ROUNDS), float("nan")
    tl.store(state.level + batch_head, level)
    tl.store(state.count + batch_head, count)
    tl.store(state.next_round + batch_head, next_round)
    tl.store(Error + batch_head, error)
    if Covariance is not None:
        tl.store(tail.gain + batch_head, gain)


@triton.jit
def _total(Sums, kind, tiles):
    each = tl.arange(0, MOST_TILES)
    return tl.sum(tl.load(Sums + kind * MOST_TILES + each, each < tiles, other=0.0, volatile=True), 0)


@triton.jit
def _offsets(Out, Lse, first_part, rows, means, WIDTH: tl.constexpr):
    """[len(means), WIDTH]: what the pooled values miss, for each of these rows of mean queries."""
    exact, _ = join_parts(Out, Lse, first_part, PARTS, rows, means, WIDTH)
    pooled, _ = join_parts(Out, Lse, first_part + PARTS, 1, rows, means, WIDTH)
    return finite(exact - pooled)


@triton.jit
def _store_slope(Slope, Covariance, batch_head, kv_index, scale, WIDTH: tl.constexpr, COUNT: tl.constexpr):
    STEP: tl.constexpr = TILE * WIDTH
    for first in range(0, WIDTH * WIDTH, STEP):
        places, total = first + tl.arange(0, STEP), tl.zeros([STEP], tl.float32)
        for part in tl.static_range(COUNT):
            total += tl.load(Covariance + (kv_index.to(tl.int64) * COUNT + part) * WIDTH * WIDTH + places)
        tl.store(Slope + batch_head.to(tl.int64) * WIDTH * WIDTH + places, finite(total * scale))
