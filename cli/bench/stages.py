"""Where a call's time goes, and how fast its main loop multiplies, from the GPU's own times for each kernel."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor

from ...kernels.library.eager import serve
from ...kernels.spec.call import Call
from ...kernels.spec.operands import blocks_in
from ..progress import say
from .contenders import CONTENDERS, DEFAULT_PRESET, SLA, preset
from .failures import noting_failure
from .kept_plan import CALLS_PER_PLAN
from .results import LoopRow, StageRow, StageTable
from .stopwatch import Stopwatch

MAIN_LOOP = "_attend"
STAGES = {
    "Packing": ("_survey", "_channel_peaks", "_pack_block"),
    "Ranking": ("_block_products", "_shares"),
    "The audit": ("_attend_sample", "_cutoffs", "measure", "conclude"),
    "Selection": ("_select",),
    "The main loop": (MAIN_LOOP,),
}
LOOPS = ("16-bit", "int8", "fp8", "sla", DEFAULT_PRESET)
PROFILED_CALLS = 4
MATRIX_SIDE, PRODUCTS = 8192, 100  # about as long as a dense row's calls, so that the clock sinks as far


def measure_stages(chosen: Collection[str], qkv: Sequence[Tensor], dtype: str, proxy: bool) -> StageTable:
    """q, k and v are (batch, tokens, heads, head_dim), on a GPU. `chosen` names the contenders to profile."""
    say("Profiling")
    q, k, v = (x.transpose(1, 2) for x in qkv)
    loops, stages = [LoopRow(name) for name in LOOPS if name in chosen], []
    for row in loops:
        with noting_failure(CONTENDERS[row.name], row, q.device):
            call = _call_of(row.name, q, k, v)
            density = density_of(call)  # it warms up too
            times = kernel_milliseconds(partial(serve, call, strict=True))
            if MAIN_LOOP not in times:
                raise ValueError(f"the profiler saw no {MAIN_LOOP} kernel")
            if row.name == DEFAULT_PRESET:
                stages = split_into_stages(times, kernel_milliseconds(partial(preset(row.name).plan, q, k, v)))
            row.milliseconds, row.density = times[MAIN_LOOP], density
            row.teraflops = _teraflops(loop_operations(call, density), row.milliseconds)
    batch, tokens, heads, head_dim = qkv[0].shape
    product = None if proxy else _product_teraflops(q.device)  # cuBLAS cannot be held to GeForce instructions
    return StageTable((batch, tokens, heads, head_dim), dtype, stages, loops, product, proxy)


def density_of(call: Call) -> float:
    """Runs the call, and gives the share of blocks that it walked."""
    findings = serve(call, strict=True).findings
    return 1.0 if findings is None else float(findings.density.mean())


def loop_operations(call: Call, density: float) -> float:
    """Two products over the blocks walked, and over the clustered method's tail, which has a key for each block."""
    kv_len, request = call.k.shape[2], call.request
    tail = blocks_in(kv_len, request.block_size[1]) if request is not None and request.needs_plan else 0
    return 4 * call.q.numel() * (density * kv_len + tail)


def split_into_stages(call: Mapping[str, float], plan: Mapping[str, float]) -> list[StageRow]:
    """Each maps a kernel's name to its milliseconds."""
    times = {stage: sum(call.get(name, 0.0) for name in names) for stage, names in STAGES.items()}
    rest = sum(call.values()) - sum(times.values())
    times |= {f"1/{CALLS_PER_PLAN} of a plan": sum(plan.values()) / CALLS_PER_PLAN, "The rest": rest}
    return [StageRow(stage, time, time / sum(times.values())) for stage, time in times.items()]


def kernel_milliseconds(work: Callable[[], object]) -> dict[str, float]:
    """For one run of `work`, by the kernel's name."""
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(PROFILED_CALLS):
            work()
        torch.cuda.synchronize()
    times: dict[str, float] = defaultdict(float)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name] += event.device_time / 1000 / PROFILED_CALLS
    return times


def _call_of(name: str, q: Tensor, k: Tensor, v: Tensor) -> Call:
    if name == DEFAULT_PRESET:
        return Call(q, k, v, precision="auto", sparsity=preset(name).plan(q, k, v))
    return Call(q, k, v, precision="auto", sparsity=SLA) if name == "sla" else Call(q, k, v, precision=name)


def _product_teraflops(device: torch.device) -> float:
    generator, stopwatch = torch.Generator(device).manual_seed(0), Stopwatch(device)
    a, b = torch.randn(2, MATRIX_SIDE, MATRIX_SIDE, generator=generator, device=device, dtype=torch.bfloat16)
    out = a @ b.T
    with stopwatch.lap():
        for _ in range(PRODUCTS):
            torch.mm(a, b.T, out=out)
    return _teraflops(2 * MATRIX_SIDE**3 * PRODUCTS, stopwatch.milliseconds())


def _teraflops(operations: float, milliseconds: float) -> float:
    return operations / milliseconds / 1e9
