"""Precompiles on Triton's real launcher and pool, for a GPU that is not here. Only the compiler itself is a stand-in.

Run it in a process of its own, without the interpreter. It prints JSON.
"""

import contextlib
import json
from types import SimpleNamespace

import offline
import torch
import triton

from winnow_attention import Sparsity
from winnow_attention.kernels import jit
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.pipeline import attend, backend, precompile
from winnow_attention.kernels.spec.call import Call, Execution

compiled, failing, seen = [], set(), {}


def compile_(source, **_):
    compiled.append(source.fn.__name__)
    if compiled[-1] in failing:
        raise MemoryError
    return SimpleNamespace(src=source, metadata=SimpleNamespace(shared=0))


def compiles(dim, cancelled=None):
    """The kernels that are precompiled at this head dim."""
    x = torch.empty(1, 2, 5000, dim, dtype=torch.bfloat16, device="meta")
    compiled.clear()
    with contextlib.suppress(backend.Cancelled):
        precompile.precompile(
            attend.run, Call(x, x, x, precision="int8", sparsity=Sparsity()), Execution(cancelled=cancelled)
        )
    return sorted(compiled)


offline.compile_instead_of_launching(90)
triton.compiler.compile, jit.launch.MOST_THREADS = compile_, 1
with ladder.override_hardware(offline.hardware(90)):
    failing.add("_attend")
    seen["with a failure"] = compiles(128)
    failing.clear()
    seen["after the failure"] = compiles(128)
    compiled.clear()
    offline.run_case("int8", 128, sparsity={}, tokens=5000, later_steps=True)
    seen["at any step"] = sorted(compiled)
    seen["cancelled"] = compiles(64, cancelled=lambda: bool(compiled))
    seen["after the cancel"] = compiles(64)
print(json.dumps(seen))
