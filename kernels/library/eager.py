"""Runs a library call outside torch.compile: on the kernels if they can take it, else in PyTorch."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar, cast

import torch
from torch import Tensor

from .. import reference
from ..device.support import unsupported_dtype, unsupported_reason
from ..pipeline import attend, first_use, planner
from ..pipeline.backend import KernelSet, backend_for, on_device
from ..pipeline.retry import KernelFailure, Recovery, earlier_failure
from ..spec.call import Call, Execution, Pattern, Result
from ..spec.constants import TINY
from ..spec.operands import cdiv
from ..spec.precision import FP8, FP8_MAX, Quantized
from ..spec.sparsity import Plan, checked_block_size
from .fallback import run_in_pytorch, warn_once

INTEGERS = (torch.int32, torch.int64)
GRANULARITIES = ("token", "head")
T = TypeVar("T")


def why_unsupported(call: Call) -> str | None:
    return unsupported_reason(call) or unsupported_dtype(call.v.dtype) or earlier_failure(call)


def run_eager(call: Call, strict: bool) -> Result:
    reason = why_unsupported(call)
    if reason is None:
        try:
            recovery = Recovery()
            checked, note = first_use.checked(call, recovery)
            if note is not None:
                warn_once(f"Winnow: {note}")
            return recovery.run_with_retry(attend.run, checked)
        except KernelFailure as failure:
            reason = str(failure)
        if not strict:
            _warn(reason)
    return fall_back(call, reason, strict)


def fall_back(call: Call, reason: str, strict: bool) -> Result:
    refuse(reason, strict, is_sparse=call.block_size is not None)
    return run_in_pytorch(call)


def refuse(reason: str, strict: bool, is_sparse: bool) -> None:
    """Raises for a strict call, and warns for a sparse one, which its caller expects to be fast."""
    if strict:
        raise ValueError(f"Winnow's kernels cannot run this call: {reason}. Without strict=True it runs in PyTorch.")
    if is_sparse:
        _warn(reason)


def eager_blocks(call: Call, lut: Tensor, counts: Tensor | None, block_size: Sequence[int]) -> Tensor:
    pattern = read_pattern(call.q, call.k, lut, counts, checked_block_size(block_size))
    return run_eager(replace(call, pattern=pattern), strict=False).out


def eager_sink(call: Call, window_length: int | None) -> Result:
    return run_eager(replace(call, k=call.k[:, :, :window_length], v=call.v[:, :, :window_length]), strict=False)


def eager_plan(call: Call) -> Plan:
    """A call that will run dense in PyTorch needs no orders."""
    assert call.sparsity is not None
    return _if_kernels_can(planner.make_plan, call) or Plan(call.sparsity)


def eager_quantized(x: Tensor, granularity: str) -> Quantized:
    """On the kernels wherever they could attend to the result, else on the reference."""

    def on_kernels(call: Call, execution: Execution) -> Quantized:
        with on_device(x.device):
            return quantize(backend_for(call, execution), x, granularity)

    return _if_kernels_can(on_kernels, Call(x, x, x, precision="fp8-qk")) or quantize(
        cast(KernelSet, reference), x, granularity
    )


def _if_kernels_can(work: Callable[[Call, Execution], T], call: Call) -> T | None:
    if why_unsupported(call) is None:
        try:
            return Recovery().run_with_retry(work, call)
        except KernelFailure as failure:
            _warn(str(failure))
    return None


def _warn(reason: str) -> None:
    warn_once(f"Winnow runs this call dense in PyTorch: {reason}")


def read_pattern(q: Tensor, k: Tensor, lut: Tensor, counts: Tensor | None, block_size: tuple[int, int]) -> Pattern:
    """Entries may come in any order, and a repeated one counts once. Checking their range waits for the GPU."""
    rows = (*q.shape[:2], cdiv(q.shape[2], block_size[0]))
    key_blocks = cdiv(k.shape[2], block_size[1])
    if not (isinstance(lut, Tensor) and lut.dtype in INTEGERS and lut.ndim == 4 and lut.shape[:3] == rows):
        raise ValueError(f"lut must be int32 of shape (batch, heads, query blocks, kept), which here starts {rows}.")
    lut = lut.to(q.device)
    used = torch.ones_like(lut, dtype=torch.bool)
    if counts is not None:
        if not (isinstance(counts, Tensor) and counts.dtype in INTEGERS and counts.shape == rows):
            raise ValueError(f"counts must be int32 of shape (batch, heads, query blocks), which here is {rows}.")
        if ((counts < 0) | (counts > lut.shape[3])).any():
            raise ValueError(f"counts must lie from 0 to {lut.shape[3]}, the number of entries in a row of lut.")
        used = torch.arange(lut.shape[3], device=q.device) < counts.to(q.device)[..., None]
    if (used & ((lut < 0) | (lut >= key_blocks))).any():
        raise ValueError(f"lut must name key blocks from 0 to {key_blocks - 1}. Use counts for rows that keep fewer.")
    kept = torch.zeros(*rows, key_blocks + 1, dtype=torch.bool, device=q.device)  # unused entries go to the last column
    return Pattern(kept.scatter_(3, lut.where(used, key_blocks).long(), True)[..., :-1], block_size)


def check_quantizable(x: Tensor, granularity: str) -> None:
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point() and x.element_size() > 1):
        raise ValueError("x must be a float tensor of 16 bits or more, of shape (batch, heads, tokens, head_dim).")
    if granularity not in GRANULARITIES:
        raise ValueError(f"granularity cannot be {granularity!r}. Choose one of: {', '.join(GRANULARITIES)}.")


def empty_quantized(x: Tensor, granularity: str) -> Quantized:
    scale_shape = x.shape[:3] if granularity == "token" else x.shape[:2]
    return Quantized(x.new_empty(x.shape, dtype=FP8), x.new_ones(scale_shape, dtype=torch.float32))


def quantize(backend: KernelSet, x: Tensor, granularity: str) -> Quantized:
    """The largest magnitude of each token, or of each head, becomes FP8's largest."""
    if not x.numel():
        return empty_quantized(x, granularity)
    if granularity == "token":
        return backend.quantize(x, None)
    amax = torch.linalg.vector_norm(x, math.inf, dim=(2, 3)).float().contiguous()
    return backend.quantize(x, amax.clamp_min(TINY) / FP8_MAX)
