"""What the kernels can take. It is decided before anything compiles, as a bad compile can abort Python."""

import functools
import importlib
import math
import os
import subprocess

import torch

from ..spec.call import Call
from . import diagnose

MAX_HEAD_DIM = 256
OLDEST_TRITON = (3, 6)
HALVES = (torch.float16, torch.bfloat16)
NO_FIX = "use the usual attention on this device, without Winnow"


def unsupported_reason(call: Call) -> str | None:
    """Why neither the kernels nor the PyTorch reference can run this call, or None. The latter also takes float32."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if reason := unsupported_device(q.device):
        return reason
    if v.dtype not in HALVES and not (v.is_cpu and v.dtype == torch.float32):
        return unsupported_dtype(v.dtype)
    if call.mode.needs_fp8 and not has_fp8(q.device):
        return "FP8 needs an RTX 40 or newer (compute capability 8.9); use int8"
    if call.wants_gradients:
        return "the kernels compute no gradients; use torch.no_grad()"
    if not (q.numel() and (k.numel() or (call.sink and call.sink.k.numel()))):
        return "there are no queries or no keys"
    if q.shape[3] > MAX_HEAD_DIM:
        return f"head dim {q.shape[3]} is above the kernels' {MAX_HEAD_DIM}"
    if v.shape[3] != q.shape[3]:
        return "v's head dim differs from q's"
    if mask is not None and mask.ndim > 1 and mask.shape[-2] > 1 and mask.stride(-2):
        return "the mask has a row for each query; the kernels take one row for all"
    if call.causal and call.block_size is not None:
        return "causal attention cannot be sparse"
    if not 0 < call.softmax_scale < math.inf:
        return "the scale is not a positive number"
    return None


def unsupported_dtype(dtype: torch.dtype) -> str | None:
    return None if dtype in HALVES else f"the kernels take float16 and bfloat16, not {str(dtype).split('.')[1]}"


def unsupported_device(device: torch.device) -> str | None:
    kind = device_kind(device)
    if kind == "cpu":
        return None
    if kind != "cuda":
        return f"the kernels need an NVIDIA GPU, not {kind}; {NO_FIX}"
    if (found := capability(device)) < (8, 0):
        needed = "an RTX 30 or newer (compute capability 8.0)"
        return f"the kernels need {needed}; this GPU has {found[0]}.{found[1]}; {NO_FIX}"
    return triton_problem() or _assembler_problem(found)


def has_fp8(device: torch.device) -> bool:
    return device_kind(device) != "cuda" or capability(device) >= (8, 9)


def device_kind(device: torch.device) -> str:
    """The device's type, but ROCm for an AMD GPU, which PyTorch calls cuda too."""
    return "ROCm" if torch.version.hip and device.type == "cuda" else device.type


def uses_triton(call: Call) -> bool:
    """False where the PyTorch reference runs the call. Triton's interpreter misreads bfloat16, so that goes there."""
    if call.q.is_cpu:
        return os.environ.get("TRITON_INTERPRET") == "1" and call.v.dtype != torch.bfloat16 and not triton_problem()
    return True


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def triton_problem() -> str | None:
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:  # a broken install can raise anything
        return diagnose.explain_import(error)
    return (
        diagnose.explain_old_triton(version, OLDEST_TRITON) if diagnose.minor_version(version) < OLDEST_TRITON else None
    )


@functools.cache
def _assembler_problem(found: tuple[int, int]) -> str | None:
    """Triton writes PTX of its assembler's version, and LLVM aborts Python if that version predates the GPU."""
    try:
        tools = importlib.import_module("triton").knobs.nvidia
        ptxas = tools.ptxas_blackwell if found >= (10, 0) else tools.ptxas
        command = [ptxas.path, f"--gpu-name=sm_{found[0]}{found[1]}", "--version"]
        said = subprocess.run(command, capture_output=True, text=True, errors="replace").stderr
    except Exception:  # with no assembler nothing aborts: compiling raises, and that error is explained
        return None
    return diagnose.explain_ptxas(said)
