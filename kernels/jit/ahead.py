"""Turns launches into compiles that run side by side."""

import contextlib
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import torch
import triton

from ..ladder import Hardware, hardware_of

MOST_THREADS = 8


class Rehearsal(NamedTuple):
    hardware: Hardware
    kernels: list  # compiled, or on their way


current: ContextVar[Rehearsal | None] = ContextVar("rehearsal", default=None)


@contextlib.contextmanager
def compiling_only(device: torch.device) -> Iterator[None]:
    """Each launch only starts its kernel's compile for this device. Leaving waits for all, and ignores failures."""
    rehearsal = Rehearsal(hardware_of(device), [])
    token = current.set(rehearsal)
    try:
        with ThreadPoolExecutor(min(MOST_THREADS, os.cpu_count() or 1)) as pool:
            with triton.AsyncCompileMode(pool, ignore_errors=True):
                yield
            for kernel in {id(kernel): kernel for kernel in rehearsal.kernels}.values():
                pool.submit(_build_stub, kernel)
    finally:
        current.reset(token)


def _build_stub(kernel) -> None:
    """Triton 3.6 calls each kernel through a C function of its own, which it builds once and keeps on disk."""
    if isinstance(kernel, triton.FutureKernel):
        compiled = kernel.result()
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)
