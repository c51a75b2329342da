"""The operations exist twice, with the same names and arguments: as Triton kernels, and as their torch twins."""

import contextlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from . import twins
from .call import Call
from .support import uses_triton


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
    operations: ModuleType = twins
    if uses_triton(call):
        from . import jit

        operations = jit
    return operations if call.cancelled is None else _Cancellable(operations, call.cancelled)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whatever the tensors'. The twins must not run under autocast."""
    return torch.cuda.device(device) if device.type == "cuda" else torch.autocast("cpu", enabled=False)
