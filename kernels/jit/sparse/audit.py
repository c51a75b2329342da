"""Measures the main loop's output on the audit's rows, and gives a head that is over its limit another round.

Every round is launched, and a head that has settled leaves it at once, so nothing waits for the CPU to decide.
"""

import math

import triton
import triton.language as tl

from ...spec import constants
from ...spec.call import SparseStats
from ...spec.operands import Audit, Operands, Outputs, cdiv, padded_width
from ..addressing import finite, head_start, is_finite, load_channels, load_rows, strides_of
from ..launch import launch
from ..softmax import joined_parts

PARTS, TILE = tl.constexpr(constants.AUDIT_PARTS), tl.constexpr(32)
CEILING, FLOOR = tl.constexpr(constants.AUDIT_CEILING), tl.constexpr(constants.FLAT**2)
TRIES, AIM, POWER = (tl.constexpr(x) for x in (constants.TRIES, constants.AIM, constants.KEYS_PER_ERROR))
LEAST_RISE, MOST_FALL = tl.constexpr(math.log2(constants.LEAST_RISE)), tl.constexpr(math.log2(constants.MOST_FALL))
VARIANCE_PER_DEVIATION = tl.constexpr(math.pi / 2)  # a normal distribution's variance over its squared mean deviation


def judge(
    operands: Operands, outputs: Outputs, audit: Audit | None, limit: float, stats: SparseStats, this_round: int
) -> None:
    (batch, heads, _, head_dim), tables, kv_len = outputs.out.shape, operands.tables, operands.keys.k.length
    launch(
        _judge, batch * heads, outputs.out, strides_of(outputs.out),
        audit and audit._replace(history=None), audit and audit.history, *(operands.guard or (None, None)),
        (operands.lookup or operands.marks).counts, tables.kept_keys, operands.v_amax, *stats, limit,
        heads, operands.keys.k.values.shape[1], 0 if audit is None else audit.log_weight.shape[2],
        cdiv(kv_len, operands.block_size[1]) if operands.marks is None else kv_len - 1,
        tables.protected_blocks, tables.sparse_blocks, tables.keeps, tables.candidates, this_round,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), ROWS=tables.audit_rows, num_warps=16, num_stages=1,
    )  # fmt: skip


@triton.jit(
    do_not_specialize=[
        "heads", "kv_heads", "key_blocks", "dense_count", "protected", "blocks", "least", "candidates",
        "this_round",
    ],
    do_not_specialize_on_alignment=["Before", "Density", "Error", "GuardLevel", "History"],
)  # fmt: skip
def _judge(
    Out, out_strides, audit, Before, Count, NextRound, Counts, KeptKeys, VAmax,
    Density, Error, GuardLevel, History, limit, heads, kv_heads, key_blocks, dense_count, protected, blocks, least,
    candidates, this_round, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    batch_head, count = tl.program_id(0), least
    if Count is not None:
        if tl.load(NextRound + batch_head) != this_round:
            return
        count = tl.load(Count + batch_head)
    level, density = tl.where(count > least, tl.log2(count / tl.maximum(least, 1)), 0.0), 1.0
    if count < candidates:
        kept = tl.zeros([512], tl.float32)
        for first in range(0, blocks, 512):
            index = first + tl.arange(0, 512)
            kept += tl.load(Counts + batch_head.to(tl.int64) * blocks + index, index < blocks, other=0)
        whole = dense_count.to(tl.float32)
        density = tl.div_rn(tl.sum(kept, 0) + protected * whole, (protected + blocks) * whole)
    tl.store(Density + batch_head, density)
    tl.store(GuardLevel + batch_head, level)

    if Error is not None:
        Out = head_start(Out, out_strides, batch_head // heads, batch_head % heads)
        kv_index = batch_head // (heads // kv_heads)
        centre, spread = _centre_and_spread(audit, KeptKeys, kv_index, key_blocks, HEAD_DIM, WIDTH)
        unit = 1 / tl.maximum(spread, tl.load(VAmax + kv_index) / CEILING)
        squared, rounding = _squared_errors(
            Out, out_strides, audit, batch_head, centre, spread, unit, HEAD_DIM, WIDTH, ROWS
        )
        calls = 0.0
        if Before is not None:
            calls = tl.load(Before + 3 * batch_head + 2)
            if audit.exact is None:
                rounding = tl.load(Before + 3 * batch_head + 1)
                squared += rounding
        error = tl.sqrt(squared)
        tl.store(Error + batch_head, error)

        rise = tl.where(limit > 0, tl.log2(error / limit / AIM) * POWER, 0.0)  # in levels, to reach the aim
        next_round = -1
        if (limit > 0) & ~(error <= limit) & (count < candidates):
            wanted = tl.ceil(count * tl.exp2(tl.maximum(rise, (1 + 2 * this_round) * LEAST_RISE)))
            has_try = (this_round + 1 < TRIES) & (error == error) & (wanted < candidates)
            count, next_round = tl.where(has_try, wanted, 0.0).to(tl.int32), this_round + 1
            count = tl.where(has_try, count, candidates)
        tl.debug_barrier()
        tl.store(Count + batch_head, count)
        tl.store(NextRound + batch_head, next_round)
        # A head that has just needed another try keeps what it got, or it would need one at every step.
        change = tl.where(error == error, tl.maximum(rise, tl.where(this_round == 0, MOST_FALL, 0.0)), 0.0)
        tl.store(History + 3 * batch_head, tl.maximum(level + change, 0.0))
        tl.store(History + 3 * batch_head + 1, finite(rounding))
        tl.store(History + 3 * batch_head + 2, calls + 1)


@triton.jit
def _squared_errors(
    Out, strides, audit, batch_head, centre, spread, unit,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, ROWS: tl.constexpr,
):  # fmt: skip
    """Of the output, and of dense attention in the call's precision. Both are NaN if no exact value is finite."""
    AT_ONCE: tl.constexpr = 8192 // WIDTH if WIDTH > 32 else ROWS  # few turns, as each waits for memory
    channels = tl.arange(0, WIDTH)[None, :]
    squares, roundings = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.float32)
    sizes, counted = tl.zeros([AT_ONCE], tl.float32), tl.zeros([AT_ONCE], tl.float32)
    for first in range(0, ROWS, AT_ONCE):
        rows = first + tl.arange(0, AT_ONCE)
        places = batch_head.to(tl.int64) * ROWS + rows
        tokens, weights = tl.load(audit.tokens + places), tl.load(audit.weights + places)
        first_parts = batch_head.to(tl.int64) * PARTS * ROWS + rows
        dense, _ = joined_parts(audit.dense, audit.dense_lse, first_parts, ROWS, PARTS, WIDTH)
        exact = dense
        if audit.exact is not None:
            exact, _ = joined_parts(audit.exact, audit.exact_lse, first_parts, ROWS, PARTS, WIDTH)
        out = load_rows(Out, strides, tokens, tokens >= 0, HEAD_DIM, WIDTH)
        valid = is_finite(exact) & (channels < HEAD_DIM) & (tokens >= 0)[:, None]
        # Any attention rounds its output, and more so beside a large constant. That is not counted.
        squares += weights * _row_squares(exact - out.to(tl.float32), unit, valid)
        squares -= weights * _row_squares(exact - exact.to(out.dtype).to(tl.float32), unit, valid)
        roundings += weights * _row_squares(exact - dense, unit, valid)
        sizes += weights * _row_squares(exact - centre[None, :], unit, valid)
        counted += weights * tl.sum(valid.to(tl.float32), 1)
    size = tl.maximum(tl.sum(sizes, 0), tl.sum(counted, 0) * FLOOR * (spread * unit) * (spread * unit))
    return tl.maximum(tl.sum(squares, 0), 0.0, tl.PropagateNan.ALL) / size, tl.sum(roundings, 0) / size


@triton.jit
def _row_squares(x, unit, valid):
    x = tl.where(valid, x * unit, 0.0)
    return tl.sum(x * x, 1)


@triton.jit
def _centre_and_spread(audit, KeptKeys, kv_index, key_blocks, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    """The mean [WIDTH] of the values that may be skipped, or of all if none may, and v's spread."""
    first_block = kv_index.to(tl.int64) * key_blocks
    total, weight = tl.zeros([4 * TILE, WIDTH], tl.float32), tl.zeros([4 * TILE], tl.float32)
    for first in range(0, key_blocks, 4 * TILE):
        blocks = first + tl.arange(0, 4 * TILE)
        weights = tl.exp2(tl.load(audit.log_weight + first_block + blocks, blocks < key_blocks, other=float("-inf")))
        weights *= tl.where(tl.load(KeptKeys + blocks, blocks < key_blocks, other=0) == 1, 1e-20, 1.0)
        means = audit.v_block_mean + first_block * HEAD_DIM
        total += weights[:, None] * load_rows(means, (0, 0, HEAD_DIM, 1), blocks, blocks < key_blocks, HEAD_DIM, WIDTH)
        weight += weights
    deviation = load_channels(audit.v_scale, kv_index, HEAD_DIM, WIDTH)
    largest = tl.max(deviation, 0)
    deviation /= largest
    spread = largest * tl.sqrt(tl.sum(deviation * deviation, 0) * (VARIANCE_PER_DEVIATION / HEAD_DIM))
    return tl.sum(total, 0) / tl.maximum(tl.sum(weight, 0), 1e-37), spread
