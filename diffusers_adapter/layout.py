"""The order in which attention sees a forward's tokens, on one GPU or after Ulysses has gathered them."""

from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..sampling.tokens import Grid, Kind, Span, TokenLayout

Part = tuple[Kind | None, int]  # a number of tokens; the kind is None for the picture or video that is being made


class Tokens(NamedTuple):
    """A stream is a tensor of tokens that the model joins to the others only for attention, as Flux does its text."""

    streams: list[list[Part]]
    grid: Grid | None = None  # the frames, rows and columns of the tokens whose kind is None
    caches_references: bool = False  # if so, a call may have their keys, after the first stream's, but no queries

    @property
    def length(self) -> int:
        return sum(count for stream in self.streams for _, count in stream)

    def cached_keys_at(self, q_len: int, kv_len: int) -> int | None:
        """Where the references' keys begin, if this is a main call that lacks their queries."""
        queries = sum(count for stream in self.streams for kind, count in stream if kind != "reference")
        return self.streams[0][0][1] if self.caches_references and queries == q_len < kv_len else None

    def layout(self, ranks: int) -> TokenLayout:
        """Ulysses splits each stream among the ranks, and attention sees all of one rank's tokens before the next's."""
        spans, at = [], 0
        for rank in range(ranks):
            for stream in self.streams:
                for kind, count in _shard(stream, rank, ranks):
                    if kind is not None and count:
                        spans.append(Span(at, at + count, kind))
                    at += count
        return TokenLayout(tuple(spans), self.grid)


def parallel_degrees(attention: Any) -> tuple[int, int]:
    """Among how many ranks Ulysses splits this module's heads, and ring attention its keys."""
    config = getattr(attention.processor, "_parallel_config", None)
    if config is None or config.context_parallel_config is None:
        return 1, 1
    return config.context_parallel_config.ulysses_degree, config.context_parallel_config.ring_degree


def parts_of(kinds: list[Kind | None]) -> list[Part]:
    """The runs of equal kinds, given each token's kind."""
    return [(kind, len(list(run))) for kind, run in groupby(kinds)]


def grid_of(positions: Tensor) -> Grid | None:
    """The grid that (tokens, 3) positions fill row by row, or None if they fill none."""
    frames, rows, columns = axes = [axis.unique() for axis in positions.unbind(1)]
    grid = len(frames), len(rows), len(columns)
    is_full = grid[0] * grid[1] * grid[2] == len(positions)
    return grid if is_full and torch.equal(torch.cartesian_prod(*axes), positions) else None


def longest_ascent(positions: Tensor) -> slice:
    """The longest run of (tokens, 3) positions in which each follows the one before, row by row."""
    ascends = positions.diff(dim=0).sign().float() @ torch.tensor([4.0, 2.0, 1.0], device=positions.device) > 0
    starts = [0, *((~ascends).nonzero().flatten() + 1).tolist()]
    return max(map(slice, starts, [*starts[1:], len(positions)]), key=lambda run: run.stop - run.start)


def _shard(stream: list[Part], rank: int, ranks: int) -> list[Part]:
    """One rank's part of a stream. As in `torch.tensor_split`, the first ranks take the remainder."""
    each, remainder = divmod(sum(count for _, count in stream), ranks)
    start, stop = (index * each + min(index, remainder) for index in (rank, rank + 1))
    parts, at = [], 0
    for kind, count in stream:
        parts.append((kind, max(0, min(stop, at + count) - max(start, at))))
        at += count
    return parts
