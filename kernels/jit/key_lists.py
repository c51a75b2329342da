"""Turns a query block's marks, a bit for each key, into the list of keys that the main loop gathers.

Each place in the list finds its own key: a binary search of the running counts finds the word, and a second one the
bit. So the writes are contiguous, and any stretch of the list can be made alone. A list of any length then needs only
a small window of memory.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..spec.constants import LIST_WINDOW
from ..spec.operands import cdiv
from .kv import key_scales

WINDOW, STEP = tl.constexpr(LIST_WINDOW), tl.constexpr(512)


class Listing(NamedTuple):
    """A list of `count` keys: the `marked` ones, and then those from `rest` on."""

    List: Any  # a window of it
    Words: Any
    words: Any
    Before: Any  # for each word, the marks before it
    marked: Any
    rest: Any
    count: Any


def workspace_size(candidates: int) -> int:
    """In int32, for each query block: the window, then the running counts."""
    return cdiv(candidates, 32 * 32) * 32 + WINDOW.value


@triton.jit
def start_listing(Marks, Workspace, job, keeps_all, candidates, length, form):
    """Counts a block's marks. The keys after the candidates are always kept."""
    TILES: tl.constexpr = form.BLOCK_Q // form.TILE_Q  # they share the block's workspace
    Workspace += tl.program_id(0).to(tl.int64) // TILES * (tl.cdiv(candidates, 32 * 32) * 32 + WINDOW)
    Words = Marks + job.index * (candidates // 32)
    words, marked = tl.where(keeps_all, 0, candidates // 32), 0
    for first in range(0, words, 2 * STEP):
        index = first + tl.arange(0, 2 * STEP)
        ones = _ones(tl.load(Words + index, index < words, other=0))
        tl.store(Workspace + WINDOW + index, marked + tl.cumsum(ones, 0) - ones, index < words)
        marked += tl.sum(ones, 0)
    size = tl.cdiv(length, 128 * job.parts) * 128
    rest = 32 * words + job.part * size
    count = marked + tl.minimum(length, (job.part + 1) * size) - rest
    List = Workspace + job.tile % TILES * (WINDOW // TILES)
    return Listing(List, Words, words, Workspace + WINDOW, marked, rest, count)


@triton.jit
def list_keys(listing, first, stop, kv, at):
    """Writes places `first` to `stop` into the window, as `kv` lists keys. The hidden last key pads the list."""
    tl.debug_barrier()
    for start in range(first, stop, STEP):
        places = start + tl.arange(0, STEP)
        keys = tl.minimum(places - listing.marked + listing.rest, at.length - 1)
        if start < listing.marked:
            word, size = tl.zeros([STEP], tl.int32), listing.words
            while size > 1:
                middle = word + size // 2
                word, size = tl.where(tl.load(listing.Before + middle) <= places, middle, word), size - size // 2
            bit = _nth_one(tl.load(listing.Words + word), places - tl.load(listing.Before + word))
            keys = tl.where(places < listing.marked, 32 * word + bit, keys)
        if kv.KScale is not None:
            keys = key_scales(kv, at, keys, STEP).to(tl.int32, bitcast=True)
        tl.store(listing.List + places - first, keys, places < tl.cdiv(stop, 128) * 128)
    tl.debug_barrier()


@triton.jit
def _nth_one(bits, rank):
    """The position of the set bit that has `rank` set bits below it."""
    position = tl.zeros_like(bits)
    for level in tl.static_range(4, -1, -1):
        below = _ones(bits >> position & (1 << (1 << level)) - 1)
        position, rank = (
            tl.where(below <= rank, position + (1 << level), position),
            tl.where(below <= rank, rank - below, rank),
        )
    return position


@triton.jit
def _ones(x):
    """Population count. LLVM knows this sequence, and emits one instruction for it on any GPU."""
    x = x.to(tl.uint32)
    x -= x >> 1 & 0x55555555
    x = (x & 0x33333333) + (x >> 2 & 0x33333333)
    return (((x + (x >> 4)) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)
