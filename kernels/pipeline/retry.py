"""Runs the kernels so that their failure costs the caller nothing but speed."""

import logging
import traceback
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import TypeVar

import torch

from ..device.diagnose import explain
from ..spec.call import Call
from .backend import release_frames
from .precompile import rehearse_once

SCRATCH_SHARES: tuple[float, ...] = (1.0, 0.25, 0.0)  # of the usual budget; the last is one head at a time
OUT_OF_MEMORY = "out of memory"

T = TypeVar("T")
logger = logging.getLogger("winnow")
_failed: dict[Hashable, str] = {}  # for the life of the process: a compile can take many seconds to fail


class KernelFailure(Exception):
    """The message is the cause, with its cure where one is known."""


class Recovery:
    """Keeps to the share of scratch memory that last fitted. Grouping heads otherwise changes no bit."""

    def __init__(self, make_room: Callable[[], None] = lambda: None) -> None:
        self._shares, self._make_room = SCRATCH_SHARES, make_room

    def attempt(self, work: Callable[[Call], T], call: Call) -> T:
        """`work(call)`, or KernelFailure."""
        kind = _kind(call)
        rehearse_once(work, call, kind)
        while kind not in _failed:
            share, *smaller = self._shares
            try:
                return work(call if share == call.scratch_share else replace(call, scratch_share=share))
            except Exception as error:
                # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
                logger.debug("Winnow's kernels failed:\n%s", traceback.format_exc())
                if not (isinstance(error, torch.OutOfMemoryError) or OUT_OF_MEMORY in str(error)):
                    _failed[kind] = f"the kernels failed: {explain(error)}"
                release_frames(error)
            if kind not in _failed:
                self._make_room()
                if not smaller:
                    raise KernelFailure(OUT_OF_MEMORY)
                self._shares = tuple(smaller)
        raise KernelFailure(_failed[kind])


def earlier_failure(call: Call) -> str | None:
    return _failed.get(_kind(call)) if _failed else None


def forget() -> None:
    """Let the kernels that have failed be tried again."""
    _failed.clear()


def _kind(call: Call) -> Hashable:
    """What decides which kernels a call needs. Its lengths do not."""
    q, method = call.q, call.request and call.request.method
    absent = call.mask is None, call.scales is None, call.sink is None
    return q.device, call.v.dtype, q.shape[3], call.mode, method, call.block_size, call.causal, absent
