"""Picks a head's exact rows and starts its guard, and later draws its audit's rows. One program takes a whole head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import EXACT_ROWS, GOLDEN, SILVER, TINY
from ...spec.operands import Guard, Queries, QueryMoments, Start, Tables
from ..addressing import scratch
from ..launch import launch
from ..queries import tokens_at

EXACT, TILE, SMALLEST = (tl.constexpr(x) for x in (EXACT_ROWS, 2048, TINY))
BY_ROW, BY_STEP, TURN_BITS = tl.constexpr(GOLDEN), tl.constexpr(SILVER), tl.constexpr(0xFFF)


def start_heads(q: Queries, moments: QueryMoments, tables: Tables, history: Tensor | None) -> Start:
    batch, heads, _, block = moments.risk.shape
    order = scratch(q.values, batch, heads, tables.slots, dtype=torch.int32)
    guard = Guard(*(scratch(q.values, batch, heads, dtype=torch.int32) for _ in Guard._fields))
    launch(
        _start_heads, batch * heads, q.order, q.slots, moments.risk, history, order, *guard, tables.launch_order,
        tables.slots, tables.dense_blocks, tables.sparse_blocks, tables.exact_rows, tables.keeps, tables.candidates,
        BLOCK=block, HAS_TAIL=tables.pool > 0, num_warps=16, num_stages=1,
    )  # fmt: skip
    return Start(order, guard)


def draw_rows(q: Queries, moments: QueryMoments, tables: Tables, history: Tensor | None) -> tuple[Tensor, Tensor]:
    """It overwrites `moments.risk`."""
    batch, heads, blocks, block = moments.risk.shape
    tokens = scratch(q.values, batch, heads, tables.audit_rows, dtype=torch.int32)
    weights = scratch(q.values, batch, heads, tables.audit_rows)
    launch(
        _draw_rows, batch * heads, q.order, moments.risk, history, tokens, weights, tables.launch_order, tables.slots,
        tables.dense_blocks, blocks, BLOCK=block, AUDITED=tables.audit_rows, num_warps=16, num_stages=1,
    )  # fmt: skip
    return tokens, weights


@triton.jit(
    do_not_specialize=["given_slots", "slots", "dense_blocks", "blocks", "exact_rows", "count", "candidates"],
    do_not_specialize_on_alignment=["GivenOrder", "History"],
)
def _start_heads(
    GivenOrder, given_slots, Risk, History, Order, Count, NextRound, LaunchOrder, slots, dense_blocks, blocks,
    exact_rows, count, candidates, BLOCK: tl.constexpr, HAS_TAIL: tl.constexpr,
):  # fmt: skip
    batch_head, rows = tl.program_id(0).to(tl.int64), blocks * BLOCK
    Order, Risk, SparseBlocks = Order + batch_head * slots, Risk + batch_head * rows, LaunchOrder + dense_blocks
    if History is not None:
        wanted = tl.minimum(count * tl.exp2(tl.load(History + 3 * batch_head)) + 0.5, candidates.to(tl.float32))
        count = wanted.to(tl.int32)
    tl.store(Count + batch_head, count)
    tl.store(NextRound + batch_head, 0)
    for first in range(0, slots, TILE):
        index = first + tl.arange(0, TILE)
        tl.store(Order + index, tokens_at(GivenOrder, batch_head, index, given_slots), index < slots)

    if HAS_TAIL:
        riskiest, is_exact = _riskiest(Risk, rows, exact_rows)
        exact_slots = tl.load(SparseBlocks + riskiest // BLOCK, is_exact, other=0) * BLOCK + riskiest % BLOCK
        tl.debug_barrier()
        places = slots - EXACT + tl.cumsum(is_exact.to(tl.int32), 0) - 1
        tl.store(Order + places, tokens_at(GivenOrder, batch_head, exact_slots, given_slots), is_exact)
        tl.store(Order + exact_slots, -1, is_exact)
        tl.store(Risk + riskiest, 0.0, is_exact)


@triton.jit(do_not_specialize=["slots", "dense_blocks", "blocks"], do_not_specialize_on_alignment=["History"])
def _draw_rows(
    Order, Risk, History, Tokens, Weights, LaunchOrder, slots, dense_blocks, blocks,
    BLOCK: tl.constexpr, AUDITED: tl.constexpr,
):  # fmt: skip
    """Stratified sampling by inverse transform.

    Half of the chance is even, and half follows the cube of the risk, as a sharp head's error lies in a few rows.
    """
    batch_head, rows = tl.program_id(0).to(tl.int64), blocks * BLOCK
    Order, Risk, SparseBlocks = Order + batch_head * slots, Risk + batch_head * rows, LaunchOrder + dense_blocks
    step = 0.0 if History is None else tl.load(History + 3 * batch_head + 2)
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
