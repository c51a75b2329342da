"""What the kernels can take. It is decided before anything compiles, as a bad compile can abort Python."""

import functools
import math
import re
from typing import Any

import torch

from ..spec.call import Call
from . import diagnose

MAX_HEAD_DIM = 256
MAX_CLUSTERED_TOKENS = 2_000_000  # a key's index shares the mantissa of its scale: see `jit.kv`
HALVES = (torch.float16, torch.bfloat16)
NO_FIX = "use the usual attention on this device, without Winnow"
NO_FP8 = "FP8 needs an RTX 40 or newer (compute capability 8.9), or a Radeon RX 9000"
AMD_FAMILIES = {"RDNA 3": r"gfx11\d\d", "RDNA 4": r"gfx120\d", "CDNA 3": r"gfx942"}
# The first release of ptxas that knows each compute capability, as Triton names it.
FIRST_PTXAS = {
    80: "11.0", 86: "11.1", 87: "11.4", 88: "13.0", 89: "11.8", 90: "12.0",
    100: "12.8", 101: "12.8", 103: "12.9", 110: "13.0", 120: "12.8", 121: "12.9",
}  # fmt: skip


def unsupported_reason(call: Call) -> str | None:
    """Why neither the kernels nor the PyTorch reference can run this call, or None. The reference takes float32 too."""
    q, k, v, mask = call.q, call.k, call.v, call.mask
    if reason := unsupported_device(q.device):
        return reason
    if v.dtype not in HALVES and not (v.is_cpu and v.dtype == torch.float32):
        return unsupported_dtype(v.dtype)
    if call.mode.needs_fp8 and not has_fp8(q.device):
        return f"{NO_FP8}; use int8"
    if call.wants_gradients:
        return "the kernels compute no gradients; use torch.no_grad()"
    if not (q.numel() and (k.numel() or (call.sink and call.sink.k.numel()))):
        return "there are no queries or no keys"
    if q.shape[3] > MAX_HEAD_DIM:
        return f"head dim {q.shape[3]} is above the kernels' {MAX_HEAD_DIM}"
    if call.sparsity is not None and call.sparsity.needs_plan and max(q.shape[2], k.shape[2]) > MAX_CLUSTERED_TOKENS:
        return f"clustered takes at most {MAX_CLUSTERED_TOKENS:,} tokens"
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
    if kind == "ROCm":
        needed = "a Radeon RX 7000 or 9000 (RDNA 3 or 4), or an MI300"
        if amd_family(gfx_name(device)) is None:
            return f"on AMD the kernels need {needed}; this GPU is {gfx_name(device)}; {NO_FIX}"
        return triton_problem()
    if kind != "cuda":
        return f"the kernels need an NVIDIA or AMD GPU, not {kind}; {NO_FIX}"
    major, minor = capability(device)
    if major < 8:
        return f"the kernels need an RTX 30 or newer (compute capability 8.0); this GPU has {major}.{minor}; {NO_FIX}"
    return triton_problem() or _assembler_problem(10 * major + minor)


def has_fp8(device: torch.device) -> bool:
    """Whether its matrix instructions take e4m3. CDNA 3's take another format, with a smaller range."""
    kind = device_kind(device)
    if kind == "ROCm":
        return amd_family(gfx_name(device)) == "RDNA 4"
    return kind != "cuda" or capability(device) >= (8, 9)


def device_kind(device: torch.device) -> str:
    """The device's type, but ROCm for an AMD GPU, which PyTorch calls cuda too."""
    return "ROCm" if torch.version.hip and device.type == "cuda" else device.type


@functools.cache
def capability(device: torch.device) -> tuple[int, int]:
    """Of an NVIDIA GPU. ROCm gives such numbers too, but they mean something else."""
    return torch.cuda.get_device_capability(device)


@functools.cache
def gfx_name(device: torch.device) -> str:
    """An AMD GPU's architecture, such as gfx1100."""
    properties: Any = torch.cuda.get_device_properties(device)
    return properties.gcnArchName.partition(":")[0]


def amd_family(gfx: str) -> str | None:
    return next((family for family, pattern in AMD_FAMILIES.items() if re.fullmatch(pattern, gfx)), None)


def uses_triton(call: Call) -> bool:
    """False where the PyTorch reference runs the call. Triton's interpreter misreads bfloat16, so that is one case."""
    return not call.q.is_cpu or (call.v.dtype != torch.bfloat16 and is_interpreting())


def is_interpreting() -> bool:
    """Whether Triton runs kernels on the CPU, as TRITON_INTERPRET=1 makes it."""
    if triton_problem():
        return False
    from triton import knobs

    return knobs.runtime.interpret


@functools.cache
def triton_problem() -> str | None:
    try:
        import triton

        version = triton.__version__
    except Exception as error:  # a broken install can raise anything
        return diagnose.explain_import(error)
    return diagnose.explain_old_triton(version)


def triton_is_before(major: int, minor: int) -> bool:
    """False without a working Triton."""
    if triton_problem():
        return False
    import triton

    return diagnose.minor_version(triton.__version__) < (major, minor)


@functools.cache
def _assembler_problem(arch: int) -> str | None:
    """Triton writes PTX of its assembler's version, and LLVM aborts Python if that version predates the GPU."""
    try:
        ptxas = diagnose.ptxas_for(arch)
    except Exception:  # with no assembler nothing aborts: compiling raises, and that error is explained
        return None
    needed = FIRST_PTXAS.get(arch)
    if needed is None and f"sm_{arch}" in torch.cuda.get_arch_list():  # the CUDA that built PyTorch knows this GPU
        needed = torch.version.cuda
    if needed is not None and diagnose.minor_version(ptxas.version) >= diagnose.minor_version(needed):
        return None
    return diagnose.explain_old_ptxas(arch)
