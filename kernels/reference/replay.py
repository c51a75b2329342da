"""PyTorch has no launches to cache."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

from torch import Tensor

T = TypeVar("T")


def replayed(key: Hashable, inputs: Sequence[Tensor], work: Callable[[], T]) -> T:
    return work()
