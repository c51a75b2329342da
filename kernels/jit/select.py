"""Scores each pair of a query block and a key block, and selects the highest by radix select, with no sort."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.operands import AuditResult, Lookup, Ranking, cdiv, index_mask
from .launch import launcher

TILE, STEP, CHUNK = tl.constexpr(64), tl.constexpr(32), tl.constexpr(128)
RADIX_CHUNK, LOWEST, HIGHEST = tl.constexpr(512), tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS picks its order of summing by the batch size, and a changed last bit can change the blocks kept."""
    return _products(a, b, b.shape[2], None, 1.0, 0.0)


def tail_bias(mean_sq: Tensor, variance: Tensor, log_weight: Tensor, factor: float, block: int) -> Tensor:
    padded = cdiv(variance.shape[2], block) * block
    return _products(mean_sq, variance, padded, log_weight, factor, math.log2(block))


def _products(a: Tensor, b: Tensor, padded: int, log_weight: Tensor | None, factor: float, ceiling: float) -> Tensor:
    batch, heads, rows, head_dim = a.shape
    out = a.new_empty(batch, heads, rows, padded)
    launcher(_block_products, batch * heads * cdiv(rows, TILE.value) * cdiv(padded, TILE.value))(
        a, b, out, log_weight, factor, ceiling, heads // b.shape[1], rows, b.shape[2], padded,
        HEAD_DIM=head_dim, num_stages=1,
    )  # fmt: skip
    return out


def select_and_mask_tail(ranking: Ranking, audited: AuditResult | None, tail_bias: Tensor | None) -> Lookup:
    scores, (q_blocks, key_blocks) = ranking.scores, ranking.scores.shape[2:]
    lookup = Lookup(*(scores.new_empty(shape, dtype=torch.int32) for shape in (scores.shape, scores.shape[:3])))
    launcher(_select, lookup.counts.numel())(
        scores, scores.stride(2), key_blocks, index_mask(key_blocks), ranking.kept, q_blocks,
        audited and audited.guard_level, audited and audited.tail_shift,
        tail_bias, 0 if tail_bias is None else tail_bias.shape[3], *lookup, num_warps=1,
    )  # fmt: skip
    return lookup


@triton.jit(do_not_specialize=["gqa_group", "rows", "columns", "padded"])
def _block_products(A, B, Out, LogWeight, factor, ceiling, gqa_group, rows, columns, padded, HEAD_DIM: tl.constexpr):
    across, down = tl.cdiv(padded, TILE), tl.cdiv(rows, TILE)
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
        acc = tl.dot(a, b * factor, acc, input_precision="tf32x3")
    if LogWeight is not None:
        log_weight = tl.load(
            LogWeight + batch_head // gqa_group * columns + column, column < columns, other=float("-inf")
        )
        acc = tl.where(acc < ceiling, tl.maximum(acc, 0.0), ceiling) + log_weight  # NaN becomes the ceiling
    tl.store(Out + (batch_head * rows + row) * padded + column, acc, (row < rows) & (column < padded))


@triton.jit(do_not_specialize=["row_stride", "key_blocks", "index_mask", "count", "q_blocks", "tail_len"])
def _select(
    Scores, row_stride, key_blocks, index_mask, count, q_blocks, Levels, Shifts, TailBias, tail_len, Blocks, Counts
):
    row = tl.program_id(0).to(tl.int64)
    Scores += row * row_stride
    if Levels is not None:
        count = count_at(tl.load(Levels + row // q_blocks), count, key_blocks)
    threshold = topk_threshold(Scores, count, key_blocks, index_mask)
    listed = 0
    for first in range(0, key_blocks, CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        in_bounds = blocks < key_blocks
        kept = in_bounds & (load_sort_keys(Scores, blocks, key_blocks, index_mask) >= threshold)
        tl.store(Blocks + row * key_blocks + listed + tl.cumsum(kept.to(tl.int32), 0) - 1, blocks, kept)
        listed += tl.sum(kept.to(tl.int32), 0)
        if TailBias is not None:
            places = TailBias + row * tail_len + blocks
            bias = tl.load(places, in_bounds) + tl.load(Shifts + row // q_blocks)
            tl.store(places, tl.where(kept, float("-inf"), bias), in_bounds)
    tl.store(Counts + row, listed)


@triton.jit
def load_sort_keys(Scores, blocks, key_blocks, index_mask):
    """Integers in the order that `Ranking` defines. `Scores` points at a row, or at one for each of `blocks`."""
    scores = tl.load(Scores + blocks, blocks < key_blocks, other=0.0)
    bits = scores.to(tl.int32, bitcast=True)
    sort_keys = ((bits ^ (bits >> 31 & HIGHEST)) | index_mask) - blocks
    return tl.where(blocks < key_blocks, tl.where(scores == float("inf"), HIGHEST, sort_keys), LOWEST)


@triton.jit
def count_at(level, count, key_blocks):
    """The blocks kept at a level of the guard, as `guard_counts` gives them."""
    for _ in range(level):
        count = tl.minimum(key_blocks, (3 * count + 1) // 2)
    return count


@triton.jit
def topk_threshold(Scores, count, key_blocks, index_mask):
    """Radix select: builds, bit by bit, an integer that `count` of the row's sort keys reach, or only the infinite."""
    held = load_sort_keys(Scores, tl.arange(0, RADIX_CHUNK), key_blocks, index_mask)
    threshold, bit = tl.full([], LOWEST, tl.int32), tl.full([], LOWEST, tl.int32)
    reached = -1
    while (bit != 0) & (reached != count):
        trial = threshold ^ bit
        reach = (held >= trial).to(tl.int32)
        for first in range(RADIX_CHUNK, key_blocks, RADIX_CHUNK):
            sort_keys = load_sort_keys(Scores, first + tl.arange(0, RADIX_CHUNK), key_blocks, index_mask)
            reach += (sort_keys >= trial).to(tl.int32)
        reached = tl.sum(reach, 0)
        threshold = tl.where(reached >= count, trial, threshold)
        bit = bit >> 1 & ~bit
    return threshold
