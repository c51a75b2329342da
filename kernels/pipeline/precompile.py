"""Compiles all of a call's kernels at once. One after another, a clustered call's twenty take over half a minute."""

import contextvars
import logging
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..spec.call import Call
from ..spec.sparsity import Plan
from .backend import Cancelled, on_device, release_frames

_rehearsed: set[Hashable] = set()


def rehearse_once(work: Callable[[Call], object], call: Call, kind: Hashable) -> None:
    """Only a sparse call has enough kernels to gain. If this fails, the call meets the fault for itself."""
    if call.request is not None and call.q.is_cuda and (work, kind) not in _rehearsed:
        try:
            # In a context of its own: after Ctrl-C, Triton 3.6 would send every later compile to the closed pool.
            contextvars.copy_context().run(rehearse, work, call)
        except Exception as error:
            logging.getLogger("winnow").debug("Winnow could not compile ahead:\n%s", traceback.format_exc())
            release_frames(error)
        _rehearsed.add((work, kind))


def rehearse(work: Callable[[Call], object], call: Call) -> None:
    """Runs `work` on tensors that have no memory, so that its launches tell which kernels it needs."""
    from ..jit.launch import compiling_only

    fields = {name: _hollow(value) for name, value in vars(call).items()}
    cancelled = call.cancelled or (lambda: False)
    with on_device(call.q.device), compiling_only(call.q.device, cancelled):
        work(replace(call, **fields))
    if cancelled():
        raise Cancelled


def _hollow(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, Plan):
        return value.to("meta")
    return tuple(map(_hollow, value)) if type(value) is tuple else value
