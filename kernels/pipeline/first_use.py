"""Before a kind of call first runs on a GPU, its kernels are compared with PyTorch. A wrong mode gives way to a safer.

The comparison is on a small seeded input with the call's type, head dim and options, so it runs the same compiled
kernels. The caller's values would not do: outliers or infinities raise false alarms, and zeros hide real faults.
"""

import contextlib
import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.ladder import resolve_auto
from ..spec.call import Call, Execution, Pattern, Result, Sink
from ..spec.operands import cdiv
from ..spec.precision import FP8
from ..spec.sparsity import SparsityConfig
from . import attend
from .orders import natural_plan
from .retry import KernelFailure, Recovery, kind_of, remember_failure

SAFER = {"fp8": "int8", "fp8-qk": "int8", "int8-full": "int8", "int8": "16-bit"}
# On a head's relative error. Each is at least twice what rounding gives, and a wrong instruction gives far more.
LIMITS = {"16-bit": 0.01, "int8": 0.04, "int8-full": 0.06, "fp8-qk": 0.12, "fp8": 0.15}
TOKENS = 1000  # no tile divides it, so the masked loop runs too
PREFIX = 100
DEVICE_TYPES = ("cuda",)  # on the CPU, PyTorch itself runs the call


class Comparison(NamedTuple):
    device: torch.device
    precision: str
    sparse: bool
    error: float  # NaN if the result was not finite

    @property
    def passed(self) -> bool:
        return self.error <= LIMITS[self.precision]


comparisons: dict[Hashable, Comparison] = {}  # by kind of call


def checked(
    call: Call,
    recovery: Recovery,
    while_comparing: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext,
) -> tuple[Call, str | None]:
    """The call in a precision that is right on its device and, if that is not the one asked for, a sentence to say so.

    Raises KernelFailure if no precision is right, or if the kernels cannot run.
    """
    call = resolve_auto(call)
    asked, note = call, None
    while call.q.device.type in DEVICE_TYPES:
        is_guarded = call.sparsity is not None and call.sparsity.limit > 0
        kind = kind_of(call), call.return_lse, call.normalize, call.is_audited, is_guarded
        if kind not in comparisons:
            if call.q.is_cuda and torch.cuda.is_current_stream_capturing():  # a CUDA graph cannot wait for the GPU
                break
            with while_comparing():
                comparisons[kind] = _compare(call, recovery)
        if comparisons[kind].passed:
            break
        wrong, safer = f"{asked.mode.name} gives wrong results on this GPU", SAFER.get(call.mode.name)
        if safer is None:
            reason = f"{wrong}, and no safer precision is right; please report this, with what winnow doctor prints"
            remember_failure(asked, reason, lasting=True)
            raise KernelFailure(reason)
        call = _in_precision(call, safer)
        note = f"{wrong}, so {safer} ran in its place. Please report this, with what winnow doctor prints."
    return call, note


def _in_precision(call: Call, precision: str) -> Call:
    q, k = (call.q, call.k) if call.quantized is None else (x.dequantize(call.v.dtype) for x in call.quantized)
    return replace(call, q=q, k=k, scales=None, precision=precision)


@torch.no_grad()
def _compare(call: Call, recovery: Recovery) -> Comparison:
    example = _example_like(call)
    # The second run replays the first's launches, as every later call will. Keeping the first gives it other memory.
    results = [recovery.run_with_retry(attend.run, example) for _ in range(2)]
    error = _largest_error(results[-1], example)
    if example.sparsity is not None and example.sparsity.needs_plan:
        error = max(_tail_mismatch(example, recovery), error, key=lambda x: math.inf if math.isnan(x) else x)
    return Comparison(call.q.device, call.mode.name, call.block_size is not None, error)


def _tail_mismatch(example: Call, recovery: Recovery) -> float:
    """A tail has no exact answer. But on the same plan, it must be as far from dense attention as the reference's."""
    assert example.sparsity is not None
    sparsity = replace(example.sparsity, density=0.3, error_limit=0)
    example = replace(example, sparsity=sparsity, plan=natural_plan(sparsity, example.q, example.k), return_lse=False)
    results = recovery.run_with_retry(attend.run, example), attend.run(example, Execution(reference=True))
    ours, due = (_largest_error(result, example) for result in results)
    return abs(ours - due)


def _example_like(call: Call) -> Call:
    """Two heads. The second has flat attention over long runs of large values, where a narrow sum overflows."""
    generator, device, dtype = torch.Generator().manual_seed(0), call.q.device, call.v.dtype
    q, k, v = torch.randn(3, 1, TOKENS, 2, call.q.shape[3], generator=generator, device="cpu", dtype=torch.float32)
    q[:, :, 1] *= 0.01
    v[:, : TOKENS // 2, 1] += 16
    q, k, v = (x.to(device, dtype).transpose(1, 2) for x in (q, k, v))
    example = Call(q, k, v, causal=call.causal, precision=call.precision, return_lse=call.return_lse, audit=call.audit)
    if call.mask is not None:
        example = replace(example, mask=torch.arange(TOKENS, device=device) % 7 < 6)
    if call.scales is not None:
        q_scale, k_scale = (x.new_full(q.shape[: x.ndim], 0.9) for x in call.scales)
        example = replace(example, q=q.to(FP8), k=k.to(FP8), scales=(q_scale, k_scale))
    if call.sink is not None:
        bias = None if call.sink.bias is None else call.sink.bias.new_full((1, 2), -1.0)
        example = replace(example, sink=Sink(k[:, :, -PREFIX:], v[:, :, :PREFIX], bias, call.normalize))
    # With every block kept the result is dense attention's, through the sparse path's orders and lookup table.
    if (asked := call.sparsity) is not None:
        protected = ((0, 1),) if asked.protected else ()
        whole = SparsityConfig(asked.method, 1.0, asked.limit, asked.block_size, protected=protected)
        example = replace(example, sparsity=whole)
    if call.pattern is not None:
        blocks = (cdiv(TOKENS, size) for size in call.pattern.block_size)
        example = replace(example, pattern=Pattern(call.pattern.kept.new_ones(1, 2, *blocks), call.pattern.block_size))
    return example


def _largest_error(result: Result, example: Call) -> float:
    """Over the heads: the output's relative error and the LSE's absolute one, both against float64 on the CPU."""
    logits, v = _logits_and_values(example)
    out, exact = result.out.cpu().double(), logits.softmax(3) @ v
    if result.row_sum is not None:
        out = out / result.row_sum.cpu()[..., None]
    errors = [(out - exact).norm(dim=(2, 3)) / exact.norm(dim=(2, 3))]
    if result.lse is not None:
        errors.append((result.lse.cpu() - logits.logsumexp(3)).abs().mean(2))
    return float(torch.cat(errors).max())


def _logits_and_values(example: Call) -> tuple[Tensor, Tensor]:
    q, k = (example.q, example.k) if example.quantized is None else (x.dequantize() for x in example.quantized)
    q, k, v = (x.cpu().double() for x in (q, k, example.v))
    logits = q @ k.mT * example.softmax_scale
    if example.mask is not None:
        logits.masked_fill_(~example.mask.cpu(), -math.inf)
    if example.causal:
        logits.masked_fill_(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    if (sink := example.sink) is None:
        return logits, v
    if sink.bias is not None:
        logits += sink.bias.cpu()[..., None, None]
    prefix_logits = q @ sink.k.cpu().double().mT * example.softmax_scale
    return torch.cat([logits, prefix_logits], 3), torch.cat([v, sink.v.cpu().double()], 2)
