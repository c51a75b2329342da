"""Runs a routed call on the kernels, or finds out why it must be handed on after all."""

import functools
import logging
import traceback
from collections.abc import Hashable
from dataclasses import replace

import comfy.model_management
from torch import Tensor

from ..kernels import pipeline, planner
from ..kernels.call import Call
from ..kernels.sparsity import Sparsity
from ..kernels.support import has_fp8, refusal, uses_triton
from .allocation import unrecorded
from .harmless import harmless
from .host_call import HostCall
from .plans import PlanStore
from .record import Entry, Path, RunRecord

logger = logging.getLogger("winnow")


class Dispatcher:
    """Lives for one run. A kind of call that was refused or has failed is not tried again in it."""

    def __init__(self, record: RunRecord, plans: PlanStore) -> None:
        self._record, self._plans = record, plans
        self._declined: dict[tuple[object, ...], str] = {}
        self._has_fp8 = functools.cache(has_fp8)

    def attend(
        self, host: HostCall, precision: str, sparsity: Sparsity | None, entry: Entry, place: Hashable | None
    ) -> Tensor | None:
        """The output in the host's layout, or None to hand the call on. Either way `entry` says what happened.

        Calls of one shape at the same `place` share a plan. With None, the call plans for itself.
        """
        kind = (host.signature(), precision, sparsity is None)
        entry.reason = self._declined.get(kind)
        if entry.reason is not None:
            return None
        try:
            out = self._run(host, precision, sparsity, entry, place)
        except comfy.model_management.InterruptProcessingException:  # an Exception in older hosts
            raise
        except Exception as error:
            # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
            logger.debug("Winnow's kernels failed:\n%s", traceback.format_exc())
            _release_frames(error)
            if comfy.model_management.is_oom(error):
                # If the host's attention does not fit either, its error reaches ComfyUI.
                entry.reason = "out of memory"
                self._record.note("Memory ran out, so this seed may not repeat exactly.")
                return None
            self._record.note("Start ComfyUI with --verbose to see the failure's traceback.")
            out, entry.reason = None, f"failed with {type(error).__name__}: {str(error)[:300]}"
        if entry.reason is not None:
            self._declined[kind] = entry.reason
        return out

    def _run(
        self, host: HostCall, precision: str, sparsity: Sparsity | None, entry: Entry, place: Hashable | None
    ) -> Tensor | None:
        lacks_fp8 = precision == "fp8" and not self._has_fp8(host.q.device)
        call = host.to_kernel_call("int8" if lacks_fp8 else precision, sparsity)
        entry.reason = refusal(call)
        if entry.reason is not None:
            return None
        if sparsity is not None and sparsity.needs_plan:
            call = self._with_plan(call, entry, place)
        result = pipeline.run(call)
        out = host.to_host_output(result.out)
        entry.triton = uses_triton(call)
        entry.path, entry.precision = Path.DENSE if sparsity is None else Path.SPARSE, call.precision
        if (found := result.findings) is not None and found.error is not None:
            with harmless("keep a call's audit"), unrecorded():
                self._record.defer_findings(entry, found.density, found.error, found.raised)
        if lacks_fp8:
            self._record.note("FP8 needs an RTX 40 or newer (compute capability 8.9), so int8 ran in its place.")
        return out

    def _with_plan(self, call: Call, entry: Entry, place: Hashable | None) -> Call:
        key = place, call.q.shape, call.k.shape, call.q.device
        plan = self._plans.get(key)
        if plan is None:
            entry.planned = True
            with unrecorded():
                plan = planner.make_plan(call)
                if place is not None:
                    self._plans.keep(key, plan)
        return replace(call, sparsity=plan)


def _release_frames(error: BaseException | None) -> None:
    """Free the failed call's scratch now, before the host's attention needs the memory.

    A traceback holds each frame's tensors, and an exception outlives its `except` block if a retry loop or a cache has
    kept it. The exceptions that led to this one hold frames too.
    """
    if error is not None and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        _release_frames(error.__cause__)
        _release_frames(error.__context__)
