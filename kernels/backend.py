"""The operations exist twice, with the same names and arguments: as Triton kernels, and as their torch twins."""

import contextlib
from types import ModuleType
from typing import Any

import torch

from . import twins
from .call import Call
from .support import uses_triton

Backend = ModuleType  # `jit` or `twins`


def backend_for(call: Call) -> Backend:
    if not uses_triton(call):
        return twins
    from . import jit

    return jit


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whatever the tensors'. The twins must not run under autocast."""
    return torch.cuda.device(device) if device.type == "cuda" else torch.autocast("cpu", enabled=False)
