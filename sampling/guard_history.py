"""What the guard learns at one step for the next: each head's density, so that a second try is rare, and its rounding.

Conditions share a plan, but each has its own history. It is kept for each item of the batch, so it is the same whether
or not the conditions are batched.
"""

from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..kernels.spec.call import Call

ROUNDING_LIFETIME = 4  # calls that one 16-bit check of the rounding serves


class Kept(NamedTuple):
    history: Tensor  # as in `SparseStats`
    calls: int


class GuardHistory:
    """Lives for one run. Each key stands for an equal share of a call's batch."""

    def __init__(self) -> None:
        self._kept: dict[Hashable, Kept] = {}

    def continued(self, call: Call, keys: Sequence[Hashable]) -> Call:
        found = [self._kept.get(key) for key in keys]
        known = next(filter(None, found), None)
        if known is None:
            return call
        # A condition may join the batch at a later step. Zeros are the history of a first call.
        shares = [kept or Kept(torch.zeros_like(known.history), 0) for kept in found]
        history = known.history if len(shares) == 1 else torch.cat([kept.history for kept in shares])
        return replace(call, history=history, reuse_rounding=all(kept.calls % ROUNDING_LIFETIME for kept in shares))

    def keep(self, keys: Sequence[Hashable], history: Tensor) -> None:
        for key, part in zip(keys, history.clone().chunk(len(keys)), strict=True):
            self._kept[key] = Kept(part, 1 + (self._kept[key].calls if key in self._kept else 0))

    def clear(self) -> None:
        self._kept.clear()
