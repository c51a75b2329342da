"""Selects each query block's highest key blocks by radix select, with no sort, and scores them for SLA."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device.ladder import hardware_of
from ...spec.operands import BlockTables, Lookup, cdiv, index_mask
from ..addressing import scratch
from ..launch import launch

TILE, STEP = tl.constexpr(64), tl.constexpr(32)
HELD, CHUNK = tl.constexpr(1024), tl.constexpr(128)  # key blocks whose scores stay in registers, and read at a time
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


class GuardState(NamedTuple):
    """What one round of the guard leaves for the next. Each is int32 (batch, heads)."""

    level: Any
    count: Any  # of key blocks to keep
    next_round: Any  # the one that selects this head's blocks anew
    judged: Any  # tiles of the audit's rows so far, in all rounds


NO_GUARD = GuardState(None, None, None, None)


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS picks its order of summing by the batch size, and a changed last bit can change the blocks kept."""
    (batch, heads, rows, head_dim), columns = a.shape, b.shape[2]
    out = scratch(a, batch, heads, rows, columns)
    launch(
        _block_products, batch * heads * cdiv(rows, TILE.value) * cdiv(columns, TILE.value),
        a, b, out, heads // b.shape[1], rows, columns, HEAD_DIM=head_dim, num_stages=1,
        PRECISION="ieee" if hardware_of(a.device).amd else "tf32x3",
    )  # fmt: skip
    return out


def select(scores: Tensor, tables: BlockTables | None) -> Lookup:
    lookup = empty_lookup(scores)
    select_round(scores, tables, lookup, None, None, NO_GUARD, 0)
    return lookup


def empty_lookup(scores: Tensor) -> Lookup:
    return Lookup(
        scratch(scores, *scores.shape, dtype=torch.int32), scratch(scores, *scores.shape[:3], dtype=torch.int32)
    )


def select_round(
    scores: Tensor,
    tables: BlockTables | None,
    lookup: Lookup,
    tail_bias: Tensor | None,
    skip_bias: Tensor | None,
    state: GuardState,
    this_round: int,
) -> None:
    """Fills `lookup`, and sets the kept blocks to -inf in both biases. Later rounds take only the raised heads."""
    batch, heads, q_blocks, key_blocks = scores.shape
    launch(
        _select, batch * heads * q_blocks, scores, scores.stride(2), q_blocks, key_blocks, index_mask(key_blocks),
        *((tables.dense_queries, tables.kept_keys, tables.kept) if tables else (None, None, 0)), state, this_round,
        *lookup, tail_bias, skip_bias, num_warps=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["gqa_group", "rows", "columns"])
def _block_products(A, B, Out, gqa_group, rows, columns, HEAD_DIM: tl.constexpr, PRECISION: tl.constexpr):
    across, down = tl.cdiv(columns, TILE), tl.cdiv(rows, TILE)
    batch_head = (tl.program_id(0) // across // down).to(tl.int64)
    row = (tl.program_id(0) // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE))[None, :]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, HEAD_DIM, STEP):
        channel = first + tl.arange(0, STEP)
        a_places = (batch_head * rows + row) * HEAD_DIM + channel[None, :]
        b_places = (batch_head // gqa_group * columns + column) * HEAD_DIM + channel[:, None]
        a = tl.load(A + a_places, (row < rows) & (channel < HEAD_DIM)[None, :], other=0.0)
        b = tl.load(B + b_places, (column < columns) & (channel < HEAD_DIM)[:, None], other=0.0)
        acc = tl.dot(a, b, acc, input_precision=PRECISION)
    tl.store(Out + (batch_head * rows + row) * columns + column, acc, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["row_stride", "q_blocks", "key_blocks", "index_mask", "count", "this_round"])
def _select(
    Scores, row_stride, q_blocks, key_blocks, index_mask, DenseQueries, KeptKeys, count, state, this_round,
    Blocks, Counts, TailBias, SkipBias,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    batch_head, q_block = row // q_blocks, row % q_blocks
    if state.count is not None:
        if this_round > 0:
            if tl.load(state.next_round + batch_head) != this_round:
                return
            count = tl.load(state.count + batch_head)
        elif q_block == 0:
            tl.store(state.judged + batch_head, 0)
    if DenseQueries is not None:
        count = tl.where(tl.load(DenseQueries + q_block) == 1, key_blocks, count)
    Scores += row * row_stride
    threshold = _topk_threshold(Scores, KeptKeys, count, key_blocks, index_mask)
    listed = 0
    for first in range(0, key_blocks, CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        in_bounds = blocks < key_blocks
        kept = in_bounds & (_sort_keys(Scores, KeptKeys, blocks, key_blocks, index_mask) >= threshold)
        tl.store(Blocks + row * key_blocks + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, blocks, kept)
        listed += tl.sum(kept.to(tl.int32), 0)
        if TailBias is not None:
            tl.store(TailBias + row * row_stride + blocks, float("-inf"), kept)
        if SkipBias is not None:
            tl.store(SkipBias + (batch_head * key_blocks + blocks) * q_blocks + q_block, float("-inf"), kept)
    tl.store(Counts + row, listed)


@triton.jit
def _sort_keys(Scores, KeptKeys, blocks, key_blocks, index_mask):
    """Integers in the order of the scores, all different but for those that must be kept."""
    in_bounds = blocks < key_blocks
    scores = tl.load(Scores + blocks, in_bounds, other=0.0)
    bits, must = scores.to(tl.int32, bitcast=True), scores == float("inf")
    if KeptKeys is not None:
        must |= tl.load(KeptKeys + blocks, in_bounds, other=0) == 1
    sort_keys = ((bits ^ (bits >> 31 & HIGHEST)) | index_mask) - blocks
    return tl.where(in_bounds, tl.where(must, HIGHEST, sort_keys), LOWEST)


@triton.jit
def _topk_threshold(Scores, KeptKeys, count, key_blocks, index_mask):
    """Radix select: builds, bit by bit, an integer that `count` of the row's sort keys reach, or only the highest."""
    held = _sort_keys(Scores, KeptKeys, tl.arange(0, HELD), key_blocks, index_mask)
    threshold, bit = tl.full([], LOWEST, tl.int32), tl.full([], LOWEST, tl.int32)
    reached = -1
    while (bit != 0) & (reached != count):
        trial = threshold ^ bit
        reached, others = tl.sum((held >= trial).to(tl.int32), 0), tl.zeros([CHUNK], tl.int32)
        for first in range(HELD, key_blocks, CHUNK):
            sort_keys = _sort_keys(Scores, KeptKeys, first + tl.arange(0, CHUNK), key_blocks, index_mask)
            others += (sort_keys >= trial).to(tl.int32)
        reached += tl.sum(others, 0)
        threshold = tl.where(reached >= count, trial, threshold)
        bit = bit >> 1 & ~bit
    return threshold
