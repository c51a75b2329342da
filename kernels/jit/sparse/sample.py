"""Picks a head's exact rows and draws its audit's rows, and starts its guard. One program takes a whole head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import AUDIT_ROWS, EXACT_ROWS, GOLDEN, SILVER, TINY
from ...spec.operands import Guard, Queries, QueryMoments, Sample, Tables, padded_width
from ..addressing import load_rows, scratch, store_channels
from ..launch import launch
from ..queries import tokens_at

AUDITED, EXACT, TILE, SMALLEST = (tl.constexpr(x) for x in (AUDIT_ROWS, EXACT_ROWS, 2048, TINY))
BY_ROW, BY_STEP, TURN_BITS = tl.constexpr(GOLDEN), tl.constexpr(SILVER), tl.constexpr(0xFFF)


def sample_rows(q: Queries, moments: QueryMoments, tables: Tables, history: Tensor | None) -> Sample:
    """It overwrites `moments.risk`."""
    (batch, heads, _, head_dim), x = q.values.shape, q.values
    sample = Sample(
        *(scratch(x, batch, heads, size, dtype=torch.int32) for size in (tables.slots, AUDIT_ROWS)),
        scratch(x, batch, heads, AUDIT_ROWS), None if moments.variance is None else scratch(x, batch, heads, head_dim),
        Guard(*(scratch(x, batch, heads, dtype=torch.int32) for _ in Guard._fields)),
    )  # fmt: skip
    launch(
        _sample_rows, batch * heads, q.order, q.slots, moments.risk, moments.variance, history, *sample[:4],
        *sample.guard, tables.launch_order, tables.slots, tables.dense_blocks, tables.sparse_blocks,
        tables.exact_rows, tables.keeps, tables.candidates,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), BLOCK=moments.risk.shape[3], num_warps=16, num_stages=1,
    )  # fmt: skip
    return sample


@triton.jit(
    do_not_specialize=["given_slots", "slots", "dense_blocks", "blocks", "exact_rows", "count", "candidates"],
    do_not_specialize_on_alignment=["GivenOrder", "History"],
)
def _sample_rows(
    GivenOrder, given_slots, Risk, Variance, History, Order, Tokens, Weights, MeanVariance, Count, NextRound,
    LaunchOrder, slots, dense_blocks, blocks, exact_rows, count, candidates,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    batch_head, rows, step = tl.program_id(0).to(tl.int64), blocks * BLOCK, 0.0
    Order, Risk, SparseBlocks = Order + batch_head * slots, Risk + batch_head * rows, LaunchOrder + dense_blocks
    if History is not None:
        wanted = tl.minimum(count * tl.exp2(tl.load(History + 3 * batch_head)) + 0.5, candidates.to(tl.float32))
        count, step = wanted.to(tl.int32), tl.load(History + 3 * batch_head + 2)
    tl.store(Count + batch_head, count)
    tl.store(NextRound + batch_head, 0)
    for first in range(0, slots, TILE):
        index = first + tl.arange(0, TILE)
        tl.store(Order + index, tokens_at(GivenOrder, batch_head, index, given_slots), index < slots)

    if Variance is not None:
        total = tl.zeros([64, WIDTH], tl.float32)
        for first in range(0, blocks, 64):
            few = first + tl.arange(0, 64)
            Head = Variance + batch_head * blocks * HEAD_DIM
            total += load_rows(Head, (0, 0, HEAD_DIM, 1), few, few < blocks, HEAD_DIM, WIDTH)
        variance = tl.sum(total, 0) / blocks
        store_channels(
            MeanVariance, batch_head, variance / tl.maximum(tl.sum(variance, 0) / HEAD_DIM, SMALLEST), HEAD_DIM
        )

        riskiest, is_exact = _riskiest(Risk, rows, exact_rows)
        exact_slots = tl.load(SparseBlocks + riskiest // BLOCK, is_exact, other=0) * BLOCK + riskiest % BLOCK
        tl.debug_barrier()
        places = slots - AUDITED - EXACT + tl.cumsum(is_exact.to(tl.int32), 0) - 1
        tl.store(Order + places, tokens_at(GivenOrder, batch_head, exact_slots, given_slots), is_exact)
        tl.store(Order + exact_slots, -1, is_exact)
        tl.store(Risk + riskiest, 0.0, is_exact)
    tl.debug_barrier()

    # Stratified sampling by inverse transform. Half of the chance is even, and half follows the cube of the risk, as
    # a sharp head's error lies in a few rows.
    highest = tl.full([TILE], SMALLEST, tl.float32)
    for first in range(0, rows, TILE):
        index = first + tl.arange(0, TILE)
        highest = tl.maximum(highest, tl.load(Risk + index, index < rows, other=0.0))
    so_far, largest = 0.0, tl.max(highest, 0)
    for first in range(0, rows, TILE):
        index = first + tl.arange(0, TILE)
        risk = tl.load(Risk + index, index < rows, other=0.0) / largest
        risk *= risk * risk
        tl.store(Risk + index, so_far + tl.cumsum(risk, 0), index < rows)
        so_far += tl.sum(risk, 0)
    tl.debug_barrier()
    unit, strata = 1 / tl.maximum(so_far, SMALLEST), tl.arange(0, AUDITED)
    jitter = strata * BY_ROW + step * BY_STEP + 0.5
    draws = (strata + jitter - tl.floor(jitter)) / AUDITED * (1 + so_far * unit)
    drawn, size = tl.zeros([AUDITED], tl.int32), rows
    while size > 1:
        middle = drawn + size // 2
        chance_before = middle / rows + tl.load(Risk + middle - 1) * unit
        drawn, size = tl.where(chance_before <= draws, middle, drawn), size - size // 2
    risk = tl.maximum(tl.load(Risk + drawn) - tl.load(Risk + drawn - 1, drawn > 0, other=0.0), 0.0)
    tokens = tl.load(Order + tl.load(SparseBlocks + drawn // BLOCK) * BLOCK + drawn % BLOCK)
    tl.store(Order + slots - AUDITED + strata, tokens)
    tl.store(Tokens + batch_head * AUDITED + strata, tokens)
    tl.store(Weights + batch_head * AUDITED + strata, tl.where(tokens >= 0, 1 / (1 + risk * unit * rows), 0.0))


@triton.jit
def _riskiest(Risk, rows, count):
    """Rows [2 * TILE], and which of them are the `count` riskiest.

    Each lane keeps its two highest, with the loop's turn in their low bits. Radix select then takes the top of those.
    """
    best, second = tl.zeros([TILE], tl.int32), tl.zeros([TILE], tl.int32)
    for first in range(0, rows, TILE):
        index = first + tl.arange(0, TILE)
        bits = tl.load(Risk + index, index < rows, other=0.0).to(tl.int32, bitcast=True)
        keys = tl.where(bits > TURN_BITS, bits & ~TURN_BITS | first // TILE, 0)
        best, second = tl.maximum(best, keys), tl.maximum(second, tl.minimum(best, keys))
    keys, threshold = tl.join(best, second).reshape(2 * TILE), 0
    for bit in range(30, -1, -1):
        trial = threshold | 1 << bit
        threshold = tl.where(tl.sum((keys >= trial).to(tl.int32), 0) > count, trial, threshold)
    return (keys & TURN_BITS) * TILE + tl.arange(0, 2 * TILE) // 2, keys > threshold
