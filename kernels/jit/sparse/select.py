"""Selects each query block's highest key blocks by radix select, with no sort, and scores them for SLA."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...device.ladder import hardware_of
from ...spec.operands import Lookup, Operands, cdiv, index_mask
from ..addressing import scratch
from ..launch import launch

TILE, STEP = tl.constexpr(64), tl.constexpr(32)
HELD, CHUNK = tl.constexpr(1024), tl.constexpr(128)  # key blocks whose scores stay in registers, and read at a time
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def block_products(a: Tensor, b: Tensor, log_weight: Tensor | None, logit_scale: float, last_size: float) -> Tensor:
    """cuBLAS picks its order of summing by the batch size, and a changed last bit can change the blocks kept."""
    (batch, heads, rows, head_dim), columns = a.shape, b.shape[2]
    out = scratch(a, batch, heads, rows, columns)
    launch(
        _block_products, batch * heads * cdiv(rows, TILE.value) * cdiv(columns, TILE.value),
        a, b, log_weight, logit_scale, math.log2(last_size), out, heads // b.shape[1], rows, columns,
        HEAD_DIM=head_dim, PRECISION="ieee" if hardware_of(a.device).amd else "tf32x3", num_stages=1,
    )  # fmt: skip
    return out


def select(operands: Operands, scores: Tensor, this_round: int = 0) -> Lookup:
    (batch, heads), (q_blocks, key_blocks), tables = operands.q.values.shape[:2], scores.shape[2:], operands.tables
    lookup = operands.lookup or Lookup(
        scratch(scores, batch, heads, q_blocks, key_blocks, dtype=torch.int32),
        scratch(scores, batch, heads, q_blocks, dtype=torch.int32),
    )
    launch(
        _select, batch * heads * q_blocks, scores, scores.shape[:3].numel(), q_blocks, key_blocks,
        index_mask(key_blocks), *((tables.kept_keys, tables.keeps) if tables else (None, 0)), operands.guard,
        this_round, *lookup, num_warps=1,
    )  # fmt: skip
    return lookup


@triton.jit(do_not_specialize=["gqa_group", "rows", "columns"])
def _block_products(
    A,
    B,
    LogWeight,
    logit_scale,
    last_size,
    Out,
    gqa_group,
    rows,
    columns,
    HEAD_DIM: tl.constexpr,
    PRECISION: tl.constexpr,
):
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
    if LogWeight is not None:
        weight = tl.load(LogWeight + batch_head // gqa_group * columns + column, column < columns, other=0.0)
        acc += (weight - tl.where(column == columns - 1, last_size, 0.0)) / logit_scale
    tl.store(Out + (batch_head * rows + row) * columns + column, acc, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["score_rows", "q_blocks", "key_blocks", "index_mask", "count", "this_round"])
def _select(Scores, score_rows, q_blocks, key_blocks, index_mask, KeptKeys, count, guard, this_round, Blocks, Counts):
    row = tl.program_id(0).to(tl.int64)
    if guard is not None:
        if tl.load(guard.next_round + row // q_blocks) != this_round:
            return
        count = tl.load(guard.keeps + row // q_blocks)
    Scores += row % score_rows * key_blocks  # all heads may share one head's scores
    threshold = _topk_threshold(Scores, KeptKeys, count, key_blocks, index_mask)
    listed = 0
    for first in range(0, key_blocks, CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        in_bounds = blocks < key_blocks
        kept = in_bounds & (_sort_keys(Scores, KeptKeys, blocks, key_blocks, index_mask) >= threshold)
        tl.store(Blocks + row * key_blocks + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, blocks, kept)
        listed += tl.sum(kept.to(tl.int32), 0)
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
