"""The operations exist twice, with the same names and arguments: as Triton kernels, and as their torch twins."""

import contextlib
import traceback
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from .. import reference
from ..device.support import uses_triton
from ..spec.call import Call


class Cancelled(BaseException):
    """Not an Exception, so that nothing takes it for a failure."""


class _Cancellable:
    """Asks before each operation, as one may compile for seconds."""

    def __init__(self, operations: ModuleType, cancelled: Callable[[], bool]) -> None:
        self._operations, self._cancelled = operations, cancelled

    def __getattr__(self, name: str) -> Any:
        if self._cancelled():
            raise Cancelled
        return getattr(self._operations, name)


Backend = ModuleType | _Cancellable  # `jit` or `twins`


def backend_for(call: Call) -> Backend:
    operations: ModuleType = reference
    if uses_triton(call):
        from .. import jit

        operations = jit
    return operations if call.cancelled is None else _Cancellable(operations, call.cancelled)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whatever the tensors'. The twins must not run under autocast."""
    return torch.cuda.device(device) if device.type == "cuda" else torch.autocast("cpu", enabled=False)


def release_frames(error: BaseException | None) -> None:
    """Free a failed call's scratch now, before the next try needs the memory.

    A traceback holds each frame's tensors, and an exception outlives its `except` block if a retry loop or a cache has
    kept it. The exceptions that led to this one hold frames too.
    """
    if error is not None and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        release_frames(error.__cause__)
        release_frames(error.__context__)
