"""Compiles and runs each mode on each GPU, and compares its result with float64 attention."""

import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from ...kernels.device import diagnose, support
from ...kernels.device.machine import Machine
from ...kernels.pipeline import attend
from ...kernels.spec.call import Call
from ...kernels.spec.sparsity import SparsityConfig

Engine = Literal["Triton", "Triton's interpreter", "the PyTorch reference"]

HEAD_DIM = 128
# (tokens, heads). No block divides the lengths, so the masked tiles run too.
SIZES: dict[Engine, tuple[int, int]] = {
    "Triton": (4000, 2),
    "Triton's interpreter": (250, 1),
    "the PyTorch reference": (1000, 1),
}
# Over 1.5 times what rounding gives on Gaussian input.
DENSE_LIMITS = {"16-bit": 0.005, "int8": 0.03, "int8-full": 0.04, "fp8": 0.08}
# With an error limit, a wrong choice of keys would be mended by keeping them all, and pass unseen.
SPARSITY = SparsityConfig("clustered", density=0.5, error_limit=0)
SPARSE_LIMIT = 0.15  # over three times what FP8 gives with the right keys
CLUSTERS = 4


@dataclass
class Check:
    device: str
    engine: Engine
    precision: str
    method: Literal["dense", "clustered"]
    status: Literal["works", "unavailable", "failed"] = "failed"
    problem: str | None = None  # its cause and fix
    error: float | None = None  # relative to float64 attention
    density: float | None = None  # of a sparse call
    config: dict[str, int | None] | None = None  # the main loop's; the reference has none
    seconds: float | None = None  # with compiling


def check_modes(machine: Machine, say: Callable[[str], None] = lambda text: None) -> list[Check]:
    """Each mode, dense and sparse, on each GPU; without one, on the CPU. `say` announces each."""
    places: list[tuple[str, Engine]] = [(gpu.device, "Triton") for gpu in machine.gpus]
    if support.is_interpreting():
        places = [("cpu", "Triton's interpreter")]
    checks = []
    for device, engine in places or [("cpu", "the PyTorch reference")]:
        for precision in DENSE_LIMITS:
            for check in (Check(device, engine, precision, "dense"), Check(device, engine, precision, "clustered")):
                say(f"Checking {precision} {check.method} on {device}")
                try:
                    _perform(check)
                except Exception as error:  # report it, and go on to the other modes
                    check.problem = diagnose.explain(error)
                checks.append(check)
    _example.cache_clear()
    return checks


@torch.inference_mode()
def _perform(check: Check) -> None:
    device, sparse = torch.device(check.device), check.method != "dense"
    check.problem = support.unsupported_device(device)  # first, as PyTorch itself may not run on such a device
    if check.problem is None:
        qkv, truth = _example(*SIZES[check.engine], clustered=sparse)
        q, k, v = (x.to(device).transpose(1, 2) for x in qkv)
        call = Call(q, k, v, precision=check.precision, sparsity=SPARSITY if sparse else None)
        check.problem = support.unsupported_reason(call)
    if check.problem is not None:
        check.status = "unavailable"
        return

    start = time.perf_counter()
    result = attend.run(call)  # with no fallback, which would hide a failure
    out = result.out.cpu()  # waits for the GPU, which reports its errors late
    check.seconds = time.perf_counter() - start
    check.config = None if result.config is None else result.config._asdict()
    check.density = None if result.stats is None else float(result.stats.density.mean())

    limit, report = SPARSE_LIMIT if sparse else DENSE_LIMITS[check.precision], "avoid this mode, and report this"
    if not out.isfinite().all():
        check.problem = f"its result is not finite; {report}"
        return
    check.error = float((out.double() - truth).norm() / truth.norm())
    if check.error > limit:
        check.problem = f"its result is wrong, with an error above {limit}; {report}"
    else:
        check.status = "works"


@functools.cache
def _example(tokens: int, heads: int, clustered: bool) -> tuple[list[Tensor], Tensor]:
    """q, k and v, float16 (1, tokens, heads, head_dim), and their attention in float64. All are on the CPU.

    Gaussian input has no keys worth skipping. So for a sparse call queries and keys lie near a few centres, in
    random order: a query's cluster draws 99% of its softmax, so a wrong choice of keys gives a wrong result.
    """
    generator = torch.Generator().manual_seed(0)
    q, k, v = torch.randn(3, 1, tokens, heads, HEAD_DIM, generator=generator)
    if clustered:
        centres = torch.randn(CLUSTERS, heads, HEAD_DIM, generator=generator)
        own = centres[torch.randint(CLUSTERS, (tokens,), generator=generator)]
        q, k = ((x + own) / 2**0.5 for x in (q, k))  # not v, which the skipped keys' means would then predict
    qkv = [x.half() for x in (q, k, v)]
    q, k, v = (x.double().transpose(1, 2) for x in qkv)
    return qkv, torch.nn.functional.scaled_dot_product_attention(q, k, v)
