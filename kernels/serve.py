"""Serves a library call: on the kernels if they can take it, else in PyTorch."""

import warnings
from collections.abc import Sequence

from torch import Tensor

from . import pipeline, planner
from .call import Call, Result
from .fallback import run_in_pytorch
from .patterns import read_pattern
from .recovery import KernelFailure, Recovery, earlier_failure
from .sparsity import Plan, checked_block_size
from .support import dtype_refusal, refusal


def why_unsupported(call: Call) -> str | None:
    return refusal(call) or dtype_refusal(call.q.dtype) or earlier_failure(call)


def serve(call: Call, strict: bool) -> Result:
    reason = why_unsupported(call)
    if reason is None:
        try:
            return Recovery().attempt(pipeline.run, call)
        except KernelFailure as failure:
            reason = str(failure)
        if not strict:
            _warn(reason)
    return in_pytorch(call, reason, strict)


def in_pytorch(call: Call, reason: str, strict: bool) -> Result:
    if strict:
        raise ValueError(f"Winnow's kernels cannot run this call: {reason}. Without strict=True it runs in PyTorch.")
    return run_in_pytorch(call)


def serve_blocks(
    q: Tensor, k: Tensor, v: Tensor, lut: Tensor, counts: Tensor | None,
    block_size: Sequence[int], scale: float | None, precision: str,
) -> Tensor:  # fmt: skip
    pattern = read_pattern(q, k, lut, counts, checked_block_size(block_size))
    return serve(Call(q, k, v, scale=scale, precision=precision, pattern=pattern), strict=False).out


def serve_plan(call: Call) -> Plan:
    """A call that will run dense in PyTorch needs no orders."""
    assert call.request is not None
    if why_unsupported(call) is None:
        try:
            return Recovery().attempt(planner.make_plan, call)
        except KernelFailure as failure:
            _warn(str(failure))
    return Plan(call.request)


def _warn(reason: str) -> None:
    warnings.warn(f"Winnow runs this call dense in PyTorch: {reason}", RuntimeWarning, stacklevel=1)
