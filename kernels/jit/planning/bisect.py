"""Halves every group of tokens along its first principal component (a PCA tree), one launch a level.

A split needs the median and no sort: a histogram finds it, and a running count moves each token to its side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import PLAN_DIMS, POWER_ROUNDS, RECUTS, TINY
from ...spec.operands import cdiv
from ..addressing import spread_rows
from ..launch import launch
from ..replay import replayed

DIMS, SMALLEST, BINS, AGAIN = (tl.constexpr(x) for x in (PLAN_DIMS, TINY, 128, RECUTS))
POWER, SHRINK = tl.constexpr(POWER_ROUNDS), tl.constexpr(2.0**-18)  # a round multiplies by 2**10 to 2**28
LARGE, SMALL, LEAST = (1024, 512, 8), (128, 128, 1), (64, 64, 1)  # tokens at a time, tokens sampled, and warps


def bisect(features: Tensor, order: Tensor, block: int, group: int | None = None) -> Tensor:
    orders = order.clone(memory_format=torch.contiguous_format), order.new_empty(order.shape)
    group, bins = group or order.shape[2], order.new_empty(order.shape, dtype=torch.uint8)
    levels = (max(1, cdiv(group, block)) - 1).bit_length()
    replayed(_split_each_level, None, features, *orders, bins, group, block, levels)
    return orders[levels % 2]


def _split_each_level(_, features, source, target, bins, group, block, levels):
    batch, heads, length = source.shape
    for level in range(levels):
        tile, sample, warps = LARGE if group >> level > 2 * LARGE[0] else LEAST if group == LEAST[0] else SMALL
        launch(
            _split, batch * heads * cdiv(length, group) << level, features, source, target, bins, features.shape[2],
            length, group, block, level, TILE=tile, SAMPLE=sample, num_warps=warps, num_stages=1,
        )  # fmt: skip
        source, target = target, source


@triton.jit(do_not_specialize=["tokens", "length", "group", "block", "level"])
def _split(
    Features, Source, Target, Bins, tokens, length, group, block, level, TILE: tl.constexpr, SAMPLE: tl.constexpr
):
    root, roots = tl.program_id(0) >> level, tl.cdiv(length, group)
    batch_head, start = (root // roots).to(tl.int64), root % roots * group
    head_start, size = batch_head * length, tl.minimum(group, length - start)
    for depth in range(level):  # the program id's low bits are the path from the tree's root to its group
        left = tl.cdiv(size, block) // 2 * block
        goes_right = tl.program_id(0) >> (level - 1 - depth) & 1
        start, size = start + goes_right * left, tl.where(goes_right == 1, size - left, left)
    left = tl.cdiv(size, block) // 2 * block
    Features += batch_head * tokens * DIMS
    Source, Target, Bins = Source + head_start + start, Target + head_start + start, Bins + head_start + start
    slots = tl.arange(0, TILE)

    y = features_of(Features, tl.load(Source + spread_rows(tl.arange(0, SAMPLE), SAMPLE, size))).to(tl.float32)
    mean = tl.sum(y, 0) / SAMPLE
    y -= mean[None, :]
    along = tl.where(tl.arange(0, SAMPLE) < SAMPLE // 4, 1.0, 0.0)
    direction = tl.zeros([DIMS], tl.float32)
    # Power iteration finds the main direction. Then each step of 2-means turns it from one side's mean to the other's.
    for turn in range(POWER + AGAIN):
        direction = tl.sum(y * (along if turn < POWER else tl.where(along > 0, 1.0, 0.0))[:, None], 0) * SHRINK
        along = tl.sum(y * direction[None, :], 1)
    spread = tl.maximum(tl.sum(tl.abs(along), 0) / SAMPLE, SMALLEST)

    counts, centre = tl.zeros([BINS], tl.int32), tl.sum(mean * direction, 0)
    for offset in range(0, size, TILE):
        in_bounds = offset + slots < size
        x = features_of(Features, tl.load(Source + tl.minimum(offset + slots, size - 1)))
        bins = tl.where(in_bounds, bins_of(tl.sum(x * direction[None, :], 1) - centre, spread), BINS - 1)
        tl.store(Bins + offset + slots, bins.to(tl.uint8), in_bounds)
        counts += tl.histogram(bins, BINS)
    cut, ties_left = median_bin(counts, left)

    tl.debug_barrier()
    lower_seen, ties_seen = 0, 0
    for offset in range(0, size, TILE):
        in_bounds = offset + slots < size
        bins = tl.load(Bins + offset + slots, in_bounds, other=BINS).to(tl.int32)
        places, lower_seen, ties_seen = partition(bins, offset, cut, left, ties_left, lower_seen, ties_seen)
        tl.store(Target + places, tl.load(Source + offset + slots, in_bounds), in_bounds)


@triton.jit
def features_of(Features, tokens):
    return tl.load(Features + tokens[:, None] * DIMS + tl.arange(0, DIMS)[None, :]).to(tl.int32)


@triton.jit
def bins_of(distance, spread):
    """Bins are finest near the mean, and reach any value."""
    place = (distance / (tl.abs(distance) + spread) + 1) * (BINS // 2)
    return tl.where((place >= 0) & (place < BINS), place, BINS - 1).to(tl.int32)


@triton.jit
def median_bin(counts, left):
    """The bin that the cut goes through, and how many of its tokens go left."""
    wholly_left = tl.cumsum(counts, 0) < left
    return tl.sum(wholly_left.to(tl.int32), 0), left - tl.sum(tl.where(wholly_left, counts, 0), 0)


@triton.jit
def partition(bins, first, cut, left, ties_left, lower_seen, ties_seen):
    """The new places of the tokens from `first` on, and the counts of those below the cut's bin and in it, so far."""
    kinds = tl.where(bins < cut, 1, tl.where(bins == cut, 1 << 16, 0))  # two counts in one sum
    before, all_of_them = tl.cumsum(kinds, 0) - kinds, tl.sum(kinds, 0)
    ties_before = ties_seen + (before >> 16)
    left_before = lower_seen + (before & 0xFFFF) + tl.minimum(ties_before, ties_left)
    to_left = (bins < cut) | ((bins == cut) & (ties_before < ties_left))
    places = tl.where(to_left, left_before, left + first + tl.arange(0, bins.shape[0]) - left_before)
    return places, lower_seen + (all_of_them & 0xFFFF), ties_seen + (all_of_them >> 16)
