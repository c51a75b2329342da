"""Runs the kernels so that their failure costs the caller nothing but speed."""

import enum
import logging
import math
import time
import traceback
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar

import torch

from ..device.diagnose import KernelError, explain
from ..device.ladder import mode_for
from ..spec.call import Call, Execution
from .backend import release_frames
from .precompile import precompile_once

WORKSPACE_FRACTIONS: tuple[float, ...] = (1.0, 0.25, 0.0)  # of the usual budget; the last is one head at a time
CALLS_BEFORE_GROWING = 16
RETRY_AFTER = 600  # seconds, for callers that have no next prompt

T = TypeVar("T")
logger = logging.getLogger("winnow")


class Failure(enum.Enum):
    OUT_OF_MEMORY = enum.auto()
    ERROR = enum.auto()


class KernelFailure(Exception):
    """Code decides on `cause`. The message is for the user, with the fix where one is known."""

    def __init__(self, message: str, cause: Failure = Failure.ERROR) -> None:
        super().__init__(message)
        self.cause = cause


class _Remembered(NamedTuple):
    device: torch.device
    precision: str
    message: str
    until: float  # on time.monotonic's clock


_failed: dict[Hashable, _Remembered] = {}  # by kind of call: a compile can take many seconds to fail


class Recovery:
    """Out of memory, runs fewer heads at a time, which changes no bit.

    The next call starts from the size that fitted. After every few calls that fit, one tries the next larger size.
    Without `retry_out_of_memory`, PyTorch's error is raised as it came, for an allocator that cannot go on after one.
    """

    def __init__(
        self,
        make_room: Callable[[], None] = lambda: None,
        cancelled: Callable[[], bool] | None = None,
        retry_out_of_memory: bool = True,
    ) -> None:
        self._make_room, self._cancelled, self._retry_out_of_memory = make_room, cancelled, retry_out_of_memory
        self._size = self._fitted = 0  # an index into WORKSPACE_FRACTIONS, and the calls that have fitted at it

    def run_with_retry(self, work: Callable[[Call, Execution], T], call: Call) -> T:
        """Returns `work(call, execution)`, or raises KernelFailure."""
        kind = kind_of(call)
        if (message := earlier_failure(call)) is None:
            precompile_once(work, call, Execution(WORKSPACE_FRACTIONS[self._size], self._cancelled), kind)
        if self._size and self._fitted >= CALLS_BEFORE_GROWING:
            self._size, self._fitted = self._size - 1, 0
        size = self._size
        while message is None:
            try:
                result = work(call, Execution(WORKSPACE_FRACTIONS[size], self._cancelled))
                self._size, self._fitted = size, self._fitted + 1
                return result
            except Exception as error:
                # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
                logger.debug("Winnow's kernels failed:\n%s", traceback.format_exc())
                if not (isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)):
                    message = f"the kernels failed: {explain(error)}"
                    remember_failure(call, message, lasting=_would_recur(error))
                elif not self._retry_out_of_memory:
                    raise
                release_frames(error)
            if message is None:
                self._make_room()
                size, self._fitted = size + 1, 0
                if size == len(WORKSPACE_FRACTIONS):
                    raise KernelFailure("out of memory", Failure.OUT_OF_MEMORY)
        raise KernelFailure(message)


def earlier_failure(call: Call) -> str | None:
    failure = _failed.get(kind_of(call)) if _failed else None
    return failure.message if failure is not None and time.monotonic() < failure.until else None


def failure_in(device: torch.device, precision: str) -> str | None:
    """The message of any remembered failure of this precision on this device."""
    failures = list(_failed.values())  # another thread may add one
    return next((one.message for one in failures if (one.device, one.precision) == (device, precision)), None)


def remember_failure(call: Call, message: str, *, lasting: bool) -> None:
    until = math.inf if lasting else time.monotonic() + RETRY_AFTER
    _failed[kind_of(call)] = _Remembered(call.q.device, _mode_name(call), message, until)


def forget_passing_failures() -> None:
    """Call this at each new prompt: a full disk or a missing compiler may have been put right."""
    for kind, failure in list(_failed.items()):  # another thread may add one
        if failure.until < math.inf:
            _failed.pop(kind, None)


def _would_recur(error: Exception) -> bool:
    """Whether the kernel itself is at fault: no tile fits the GPU, or Triton rejects its source."""
    return isinstance(error, KernelError) or type(error).__name__ == "CompilationError"


def _mode_name(call: Call) -> str:
    return call.mode.name if call.scales is not None else mode_for(call.precision, call.q.device)


def kind_of(call: Call) -> Hashable:
    """Calls of one kind share a first-use check and a remembered failure. Their lengths may differ."""
    q, method = call.q, call.sparsity and call.sparsity.method
    absent = call.mask is None, call.scales is None, call.sink is None
    return q.device, call.v.dtype, q.shape[3], _mode_name(call), method, call.block_size, call.causal, absent
