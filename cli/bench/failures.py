"""Turns a contender's exception into the reason in its row."""

import textwrap
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from .contenders import Contender
from .results import Row
from .rivals import Unavailable


@contextmanager
def noting_failure(contender: Contender, row: Row, device: torch.device) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        row.failure = reason_for(error, contender.ours)
        _check_gpu_survived(contender, row.failure, device)


def reason_for(error: Exception, ours: bool) -> str:
    if isinstance(error, Unavailable | FloatingPointError):
        return str(error)
    if isinstance(error, torch.OutOfMemoryError):
        return "out of memory"
    if ours and not isinstance(error, ValueError):  # no refusal but a bug, whose report needs this
        traceback.print_exception(error)
    return textwrap.shorten(f"{type(error).__name__}: {error}", 240, placeholder="...")


def require_finite(out: torch.Tensor) -> None:
    if not all(extreme.isfinite() for extreme in (out.amin(), out.amax())):  # no temporary as large as the output
        raise FloatingPointError("its output is not finite")


def _check_gpu_survived(contender: Contender, failure: str, device: torch.device) -> None:
    """After an illegal access, every later CUDA call of the process fails too, and would be blamed on the others."""
    if device.type == "cuda":
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            raise ValueError(f"{contender.name} crashed the GPU ({failure}). Leave it out, with --only.") from error
