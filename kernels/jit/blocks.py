"""Work on tables of query blocks by key blocks."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..operands import Lookup, blocks_in

TILE, STEP, CHUNK = tl.constexpr(64), tl.constexpr(32), tl.constexpr(256)


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """cuBLAS picks its order of summing by the batch size, and a changed last bit can change the blocks kept."""
    (batch, heads, rows, head_dim), columns = a.shape, b.shape[2]
    out = a.new_empty(batch, heads, rows, columns)
    tiles = blocks_in(rows, TILE.value) * blocks_in(columns, TILE.value)
    _block_products[(batch * heads * tiles,)](a, b, out, heads // b.shape[1], rows, columns, head_dim, num_stages=1)
    return out


def select(ranks: Tensor, thresholds: Tensor, width: int) -> Lookup:
    lookup = Lookup(ranks.new_empty(*ranks.shape[:3], width), torch.empty_like(thresholds))
    _select[(thresholds.numel(),)](ranks.contiguous(), thresholds, *lookup, ranks.shape[3], width, num_warps=1)
    return lookup


@triton.jit(do_not_specialize=["sharing", "rows", "columns"])
def _block_products(A, B, Out, sharing, rows, columns, HEAD_DIM: tl.constexpr):
    across, down = tl.cdiv(columns, TILE), tl.cdiv(rows, TILE)
    pair = (tl.program_id(0) // across // down).to(tl.int64)
    row = (tl.program_id(0) // across % down * TILE + tl.arange(0, TILE))[:, None]
    column = (tl.program_id(0) % across * TILE + tl.arange(0, TILE))[None, :]
    acc = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, HEAD_DIM, STEP):
        channel = first + tl.arange(0, STEP)
        a_places = (pair * rows + row) * HEAD_DIM + channel[None, :]
        b_places = (pair // sharing * columns + column) * HEAD_DIM + channel[:, None]
        a = tl.load(A + a_places, (row < rows) & (channel < HEAD_DIM)[None, :], other=0.0)
        b = tl.load(B + b_places, (column < columns) & (channel < HEAD_DIM)[:, None], other=0.0)
        acc = tl.dot(a, b, acc, input_precision="tf32x3")
    tl.store(Out + (pair * rows + row) * columns + column, acc, (row < rows) & (column < columns))


@triton.jit(do_not_specialize=["key_blocks", "width"])
def _select(Ranks, Thresholds, Blocks, Counts, key_blocks, width):
    row = tl.program_id(0).to(tl.int64)
    threshold = tl.load(Thresholds + row)
    count = 0
    for first in range(0, key_blocks, CHUNK):
        blocks = first + tl.arange(0, CHUNK)
        real = blocks < key_blocks
        kept = real & (tl.load(Ranks + row * key_blocks + blocks, real, other=0) < threshold)
        tl.store(Blocks + row * width + count + tl.cumsum(kept.to(tl.int32), 0) - 1, blocks, kept)
        count += tl.sum(kept.to(tl.int32), 0)
    tl.store(Counts + row, count)
