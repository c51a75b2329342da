"""Compiles all of a call's kernels at once. One after another, a clustered call's twenty take over half a minute."""

from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .backend import on_device
from .call import Call
from .frames import release_frames
from .sparsity import Plan

_rehearsed: set[Hashable] = set()


def rehearse_once(work: Callable[[Call], object], call: Call, kind: Hashable) -> None:
    """Only a sparse call has enough kernels to gain. If this fails, the call meets the fault for itself."""
    if call.request is not None and call.q.is_cuda and (work, kind) not in _rehearsed:
        try:
            rehearse(work, call)
        except Exception as error:
            release_frames(error)
        _rehearsed.add((work, kind))


def rehearse(work: Callable[[Call], object], call: Call) -> None:
    """Runs `work` on tensors that have no memory, so that its launches tell which kernels it needs."""
    from .jit.ahead import compiling_only

    fields = {name: _hollow(value) for name, value in vars(call).items()}
    with on_device(call.q.device), compiling_only(call.q.device):
        work(replace(call, **fields))


def _hollow(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, Plan):
        return value.to("meta")
    return tuple(map(_hollow, value)) if type(value) is tuple else value
