"""Compiles the kernels of a call for a GPU that is not here. Run it in a process of its own, without the interpreter.

    offline.py ARCH CASES

ARCH is a compute capability such as 86, or an AMD GPU such as gfx1100.

CASES is a JSON list of the arguments of `run_case`. A case's "only" lists the kernels to compile, if not all. It
prints, as JSON, each case's compiled kernels.
"""

import functools
import importlib
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

if __name__ == "__main__" and sys.argv[1].startswith("gfx"):
    torch.version.hip = "absent"
sys.path.insert(0, str(Path(__file__).parents[1]))
importlib.import_module("package")

from winnow_attention import Sparsity  # noqa: E402
from winnow_attention.kernels import jit  # noqa: E402
from winnow_attention.kernels.device import ladder  # noqa: E402
from winnow_attention.kernels.library import eager  # noqa: E402
from winnow_attention.kernels.pipeline import attend  # noqa: E402
from winnow_attention.kernels.spec.call import Sink, make_call  # noqa: E402


class AbsentGpu:
    """As much of Triton's driver as compiling asks for."""

    def __init__(self, arch):
        self.arch = arch

    def get_current_target(self):
        if isinstance(self.arch, str):
            return GPUTarget("hip", self.arch, 64 if self.arch.startswith("gfx9") else 32)
        return GPUTarget("cuda", self.arch, 32)

    def get_current_device(self):
        return self.arch

    def get_current_stream(self, device):
        return 0


def compile_instead_of_launching(arch, only=()):
    """Returns the list to which every launch adds its compiled kernel. While `only` has names, others are skipped."""
    triton.runtime.driver.set_active(AbsentGpu(arch))
    triton.runtime.cache.triton_key = lambda: triton.__version__  # rather than a hash of most of a gigabyte
    launched, run = [], JITFunction.run

    def compile_only(self, *args, grid, warmup, **options):
        if only and self.__name__ not in only:
            return SimpleNamespace(metadata=SimpleNamespace(shared=0))
        kernel = run(self, *args, grid=grid, warmup=True, **options)
        if not warmup:
            launched.append(kernel)
        return kernel

    JITFunction.run = compile_only
    return launched


def hardware(arch):
    if isinstance(arch, str):
        return ladder.amd_hardware(arch)
    return ladder.nvidia_hardware(divmod(arch, 10), ladder.GEFORCE_SHARED)


def run_case(
    precision,
    dim,
    dtype="bfloat16",
    sparsity=None,
    tokens=4000,
    masked=False,
    causal=False,
    quantized=None,
    window=None,
    heads=4,
    later_steps=False,
):
    """`quantized` is a granularity, and `window` the `window_length` of a call with a prefix."""
    x = torch.empty(1, tokens, heads, dim, dtype=getattr(torch, dtype), device="meta").transpose(1, 2)
    mask = x.new_empty(tokens) if masked else None
    q = k = x if quantized is None else eager.quantize(jit, x, quantized)
    options = {"mask": mask, "causal": causal, "precision": precision}
    options["sparsity"] = None if sparsity is None else Sparsity(**sparsity)
    if window is not None:
        options["sink"] = Sink(x, x, x.new_empty(1, heads, dtype=torch.float32), normalize=True)
        k = x = x[:, :, :window]
    call = make_call(q, k, x, **options)
    stats = attend.run(call).stats
    for reuses in (False, True) if later_steps else ():
        attend.run(replace(call, history=stats.history, reuse_rounding=reuses))


@functools.cache
def usage(kernel):
    """Registers and bytes spilled, for each thread, and the matrix instructions."""
    if assembly := kernel.asm.get("amdgcn"):
        registers, spilled = (re.search(rf"; {name}: (\d+)", assembly)[1] for name in ("NumVgprs", "ScratchSize"))
        products = sorted(set(re.findall(r"v_(?:wmma|mfma)_\w+", assembly)))
        return {"registers": int(registers), "spilled": int(spilled), "products": products}
    with tempfile.TemporaryDirectory() as folder:
        (cubin := Path(folder, "kernel.cubin")).write_bytes(kernel.asm["cubin"])
        said = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin], text=True)
        loops = hot_loops(cubin) if kernel.name in ("_attend", "_mark") else []
    registers, spilled = re.search(r"REG:(\d+) STACK:(\d+)", said).groups()
    products = sorted(set(re.findall(r"\b(?:wg)?mma\.\S+", kernel.asm["ptx"])))
    return {"registers": int(registers), "spilled": int(spilled), "products": products, "loops": loops}


def hot_loops(cubin):
    """The innermost loops that multiply and prefetch: their instructions, and those that read or write a spill."""
    text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", cubin], text=True, stderr=subprocess.PIPE)
    labels = {found[1]: found.start() for found in re.finditer(r"^(\S+):", text, re.MULTILINE)}
    branches = re.finditer(r"BRA.*`\((\S+)\)", text[: text.rindex("EXIT")])  # later ones return from rare paths
    spans = [(labels[found[1]], found.end()) for found in branches if labels[found[1]] < found.start()]
    bodies = [text[start:end] for start, end in spans if not any(start < other < end for other, _ in spans)]
    return [
        {"instructions": body.count(";") + 1, "spills": len(re.findall(r"\b(LDL|STL)\b", body))}
        for body in bodies
        if "MMA" in body and "LDGSTS" in body
    ]


def main(arch, cases):
    only, report = [], []
    launched = compile_instead_of_launching(arch, only)
    for case in cases:
        launched.clear()
        only[:] = case.pop("only", ())
        with ladder.override_hardware(hardware(arch)):
            run_case(**case)
        report.append([{"name": k.name, "shared": k.metadata.shared, "hash": k.hash, **usage(k)} for k in launched])
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1].isdigit() else sys.argv[1], json.loads(sys.argv[2]))
