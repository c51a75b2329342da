"""Runs the kernels so that their failure costs the caller nothing but speed."""

import enum
import logging
import traceback
from collections.abc import Callable, Hashable
from typing import TypeVar

import torch

from ..device.diagnose import explain
from ..spec.call import Call, Execution
from .backend import release_frames
from .precompile import precompile_once

WORKSPACE_FRACTIONS: tuple[float, ...] = (1.0, 0.25, 0.0)  # of the usual budget; the last is one head at a time

T = TypeVar("T")
logger = logging.getLogger("winnow")
_failed: dict[Hashable, str] = {}  # for the life of the process: a compile can take many seconds to fail


class Failure(enum.Enum):
    OUT_OF_MEMORY = enum.auto()
    ERROR = enum.auto()


class KernelFailure(Exception):
    """Code decides on `cause`. The message is for the user, with the fix where one is known."""

    def __init__(self, message: str, cause: Failure = Failure.ERROR) -> None:
        super().__init__(message)
        self.cause = cause


class Recovery:
    """Out of memory, runs fewer heads at a time, which changes no bit. Later calls start from the size that fitted."""

    def __init__(
        self, make_room: Callable[[], None] = lambda: None, cancelled: Callable[[], bool] | None = None
    ) -> None:
        self._fractions, self._make_room, self._cancelled = WORKSPACE_FRACTIONS, make_room, cancelled

    def run_with_retry(self, work: Callable[[Call, Execution], T], call: Call) -> T:
        """Returns `work(call, execution)`, or raises KernelFailure."""
        kind = _kind(call)
        precompile_once(work, call, Execution(self._fractions[0], self._cancelled), kind)
        while kind not in _failed:
            fraction, *smaller = self._fractions
            try:
                return work(call, Execution(fraction, self._cancelled))
            except Exception as error:
                # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
                logger.debug("Winnow's kernels failed:\n%s", traceback.format_exc())
                if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):
                    _failed[kind] = f"the kernels failed: {explain(error)}"
                release_frames(error)
            if kind not in _failed:
                self._make_room()
                if not smaller:
                    raise KernelFailure("out of memory", Failure.OUT_OF_MEMORY)
                self._fractions = tuple(smaller)
        raise KernelFailure(_failed[kind])


def earlier_failure(call: Call) -> str | None:
    return _failed.get(_kind(call)) if _failed else None


def _kind(call: Call) -> Hashable:
    """The properties of a call that decide which kernels it needs. Its lengths are not among them."""
    q, method = call.q, call.sparsity and call.sparsity.method
    absent = call.mask is None, call.scales is None, call.sink is None
    return q.device, call.v.dtype, q.shape[3], call.mode, method, call.block_size, call.causal, absent
