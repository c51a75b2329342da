"""Launches kernels, and those that walk keys on the best rung of their ladder. In a rehearsal, it only compiles."""

from collections.abc import Callable

from triton.runtime.errors import OutOfResources
from triton.runtime.jit import JITFunction

from ..ladder import Shape, Work, climb, hardware_of, loads_with_tma, rungs
from ..operands import Operands, Rung
from . import ahead

Arguments = Callable[[Rung, bool], tuple[int, tuple]]  # given a rung and whether to use TMA: programs, arguments


def launcher(kernel: JITFunction, programs: int) -> Callable[..., object]:
    """As kernel[(programs,)]."""
    if (rehearsal := ahead.current.get()) is None:
        return kernel[(programs,)]

    def compile_only(*values, **options) -> None:
        rehearsal.kernels.append((kernel, kernel.run(*values, grid=None, warmup=True, **options)))

    return compile_only


def launch_on_ladder(kernel: JITFunction, operands: Operands, arguments: Arguments, work: Work) -> Rung:
    q, v = operands.q.values, operands.keys.v.values
    rehearsal = ahead.current.get()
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
