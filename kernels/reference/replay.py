"""PyTorch has no launches to record."""

from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def replayed(work: Callable[..., T], backend: object, *arguments: Any) -> T:
    return work(backend, *arguments)
