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
        found = [self._kept[key] for key in keys if key in self._kept]
        if not keys or len(found) < len(keys):
            return call
        history = found[0].history if len(found) == 1 else torch.cat([kept.history for kept in found])
        return replace(call, history=history, reuse_rounding=all(kept.calls % ROUNDING_LIFETIME for kept in found))

    def keep(self, keys: Sequence[Hashable], history: Tensor) -> None:
        for key, part in zip(keys, history.clone().chunk(len(keys)), strict=True):
            self._kept[key] = Kept(part, 1 + (self._kept[key].calls if key in self._kept else 0))

    def clear(self) -> None:
        self._kept.clear()
