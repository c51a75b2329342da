"""Halves every group of tokens along its first principal component (a PCA tree), one launch a level.

A split needs the median and no sort: a histogram finds it, and a running count moves each token to its side.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import PLAN_DIMS, TINY
from ...spec.operands import cdiv
from ..addressing import spread_rows
from ..launch import launch

DIMS, SMALLEST, BINS = tl.constexpr(PLAN_DIMS), tl.constexpr(TINY), tl.constexpr(128)
LARGE, SMALL = (1024, 512, 8), (128, 128, 1)  # tokens at a time, tokens that find the direction, and warps


def bisect(features: Tensor, order: Tensor, block: int) -> Tensor:
    batch, heads, length = order.shape
    source, target = order.clone(memory_format=torch.contiguous_format), order.new_empty(order.shape)
    bins = order.new_empty(order.shape, dtype=torch.uint8)
    for level in range((max(1, cdiv(length, block)) - 1).bit_length()):
        tile, sample, warps = LARGE if length >> level > 2 * LARGE[0] else SMALL
        launch(
            _split, batch * heads << level, features, source, target, bins, features.shape[2], length, block, level,
            TILE=tile, SAMPLE=sample, num_warps=warps, num_stages=1,
        )  # fmt: skip
        source, target = target, source
    return source


@triton.jit(do_not_specialize=["tokens", "length", "block", "level"])
def _split(Features, Source, Target, Bins, tokens, length, block, level, TILE: tl.constexpr, SAMPLE: tl.constexpr):
    batch_head = (tl.program_id(0) >> level).to(tl.int64)
    head_start, start, size = batch_head * length, 0, length
    for depth in range(level):  # the program id's low bits are the path from the tree's root to its group
        left = tl.cdiv(size, block) // 2 * block
        goes_right = tl.program_id(0) >> (level - 1 - depth) & 1
        start, size = start + goes_right * left, tl.where(goes_right == 1, size - left, left)
    left = tl.cdiv(size, block) // 2 * block
    Features += batch_head * tokens * DIMS
    Source, Target, Bins = Source + head_start + start, Target + head_start + start, Bins + head_start + start
    slots = tl.arange(0, TILE)

    y = _features_at(Features, Source, spread_rows(tl.arange(0, SAMPLE), SAMPLE, size))  # [SAMPLE, DIMS]
    mean = tl.sum(y, 0) / SAMPLE
    y -= mean[None, :]
    direction = _main_direction(y)  # [DIMS]
    spread = tl.maximum(tl.sum(tl.abs(tl.sum(y * direction[None, :], 1)), 0) / SAMPLE, SMALLEST)

    counts = tl.zeros([BINS], tl.int32)
    for offset in range(0, size, TILE):
        in_bounds = offset + slots < size
        centred = _features_at(Features, Source, tl.minimum(offset + slots, size - 1)) - mean[None, :]
        along = tl.sum(centred * direction[None, :], 1)
        # Bins are finest near the mean, and reach any value.
        place = (along / (tl.abs(along) + spread) + 1) * (BINS // 2)
        bins = tl.where(in_bounds & (place >= 0) & (place < BINS), place, BINS - 1).to(tl.int32)
        tl.store(Bins + offset + slots, bins.to(tl.uint8), in_bounds)
        counts += tl.histogram(bins, BINS)
    wholly_left = tl.cumsum(counts, 0) < left
    cut = tl.sum(wholly_left.to(tl.int32), 0)
    ties_left = left - tl.sum(tl.where(wholly_left, counts, 0), 0)

    tl.debug_barrier()
    lower_seen, ties_seen = 0, 0
    for offset in range(0, size, TILE):
        in_bounds = offset + slots < size
        bins = tl.load(Bins + offset + slots, in_bounds, other=BINS).to(tl.int32)
        kinds = tl.where(bins < cut, 1, tl.where(bins == cut, 1 << 16, 0))  # two counts in one sum
        before, all_of_them = tl.cumsum(kinds, 0) - kinds, tl.sum(kinds, 0)
        ties_before = ties_seen + (before >> 16)
        left_before = lower_seen + (before & 0xFFFF) + tl.minimum(ties_before, ties_left)
        to_left = (bins < cut) | ((bins == cut) & (ties_before < ties_left))
        places = tl.where(to_left, left_before, left + offset + slots - left_before)
        tl.store(Target + places, tl.load(Source + offset + slots, in_bounds), in_bounds)
        lower_seen, ties_seen = lower_seen + (all_of_them & 0xFFFF), ties_seen + (all_of_them >> 16)


@triton.jit
def _features_at(Features, Source, slots):
    tokens = tl.load(Source + slots)
    return tl.load(Features + tokens[:, None] * DIMS + tl.arange(0, DIMS)[None, :]).to(tl.float32)


@triton.jit
def _main_direction(y):
    """Power iteration by repeated squaring, which leaves the first principal component in every column."""
    dims = tl.arange(0, DIMS)
    on_diagonal = dims[:, None] == dims[None, :]
    covariance = tl.dot(y.T, y)
    for _ in tl.static_range(3):
        covariance /= tl.maximum(tl.max(tl.max(tl.abs(covariance), 1), 0), SMALLEST)
        covariance = tl.dot(covariance, covariance)
    strongest = tl.argmax(tl.sum(tl.where(on_diagonal & (covariance > 0), covariance, 0.0), 1), 0)
    return tl.sum(tl.where(dims[:, None] == strongest, covariance, 0.0), 0)
