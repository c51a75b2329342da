"""This machine as a bug report needs it, and whether Winnow can run on it. Nothing here compiles or launches."""

import platform
import re
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

import torch

from . import diagnose, support

TRITONS = ("triton", "triton-windows", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
MISSING = "not found"


@dataclass(frozen=True)
class Gpu:
    device: str
    name: str
    capability: str | None = None  # such as 8.9, or gfx1100
    memory: int | None = None  # bytes
    shared_memory: int | None = None  # bytes, for one block

    def __str__(self) -> str:
        parts = [self.name]
        if self.capability:
            parts.append(self.capability if "gfx" in self.capability else f"compute capability {self.capability}")
        parts += [f"{self.memory / 2**30:.1f} GiB"] if self.memory else []
        parts += [f"{self.shared_memory:,} bytes of shared memory"] if self.shared_memory else []
        return ", ".join(parts)


@dataclass(frozen=True)
class Machine:
    """None stands for what was not found."""

    winnow: str
    python: str
    executable: str
    system: str
    torch: str
    torch_build: str
    triton: dict[str, str]  # by distribution: two at once overwrite each other's files
    triton_problem: str | None
    c_compiler: str | None
    python_header: str | None
    triton_cache: str | None
    comfyui: str | None
    gpus: list[Gpu]

    def facts(self) -> list[tuple[str, str]]:
        installed = ", ".join(f"{name} {version}" for name, version in self.triton.items())
        triton = ": ".join(filter(None, [installed, self.triton_problem])) or "loads, but pip does not list it"
        toolchain = [("C compiler", self.c_compiler), ("Triton cache", self.triton_cache)]
        facts = [
            ("Winnow", self.winnow),
            ("Python", f"{self.python} ({self.executable})"),
            ("System", self.system),
            ("PyTorch", f"{self.torch} ({self.torch_build})"),
            ("Triton", triton),
            *([] if self.triton_problem else toolchain),
            ("Python.h", self.python_header),
            ("ComfyUI", self.comfyui),
            *([(f"GPU {gpu.device}", str(gpu)) for gpu in self.gpus] or [("GPU", "none")]),
        ]
        return [(name, value or MISSING) for name, value in facts]

    def __str__(self) -> str:
        return "\n".join(f"{name:<13} {value}" for name, value in self.facts())


class Readiness(NamedTuple):
    status: Literal["ready", "limited", "unavailable"]
    verdict: str
    next_step: str | None = None

    def __str__(self) -> str:
        return " ".join(filter(None, [self.verdict, self.next_step]))


def describe_machine(comfyui: str | None) -> Machine:
    """`comfyui` is ComfyUI's version, which only the caller can know."""
    cuda, hip, header = torch.version.cuda, torch.version.hip, diagnose.python_header()
    problem = support.triton_problem()
    return Machine(
        winnow=_winnow_version(),
        python=platform.python_version(),
        executable=sys.executable,
        system=f"{platform.system()} {platform.release()} {platform.machine()}",
        torch=str(torch.__version__),
        torch_build=f"ROCm {hip}" if hip else f"CUDA {cuda}" if cuda else "no CUDA",
        triton={name: found.version for name in TRITONS for found in metadata.distributions(name=name)},
        triton_problem=problem,
        c_compiler=None if problem else diagnose.c_compiler(),
        python_header=None if header is None else str(header),
        triton_cache=None if problem else str(diagnose.cache_folder()),
        comfyui=comfyui,
        gpus=_gpus(),
    )


def readiness(machine: Machine) -> Readiness:
    """What can be told without running a kernel."""
    if not machine.gpus:
        verdict = "PyTorch sees no GPU, so Winnow's kernels cannot run here. Its nodes and the demo still do."
        if machine.torch_build == "no CUDA":
            return Readiness("unavailable", verdict, "If you have a GPU, install a PyTorch built for CUDA or ROCm.")
        return Readiness("unavailable", verdict, "If you have a GPU, update its driver and restart.")
    problems = {gpu: support.unsupported_device(torch.device(gpu.device)) for gpu in machine.gpus}
    usable = " and ".join(dict.fromkeys(gpu.name for gpu, problem in problems.items() if problem is None))
    for gpu, problem in problems.items():
        if problem is not None and usable:
            return Readiness("limited", f"Winnow runs on {usable}, but not on {gpu.name}.", as_sentence(problem))
        if problem is not None:
            return Readiness("unavailable", f"Winnow cannot run on {gpu.name}.", as_sentence(problem))
    if problem := diagnose.explain_missing_build_tool():
        return Readiness("unavailable", f"Winnow cannot compile its kernels for {usable}.", as_sentence(problem))
    return Readiness("ready", f"Winnow can run on {usable}.")


def as_sentence(reason: str) -> str:
    return f"{reason[0].upper()}{reason[1:]}."


def _winnow_version() -> str:
    project = Path(__file__).parents[2] / "pyproject.toml"  # a node pack has this, and pip's copy has metadata
    if project.is_file():
        return re.findall(r'^version = "(.*)"', project.read_text(encoding="utf-8"), re.MULTILINE)[0]
    return metadata.version("winnow-attention")


def _gpus() -> list[Gpu]:
    gpus = [Gpu("mps", "Apple GPU")] if torch.backends.mps.is_available() else []
    for index in range(torch.cuda.device_count() if torch.cuda.is_available() else 0):
        device, found = torch.device("cuda", index), torch.cuda.get_device_properties(index)
        capability = support.gfx_name(device) if torch.version.hip else f"{found.major}.{found.minor}"
        shared = getattr(found, "shared_memory_per_block_optin", None)  # ROCm's PyTorch lacks it
        gpus.append(Gpu(str(device), found.name, capability, found.total_memory, shared))
    return gpus
