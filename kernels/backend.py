"""The operations exist twice, with the same names and arguments: as Triton kernels, and as their torch twins."""

from types import ModuleType

from . import twins
from .call import Call
from .support import uses_triton

Backend = ModuleType  # `jit` or `twins`


def backend_for(call: Call) -> Backend:
    if not uses_triton(call):
        return twins
    from . import jit

    return jit
