"""Each operation exists twice, with the same name and arguments: in Triton, and as a PyTorch reference."""

import contextlib
import traceback
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from .. import reference
from ..device.support import uses_triton
from ..spec.call import Call, Execution
from ..spec.kernel_config import KernelConfig
from ..spec.operands import ChannelStats, KeyMoments, Keys, Lookup, Marks, QueryMoments, Start, Tail
from ..spec.precision import Quantized


class KernelSet(Protocol):
    """The packages `jit` and `reference`. The docstrings in `reference` say what each operation computes."""

    channel_stats: Callable[..., ChannelStats]
    query_moments: Callable[..., QueryMoments]
    start_heads: Callable[..., Start]
    pack: Callable[..., tuple[Keys, KeyMoments]]
    make_tail: Callable[..., Tail]
    mark_keys: Callable[..., Marks]
    block_products: Callable[..., Tensor]
    select: Callable[..., Lookup]
    attend: Callable[..., KernelConfig | None]
    join_dense: Callable[..., None]
    draw_rows: Callable[..., tuple[Tensor, Tensor]]
    judge: Callable[..., None]
    restore_non_finite: Callable[..., None]
    leverage: Callable[..., Tensor]
    pca_basis: Callable[..., tuple[Tensor, Tensor]]
    project: Callable[..., Tensor]
    bisect: Callable[..., Tensor]
    refine: Callable[..., Tensor]
    quantize: Callable[..., Quantized]
    replayed: Callable[..., Any]


class Cancelled(BaseException):
    """Not an Exception, so that nothing takes it for a failure."""


class _Cancellable:
    """Checks for a cancel before each operation, as one may compile for seconds."""

    def __init__(self, backend: KernelSet, cancelled: Callable[[], bool]) -> None:
        self._backend, self._cancelled = backend, cancelled

    def __getattr__(self, name: str) -> Any:
        if self._cancelled():
            raise Cancelled
        return getattr(self._backend, name)


def backend_for(call: Call, execution: Execution) -> KernelSet:
    backend: Any = reference
    if uses_triton(call) and not execution.reference:
        from .. import jit

        backend = jit
    return backend if execution.cancelled is None else _Cancellable(backend, execution.cancelled)


def on_device(device: torch.device) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, whatever the tensors'. The reference must not run under autocast."""
    return torch.cuda.device(device) if device.type == "cuda" else torch.autocast("cpu", enabled=False)


def release_frames(error: BaseException | None) -> None:
    """Free a failed call's workspace now, before the next try needs the memory.

    A traceback holds each frame's tensors, and an exception outlives its `except` block if a retry loop or a cache has
    kept it. The exceptions that led to this one hold frames too.
    """
    if error is not None and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        release_frames(error.__cause__)
        release_frames(error.__context__)
