"""Compiles all of a call's kernels at once. One after another, a clustered call's two dozen take half a minute."""

import contextvars
import logging
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ..device.support import triton_is_before
from ..spec.call import Call, Execution, empty_stats
from ..spec.sparsity import Plan
from .backend import Cancelled, on_device, release_frames

Work = Callable[[Call, Execution], object]
_precompiled: set[Hashable] = set()


def precompile_once(work: Work, call: Call, execution: Execution, kind: Hashable) -> None:
    """Only a sparse call has enough kernels to gain. A failure here is ignored, as the real call will report it."""
    key = work, kind, call.k.shape[2].bit_length()  # planning a longer call takes one more kernel
    # Before 3.6, Triton cannot compile in a pool and ignore failures, so kernels compile as they are launched.
    if call.sparsity is not None and call.q.is_cuda and key not in _precompiled and not triton_is_before(3, 6):
        try:
            # In a context of its own: after Ctrl-C, Triton 3.6 would send every later compile to the closed pool.
            contextvars.copy_context().run(precompile, work, call, execution)
        except Exception as error:
            logging.getLogger("winnow").debug("Winnow could not precompile:\n%s", traceback.format_exc())
            release_frames(error)
        _precompiled.add(key)


def precompile(work: Work, call: Call, execution: Execution) -> None:
    """Runs `work` on meta tensors, and compiles each kernel that it would launch, at this step or a later one."""
    from ..jit.launch import compiling_only

    calls = [replace(call, **{name: _to_meta(value) for name, value in vars(call).items()})]
    if call.is_audited:
        history = empty_stats(calls[0].q, True).history
        calls += [replace(calls[0], history=history, reuse_rounding=reuses) for reuses in (False, True)]
    cancelled = execution.cancelled or (lambda: False)
    with on_device(call.q.device), compiling_only(cancelled):
        for at_some_step in calls:
            work(at_some_step, execution)
    if cancelled():
        raise Cancelled


def _to_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    if isinstance(value, Plan):
        return value.to("meta")
    return tuple(map(_to_meta, value)) if type(value) is tuple else value
