"""Lets pairs of near query blocks trade tokens, a round of pairs to each launch. `reference.refine` says which."""

import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import PAIRINGS, QUERY_BLOCK, REFINING_PASSES
from ...spec.operands import cdiv
from ..launch import launch
from ..products import rounded
from ..replay import replayed
from .bisect import BINS, DIMS, bins_of, features_of, median_bin, partition

CLASSES, BLOCK, TILE = tl.constexpr(PAIRINGS), tl.constexpr(QUERY_BLOCK), tl.constexpr(64)


def refine(features: Tensor, order: Tensor) -> Tensor:
    order = order.clone()
    replayed(_trade_in_rounds, None, features, order)
    return order


def _trade_in_rounds(_, features, order):
    (batch, heads, length), blocks = order.shape, order.shape[2] // QUERY_BLOCK
    means = features.new_empty(batch, heads, blocks, DIMS.value)
    nearest = order.new_empty(batch, heads, blocks, PAIRINGS)
    shared, jobs = (features, order, means, features.shape[2], length, blocks), cdiv(blocks, PAIRINGS) * PAIRINGS // 2
    for _ in range(REFINING_PASSES * (blocks > 1)):
        launch(_block_means, batch * heads * blocks, *shared, num_warps=1)
        launch(_nearest, batch * heads * cdiv(blocks, TILE.value), means, nearest, blocks)
        for this_round in range(1, PAIRINGS):
            launch(_trade, batch * heads * jobs, *shared, nearest, jobs, this_round, num_warps=1)


@triton.jit(do_not_specialize=["tokens", "length", "blocks"])
def _block_means(Features, Order, Means, tokens, length, blocks):
    index = tl.program_id(0).to(tl.int64)
    batch_head, slots = index // blocks, index % blocks * BLOCK + tl.arange(0, BLOCK)
    y = features_of(Features + batch_head * tokens * DIMS, tl.load(Order + batch_head * length + slots))
    tl.store(Means + index * DIMS + tl.arange(0, DIMS), rounded(tl.sum(y, 0) / BLOCK, tl.int8))


@triton.jit(do_not_specialize=["blocks"])
def _nearest(Means, Nearest, blocks):
    """For each block and each remainder modulo CLASSES, the nearest other block whose number has it, or -1."""
    batch_head, tile = tl.program_id(0) // tl.cdiv(blocks, TILE), tl.program_id(0) % tl.cdiv(blocks, TILE)
    Means += batch_head.to(tl.int64) * blocks * DIMS + tl.arange(0, DIMS)[None, :]
    own, remainders = tile * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, CLASSES)
    means = tl.load(Means + own * DIMS, own < blocks, other=0)
    least, nearest = tl.full([TILE, CLASSES], 2**30, tl.int32), tl.full([TILE, CLASSES], -1, tl.int32)
    for first in range(0, blocks, CLASSES):
        others = first + remainders
        theirs = tl.load(Means + others[:, None] * DIMS, (others < blocks)[:, None], other=0)
        norms = tl.sum(theirs.to(tl.int32) * theirs.to(tl.int32), 1)
        distance = norms[None, :] - 2 * tl.dot(means, theirs.T, out_dtype=tl.int32)  # squared, less the own norm
        is_nearer = (distance < least) & (others[None, :] != own) & (others < blocks)[None, :]
        least, nearest = tl.where(is_nearer, distance, least), tl.where(is_nearer, others[None, :], nearest)
    tl.store(Nearest + (batch_head.to(tl.int64) * blocks + own) * CLASSES + remainders[None, :], nearest, own < blocks)


@triton.jit(do_not_specialize=["tokens", "length", "blocks", "jobs", "this_round"])
def _trade(Features, Order, Means, tokens, length, blocks, Nearest, jobs, this_round):
    """The numbers of a pair's blocks differ in the round's lowest bit. A program takes a block that has 0 there."""
    batch_head, job = (tl.program_id(0) // jobs).to(tl.int64), tl.program_id(0) % jobs
    own, first_block = 2 * job - job % (this_round & -this_round), batch_head * blocks
    other = tl.load(Nearest + (first_block + own) * CLASSES + (own ^ this_round) % CLASSES, own < blocks, other=-1)
    if tl.load(Nearest + (first_block + other) * CLASSES + own % CLASSES, other >= 0, other=-1) == own:
        Order, slots = Order + batch_head * length, tl.arange(0, 2 * BLOCK)
        pair = tl.load(Order + tl.where(slots < BLOCK, own, other) * BLOCK + slots % BLOCK)
        along = tl.zeros([2 * BLOCK], tl.int32)
        for first in tl.static_range(0, DIMS, 16):  # a thread loads 16 bytes, so that no sum is across threads
            dims = first + tl.arange(0, 16)
            own_mean = tl.load(Means + (first_block + own) * DIMS + dims).to(tl.int32)
            direction = tl.load(Means + (first_block + other) * DIMS + dims).to(tl.int32) - own_mean
            y = tl.load(Features + batch_head * tokens * DIMS + (pair[:, None] * DIMS + dims[None, :])).to(tl.int32)
            along += tl.sum(y * direction[None, :], 1)
        distance = (along - tl.sum(along, 0) // (2 * BLOCK)).to(tl.float32)
        bins = bins_of(distance, tl.sum(tl.abs(distance), 0) / (2 * BLOCK) + 1)
        left = tl.full([], BLOCK, tl.int32)
        cut, ties_left = median_bin(tl.histogram(bins, BINS), left)
        places = partition(bins, 0, cut, left, ties_left, 0, 0)[0]
        tl.debug_barrier()
        tl.store(Order + tl.where(places < BLOCK, own, other) * BLOCK + places % BLOCK, pair)
