"""Turns launches into compiles that run side by side."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import torch
import triton

from ..ladder import Hardware, hardware_of

MOST_THREADS = 8


class Rehearsal(NamedTuple):
    hardware: Hardware
    kernels: list[tuple[triton.JITFunction, object]]  # each with what it is compiled to, or the promise of that


current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


class _Pool(ThreadPoolExecutor):
    """Once `cancelled`, a job that has not begun fails at once."""

    def __init__(self, cancelled: Callable[[], bool]) -> None:
        super().__init__(min(MOST_THREADS, os.cpu_count() or 1))
        self._cancelled = cancelled

    def submit(self, job, *arguments) -> Future:
        def unless_cancelled():
            if self._cancelled():
                raise InterruptedError
            return job(*arguments)

        return super().submit(unless_cancelled)


@contextlib.contextmanager
def compiling_only(device: torch.device, cancelled: Callable[[], bool]) -> Iterator[None]:
    """Each launch only starts its kernel's compile for this device. Leaving waits for all, and ignores failures."""
    rehearsal, pool = Rehearsal(hardware_of(device), []), _Pool(cancelled)
    token = current.set(rehearsal)
    try:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
        for compiled in {id(compiled): compiled for _, compiled in rehearsal.kernels}.values():
            pool.submit(_build_stub, compiled)
        pool.shutdown()
    finally:
        current.reset(token)
        for kernel in {kernel for kernel, _ in rehearsal.kernels}:
            _forget_unfinished(kernel)
        pool.shutdown(cancel_futures=True)


def _build_stub(kernel) -> None:
    """Triton 3.6 calls each kernel through a C function of its own, which it builds once and keeps on disk."""
    if isinstance(kernel, triton.FutureKernel):
        compiled = kernel.result()
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _forget_unfinished(kernel: triton.JITFunction) -> None:
    """Triton 3.8 keeps a failed compile's promise among the compiled kernels, and would raise it at every launch."""
    for compiled, *_ in kernel.device_caches.values():
        for key, kept in list(compiled.items()):
            if isinstance(kept, triton.FutureKernel) and kept.kernel is None:
                del compiled[key]
