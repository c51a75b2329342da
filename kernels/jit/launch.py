"""Launches kernels, and those that walk keys on the best rung of their ladder. In a rehearsal, it only compiles."""

import contextlib
import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from ..device.ladder import Hardware, Shape, Work, climb, hardware_of, loads_with_tma, rungs
from ..spec.kernel_config import Rung
from ..spec.operands import Operands

Arguments = Callable[[Rung, bool], tuple[int, tuple]]  # given a rung and whether to use TMA: programs, arguments


def launcher(kernel: JITFunction, programs: int) -> Callable[..., object]:
    """As kernel[(programs,)]."""
    if (rehearsal := current.get()) is None:
        return kernel[(programs,)]

    def compile_only(*values, **options) -> None:
        rehearsal.kernels.append((kernel, kernel.run(*values, grid=None, warmup=True, **options)))

    return compile_only


def launch_on_ladder(kernel: JITFunction, operands: Operands, arguments: Arguments, work: Work) -> Rung:
    q, v = operands.q.values, operands.keys.v.values
    rehearsal = current.get()
    hardware = hardware_of(q.device) if rehearsal is None else rehearsal.hardware
    tma = loads_with_tma(hardware, operands.keys.k.values.dtype)

    def start(rung: Rung, compile_only: bool) -> object:
        programs, values = arguments(rung, tma)
        options = {"num_warps": rung.warps, "num_stages": rung.stages, "maxnreg": rung.registers}
        return kernel.run(*values, grid=(programs,), warmup=compile_only, **options)

    def shared_bytes(rung: Rung) -> int:
        compiled = start(rung, compile_only=True)
        return 0 if compiled is None else compiled.metadata.shared  # the interpreter compiles nothing

    def launch(rung: Rung) -> bool:
        try:
            start(rung, compile_only=False)
        except OutOfResources:
            return False
        return True

    lookup, tail, bias = (part is not None for part in (operands.lookup, operands.extra, operands.keys.bias))
    shape = Shape(operands.block_size, v.shape[3], q.element_size(), v.element_size(), lookup, work, tail)
    if rehearsal is not None:  # the first rung nearly always fits
        first = rungs(hardware, shape)[0]
        rehearsal.kernels.append((kernel, start(first, compile_only=True)))
        return first
    variant = q.dtype, v.dtype, operands.causal, bias, operands.normalize, operands.keys.k.scaled_by_row
    return climb(q.device, shape, variant, shared_bytes, launch)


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
