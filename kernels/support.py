"""What the kernels can take. It is decided before anything compiles, as a bad compile can abort Python."""

import functools
import importlib
import math
import os
import sys

import torch

from .call import Call

MAX_HEAD_DIM = 256
OLDEST_TRITON = (3, 6)
HALVES = (torch.float16, torch.bfloat16)


def refusal(call: Call) -> str | None:
    """Why neither the kernels nor their twins can run this call, or None. The twins take float32 too."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if reason := device_refusal(q.device):
        return reason
    if q.dtype not in HALVES and not (q.is_cpu and q.dtype == torch.float32):
        return dtype_refusal(q.dtype)
    if call.mode.needs_fp8 and not has_fp8(q.device):
        return "FP8 needs an RTX 40 or newer (compute capability 8.9); use int8"
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, mask)):
        return "the kernels compute no gradients; use torch.no_grad()"
    if not (q.numel() and k.numel()):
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


def dtype_refusal(dtype: torch.dtype) -> str | None:
    return None if dtype in HALVES else f"the kernels take float16 and bfloat16, not {str(dtype).split('.')[1]}"


def device_refusal(device: torch.device) -> str | None:
    if device.type == "cpu":
        return None
    if device.type != "cuda" or torch.version.hip:
        return f"the kernels need an NVIDIA GPU, not {'ROCm' if device.type == 'cuda' else device.type}"
    if (found := capability(device)) < (8, 0):
        return f"the kernels need an RTX 30 or newer (compute capability 8.0); this GPU has {found[0]}.{found[1]}"
    return triton_problem()


def has_fp8(device: torch.device) -> bool:
    return device.type != "cuda" or capability(device) >= (8, 9)


def uses_triton(call: Call) -> bool:
    """False where the torch twins run the call. Triton's interpreter misreads bfloat16, so that goes to them too."""
    if call.q.is_cpu:
        return os.environ.get("TRITON_INTERPRET") == "1" and call.q.dtype != torch.bfloat16 and not triton_problem()
    return True


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


@functools.cache
def triton_problem() -> str | None:
    package = "triton-windows" if sys.platform == "win32" else "triton"
    cure = f'install it with: "{sys.executable}" -m pip install {package}'
    try:
        version = importlib.import_module("triton").__version__
    except Exception as error:  # a broken install can raise anything
        return f"Triton does not load ({error}); {cure}"
    if tuple(map(int, version.split(".")[:2])) < OLDEST_TRITON:
        return f"Triton {version} is older than 3.6; update PyTorch to 2.10 or newer, and Triton with it"
    return None
