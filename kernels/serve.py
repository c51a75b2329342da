"""Serves a library call: on the kernels if they can take it, else in PyTorch."""

import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from torch import Tensor

from . import pipeline, planner, twins
from .backend import backend_for, on_device
from .call import Call, Result
from .fallback import run_in_pytorch
from .patterns import read_pattern
from .quantized import Quantized
from .quantizer import quantize
from .recovery import KernelFailure, Recovery, earlier_failure
from .sparsity import Plan, checked_block_size
from .support import dtype_refusal, refusal

T = TypeVar("T")


def why_unsupported(call: Call) -> str | None:
    return refusal(call) or dtype_refusal(call.v.dtype) or earlier_failure(call)


def serve(call: Call, strict: bool) -> Result:
    reason = why_unsupported(call)
    if reason is None:
        try:
            return Recovery().attempt(pipeline.run, call)
        except KernelFailure as failure:
            reason = str(failure)
        if not strict:
            _warn(reason)
    return fall_back(call, reason, strict)


def fall_back(call: Call, reason: str, strict: bool) -> Result:
    if strict:
        raise ValueError(f"Winnow's kernels cannot run this call: {reason}. Without strict=True it runs in PyTorch.")
    return run_in_pytorch(call)


def serve_blocks(call: Call, lut: Tensor, counts: Tensor | None, block_size: Sequence[int]) -> Tensor:
    pattern = read_pattern(call.q, call.k, lut, counts, checked_block_size(block_size))
    return serve(replace(call, pattern=pattern), strict=False).out


def serve_sink(call: Call, window_length: int | None) -> Result:
    return serve(replace(call, k=call.k[:, :, :window_length], v=call.v[:, :, :window_length]), strict=False)


def serve_plan(call: Call) -> Plan:
    """A call that will run dense in PyTorch needs no orders."""
    assert call.request is not None
    return _if_kernels_can(planner.make_plan, call) or Plan(call.request)


def serve_quantized(x: Tensor, granularity: str) -> Quantized:
    """On the kernels wherever they could attend to the result, else on the twins."""

    def on_kernels(call: Call) -> Quantized:
        with on_device(x.device):
            return quantize(backend_for(call), x, granularity)

    return _if_kernels_can(on_kernels, Call(x, x, x, precision="fp8-qk")) or quantize(twins, x, granularity)


def _if_kernels_can(work: Callable[[Call], T], call: Call) -> T | None:
    if why_unsupported(call) is None:
        try:
            return Recovery().attempt(work, call)
        except KernelFailure as failure:
            _warn(str(failure))
    return None


def _warn(reason: str) -> None:
    warnings.warn(f"Winnow runs this call dense in PyTorch: {reason}", RuntimeWarning, stacklevel=1)
