"""Launches kernels. Those that loop over keys take their config from the ladder. `compiling_only` precompiles."""

import contextlib
import os
from collections.abc import Callable, Hashable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import NamedTuple

import torch
import triton
from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from ..device.amd import amd_warps
from ..device.ladder import Shape, Work, configs, hardware_of, launch_first_fit, loads_with_tma
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands
from .replay import recorder

MOST_THREADS = 8


class Launch(NamedTuple):
    programs: int
    arguments: tuple
    constexprs: dict

    @classmethod
    def of(cls, programs: int, *arguments, **constexprs) -> "Launch":
        return cls(programs, arguments, constexprs)


Arguments = Callable[[KernelConfig, bool], Launch]  # takes a config, and whether to use TMA
# While precompiling: each kernel, with its compiled form or a future for that.
precompiled: ContextVar[list[tuple[JITFunction, object]] | None] = ContextVar("precompiled", default=None)


def launch(kernel: JITFunction, programs: int, *arguments, **options) -> None:
    """As kernel[(programs,)](*arguments, **options), with the constexprs by keyword."""
    if family := hardware_of(torch.device("meta")).amd:  # the current GPU's
        options["num_warps"] = amd_warps(family, options.get("num_warps", 4))
    if (compiling := precompiled.get()) is None:
        _run(kernel, Launch(programs, arguments, options))
    else:
        compiling.append((kernel, _compile(kernel, Launch(programs, arguments, options))))


def launch_on_ladder(
    kernel: JITFunction, operands: Operands, arguments: Arguments, work: Work, variant: Hashable = None
) -> KernelConfig:
    """`variant` names whatever changes the kernel's shared memory and is not in `operands`."""
    (k, v, bias, _), device = operands.keys, operands.q.values.device
    hardware = hardware_of(device)
    shape = Shape(
        operands.block_size, k.values.shape[3], k.dtype, v.dtype, operands.lookup is not None, work,
        operands.half_sums, bias is not None,
    )  # fmt: skip
    tma = loads_with_tma(hardware, shape)

    def configured(config: KernelConfig) -> Launch:
        programs, values, constexprs = arguments(config, tma)
        options = {"num_warps": config.warps, "num_stages": config.stages}
        options |= {"maxnreg": config.registers} if config.registers else {}  # AMD's backend refuses even None
        return Launch(programs, values, constexprs | options)

    def shared_bytes(config: KernelConfig) -> int:
        compiled = _compile(kernel, configured(config))
        return 0 if compiled is None else compiled.metadata.shared  # the interpreter compiles nothing

    def try_launch(config: KernelConfig) -> bool:
        try:
            _run(kernel, configured(config))
        except OutOfResources:
            return False
        return True

    if (compiling := precompiled.get()) is not None:  # the first config nearly always fits
        first = configs(hardware, shape)[0]
        compiling.append((kernel, _compile(kernel, configured(first))))
        return first
    variant = variant, operands.causal, operands.prefix is None, k.block
    return launch_first_fit(device, shape, variant, shared_bytes, try_launch)


def _compile(kernel: JITFunction, launch: Launch) -> object:
    return kernel.run(*launch.arguments, grid=None, warmup=True, enable_fp_fusion=True, **launch.constexprs)


def _run(kernel: JITFunction, launch: Launch) -> None:
    programs, arguments, options = launch
    compiled = kernel.run(*arguments, grid=(programs,), warmup=False, enable_fp_fusion=True, **options)
    if (recording := recorder.get()) is not None:
        recording.add_launch(compiled, programs, (*arguments, *map(options.get, kernel.arg_names[len(arguments) :])))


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
def compiling_only(cancelled: Callable[[], bool]) -> Iterator[None]:
    """Each launch only starts its compile, for the current device. Leaving waits for all, and ignores failures."""
    compiling, pool = [], _Pool(cancelled)
    token = precompiled.set(compiling)
    try:
        with triton.AsyncCompileMode(pool, ignore_errors=True):
            yield
        for compiled in {id(compiled): compiled for _, compiled in compiling}.values():
            pool.submit(_build_stub, compiled)
        pool.shutdown()
    finally:
        precompiled.reset(token)
        for kernel in {kernel for kernel, _ in compiling}:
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
