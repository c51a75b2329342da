"""Keeps the key blocks nearest in (frame, row, column), and the first frame's, which many heads use as an anchor.

The idea is that of Sliding Tile Attention and Sparse VideoGen. Here blocks are runs of tokens in their own order, so
no block size has to divide the grid.
"""

import functools
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ...spec.layout import for_heads
from ...spec.operands import Operands, cdiv
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..inputs import ChunkInputs
from ..pack import Packing
from .blocks import highest_blocks

FAR = 2**24  # the place of a box that holds no token
ANCHOR = -0.5  # the first frame's score: after the blocks that overlap the queries, before their neighbours


def count(sparsity: SparsityConfig, kv_len: int) -> int:
    return max(1, round(sparsity.density * cdiv(kv_len, sparsity.block_size[1])))


def choices(backend: KernelSet, inputs: ChunkInputs, packing: Packing) -> Iterator[Operands]:
    return highest_blocks(backend, packing.operands, inputs.scores)


def scores(sparsity: SparsityConfig, inputs: ChunkInputs) -> Tensor:
    """Minus the squared gap between two blocks. A hidden block comes last."""
    assert inputs.tables is not None
    q, bias, block = inputs.q, inputs.bias, sparsity.block_size[1]
    nearness = _nearness(sparsity, q.shape[2], count(sparsity, q.shape[2])).to(q.device, non_blocking=True)
    nearness = nearness[inputs.tables.sparse_order][None, None]
    if bias is None:
        return nearness
    hidden = bias.unflatten(2, (-1, block)).amax(3)[:, :, None, : nearness.shape[3]] == -math.inf
    return nearness.where(~for_heads(hidden, q.shape[1]), -math.inf).contiguous()


@functools.lru_cache(maxsize=4)  # in host memory, so that nothing of ours stays on the GPU
def _nearness(sparsity: SparsityConfig, length: int, count: int) -> Tensor:
    """Float32 (query blocks, key blocks)."""
    grid = sparsity.grid or (1, 1, length)
    on_grid = torch.ones(length, dtype=torch.bool, device="cpu")
    for start, stop in sparsity.protected if math.prod(grid) < length else ():
        on_grid[start:stop] = False
    tokens = on_grid.nonzero()[:, 0]
    places = torch.stack(torch.unravel_index(on_grid.cumsum(0)[tokens] - 1, grid), 1).float()
    queries, keys = (_boxes(places, tokens // block, cdiv(length, block)) for block in sparsity.block_size)
    nearness = -torch.stack([_squared_gaps(a, b) for a in queries for b in keys]).amin(0)
    if grid[0] > 1:  # with few frames, the first one would crowd out the neighbours: it gets half the blocks at most
        start, last = (int(tokens[token]) // sparsity.block_size[1] for token in (0, grid[1] * grid[2] - 1))
        first = nearness[:, start : last + 1]
        nearest = first.argsort(dim=1, descending=True, stable=True)[:, : count // 2]
        first.scatter_(1, nearest, first.gather(1, nearest).clamp_min(ANCHOR))
    return nearness


def _boxes(places: Tensor, blocks: Tensor, count: int) -> list[tuple[Tensor, Tensor]]:
    """The corners of two boxes for each block: around its tokens in the frame where it starts, and around the rest."""

    def box(members: Tensor) -> tuple[Tensor, Tensor]:
        index, empty = blocks[members, None].expand(-1, 3), places.new_full((count, 3), FAR)
        corner = functools.partial(empty.scatter_reduce, 0, index, places[members], include_self=False)
        return corner("amin"), corner("amax")

    starts_in = box(blocks >= 0)[0][blocks, 0]
    return [box(places[:, 0] == starts_in), box(places[:, 0] > starts_in)]


def _squared_gaps(a: tuple[Tensor, Tensor], b: tuple[Tensor, Tensor]) -> Tensor:
    total = a[0].new_zeros(len(a[0]), len(b[0]))
    for axis in range(3):
        (a_low, a_high), (b_low, b_high) = ([corner[:, axis] for corner in box] for box in (a, b))
        total += torch.maximum(a_low[:, None] - b_high, b_low - a_high[:, None]).clamp_min(0).square()
    return total.masked_fill_(a[0][:, :1] == FAR, float(FAR) ** 2)  # or two empty boxes would seem to touch
