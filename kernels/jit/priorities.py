"""Finds a row's highest scores without sorting: they become distinct integers, and a cutoff is built bit by bit."""

import triton
import triton.language as tl

CHUNK = tl.constexpr(512)
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


@triton.jit
def load_priorities(Scores, blocks, key_blocks, index_mask):
    """Integers in the order that `Ranking` defines. `Scores` points at a row, or at one for each of `blocks`."""
    scores = tl.load(Scores + blocks, blocks < key_blocks, other=0.0)
    bits = scores.to(tl.int32, bitcast=True)
    priorities = ((bits ^ (bits >> 31 & HIGHEST)) | index_mask) - blocks
    return tl.where(blocks < key_blocks, tl.where(scores == float("inf"), HIGHEST, priorities), LOWEST)


@triton.jit
def count_at(level, count, key_blocks):
    """As `guard_counts`."""
    for _ in range(level):
        count = tl.minimum(key_blocks, (3 * count + 1) // 2)
    return count


@triton.jit
def find_cutoff(Scores, count, key_blocks, index_mask):
    """An integer that exactly `count` of the row's priorities reach, or else only the infinite scores."""
    held = load_priorities(Scores, tl.arange(0, CHUNK), key_blocks, index_mask)
    cutoff, bit = tl.full([], LOWEST, tl.int32), tl.full([], LOWEST, tl.int32)
    reached = -1
    while (bit != 0) & (reached != count):
        trial = cutoff ^ bit
        reach = (held >= trial).to(tl.int32)
        for first in range(CHUNK, key_blocks, CHUNK):
            reach += (load_priorities(Scores, first + tl.arange(0, CHUNK), key_blocks, index_mask) >= trial).to(
                tl.int32
            )
        reached = tl.sum(reach, 0)
        cutoff = tl.where(reached >= count, trial, cutoff)
        bit = bit >> 1 & ~bit
    return cutoff
