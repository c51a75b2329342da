"""Splits a call into groups of heads that run one after another, so that scratch memory stays bounded."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .operands import blocks_in


class Group(NamedTuple):
    batch: slice
    heads: slice
    kv_heads: slice

    def of_q(self, x: Tensor) -> Tensor:
        """This group's part of a tensor that starts (batch, heads), or (batch, 1) for all heads alike."""
        return x[self.batch] if x.shape[1] == 1 else x[self.batch, self.heads]

    def of_kv(self, x: Tensor) -> Tensor:
        return x[self.batch, self.kv_heads]


def head_groups(q: Tensor, k: Tensor, fitting: int, *, unshared: bool = False) -> Iterator[Group]:
    """Groups of at most `fitting` k/v heads, and at least one. With `unshared`, no k/v head serves two heads."""
    batch, heads, kv_heads = q.shape[0], q.shape[1], k.shape[1]
    sharing = heads // kv_heads
    if unshared and sharing > 1:
        for head in range(heads):
            yield Group(slice(0, batch), slice(head, head + 1), slice(head // sharing, head // sharing + 1))
    elif fitting >= kv_heads:
        for items in _even_slices(batch, fitting // kv_heads):
            yield Group(items, slice(0, heads), slice(0, kv_heads))
    else:
        for item in range(batch):
            for part in _even_slices(kv_heads, max(1, fitting)):
                yield Group(slice(item, item + 1), slice(part.start * sharing, part.stop * sharing), part)


def _even_slices(total: int, most: int) -> Iterator[slice]:
    size = blocks_in(total, blocks_in(total, most))
    return (slice(start, min(total, start + size)) for start in range(0, total, size))
