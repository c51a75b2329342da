"""Compiles the kernels of a call for a GPU that is not here. Run it in a process of its own, without the interpreter.

    offline.py ARCH CASES

CASES is a JSON list of {"precision", "dim", "dtype", "sparsity", "tokens", "masked"}. It prints, as JSON, each case's
compiled kernels.
"""

import importlib.util
import json
import sys
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

spec = importlib.util.spec_from_file_location("winnow_attention", Path(__file__).parents[2] / "__init__.py")
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[spec.name])

from winnow_attention import Sparsity  # noqa: E402
from winnow_attention.kernels import ladder, pipeline  # noqa: E402
from winnow_attention.kernels.call import Call  # noqa: E402


class AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(arch):
    """Returns the list to which every launch adds its compiled kernel."""
    triton.runtime.driver.set_active(AbsentGpu(arch))
    launched, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if not warmup:
            launched.append(kernel)
        return kernel

    JITFunction.run = compile_only
    return launched


def hardware(arch):
    return ladder.Hardware(warpgroups=arch == 90, tma=arch >= 90, shared=ladder.GEFORCE_SHARED)


def run_case(precision, dim, dtype="bfloat16", sparsity=None, tokens=4000, masked=False):
    x = torch.empty(1, tokens, 4, dim, dtype=getattr(torch, dtype), device="meta").transpose(1, 2)
    mask = x.new_empty(tokens) if masked else None
    pipeline.run(Call(x, x, x, mask, precision=precision, sparsity=None if sparsity is None else Sparsity(**sparsity)))


def main(arch, cases):
    launched, report = compile_instead_of_launching(arch), []
    for case in cases:
        launched.clear()
        with ladder.pretend(hardware(arch)):
            run_case(**case)
        report.append([{"name": k.name, "shared": k.metadata.shared, "hash": k.hash} for k in launched])
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
