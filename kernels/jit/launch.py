"""Launches kernels. Those that loop over keys take their config from the ladder. `compiling_only` precompiles."""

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

from ..device.ladder import Hardware, Shape, Work, configs, hardware_of, launch_first_fit, loads_with_tma
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands

MOST_THREADS = 8


class Launch(NamedTuple):
    programs: int
    arguments: tuple
    constexprs: dict

    @classmethod
    def of(cls, programs: int, *arguments, **constexprs) -> "Launch":
        return cls(programs, arguments, constexprs)


class Precompilation(NamedTuple):
    hardware: Hardware
    kernels: list[tuple[JITFunction, object]]  # each with its compiled kernel, or a future for that


Arguments = Callable[[KernelConfig, bool], Launch]  # takes a config, and whether to use TMA
current: ContextVar[Precompilation | None] = ContextVar("precompilation", default=None)


def launcher(kernel: JITFunction, programs: int) -> Callable[..., object]:
    """As kernel[(programs,)]."""
    if (precompiling := current.get()) is None:
        return kernel[(programs,)]

    def compile_only(*values, **options) -> None:
        precompiling.kernels.append((kernel, kernel.run(*values, grid=None, warmup=True, **options)))

    return compile_only


def launch_on_ladder(kernel: JITFunction, operands: Operands, arguments: Arguments, work: Work) -> KernelConfig:
    q, v = operands.q.values, operands.keys.v.values
    precompiling = current.get()
    hardware = hardware_of(q.device) if precompiling is None else precompiling.hardware
    tma = loads_with_tma(hardware, operands.keys.k.values.dtype)

    def start(config: KernelConfig, compile_only: bool) -> object:
        programs, values, constexprs = arguments(config, tma)
        options = {"num_warps": config.warps, "num_stages": config.stages, "maxnreg": config.registers}
        return kernel.run(*values, grid=(programs,), warmup=compile_only, **constexprs, **options)

    def shared_bytes(config: KernelConfig) -> int:
        compiled = start(config, compile_only=True)
        return 0 if compiled is None else compiled.metadata.shared  # the interpreter compiles nothing

    def launch(config: KernelConfig) -> bool:
        try:
            start(config, compile_only=False)
        except OutOfResources:
            return False
        return True

    lookup, tail, bias = (part is not None for part in (operands.lookup, operands.extra_kv, operands.keys.bias))
    shape = Shape(operands.block_size, v.shape[3], q.element_size(), v.element_size(), lookup, work, tail)
    if precompiling is not None:  # the first config nearly always fits
        first = configs(hardware, shape)[0]
        precompiling.kernels.append((kernel, start(first, compile_only=True)))
        return first
    variant = q.dtype, v.dtype, operands.causal, bias, operands.normalize, operands.keys.k.scaled_by_row
    return launch_first_fit(q.device, shape, variant, shared_bytes, launch)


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
    precompiling, pool = Precompilation(hardware_of(device), []), _Pool(cancelled)
    token = current.set(precompiling)
    try:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
        for compiled in {id(compiled): compiled for _, compiled in precompiling.kernels}.values():
            pool.submit(_build_stub, compiled)
        pool.shutdown()
    finally:
        current.reset(token)
        for kernel in {kernel for kernel, _ in precompiling.kernels}:
            _forget_unfinished(kernel)
        pool.shutdown(cancel_futures=True)


def _build_stub(kernel) -> None:
    """Triton 3.6 calls each kernel through a C function of its own, which it builds once and keeps on disk."""
    if isinstance(kernel, triton.FutureKernel):
        compiled = kernel.result()
        triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


def _forget_unfinished(kernel: triton.JITFunction) -> None:
    """Triton 3.8 keeps a failed compile's future among the compiled kernels, and would raise it at every launch."""
    for compiled, *_ in kernel.device_caches.values():
        for key, kept in list(compiled.items()):
            if isinstance(kept, triton.FutureKernel) and kept.kernel is None:
                del compiled[key]
