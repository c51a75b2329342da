"""Runs a routed call on the kernels, or finds out why it must be handed on after all."""

import functools
from collections.abc import Hashable
from dataclasses import replace

import comfy.model_management
from torch import Tensor

from ..kernels.device.support import NO_FP8, has_fp8, unsupported_reason, uses_triton
from ..kernels.pipeline import attend, first_use, planner
from ..kernels.pipeline.backend import Cancelled
from ..kernels.pipeline.retry import KernelFailure, Recovery, forget_passing_failures
from ..kernels.spec.call import Call
from ..kernels.spec.sparsity import SparsityConfig
from ..sampling.errors import log_and_ignore
from ..sampling.plan_cache import PlanCache
from ..sampling.record import CallRecord, Route, RunRecord
from .call import ComfyCall
from .compat import unrecorded

CANCELLED, OUT_OF_MEMORY = "cancelled", "out of memory"


class Dispatcher:
    """Lives for one run. A kind of call that was refused or has failed is not looked at again in it."""

    def __init__(self, record: RunRecord, plans: PlanCache) -> None:
        self._record, self._plans = record, plans
        self._declined: dict[tuple[object, ...], str] = {}
        forget_passing_failures()
        self._has_fp8 = functools.cache(has_fp8)
        self._recovery = Recovery(plans.leave_device, comfy.model_management.processing_interrupted)

    def attend(
        self,
        host_call: ComfyCall,
        precision: str,
        sparsity: SparsityConfig | None,
        entry: CallRecord,
        place: Hashable | None,
    ) -> Tensor | None:
        """The output in the host's layout, or None to hand the call on. Either way `entry` says what happened.

        Calls of one shape at the same `place` share a plan. With None, the call plans for itself.
        """
        kind = (host_call.signature(), precision, sparsity is None)
        entry.reason = self._declined.get(kind)
        if entry.reason is not None:
            return None
        try:
            out = self._run(host_call, precision, sparsity, entry, place)
        except Cancelled:
            out, entry.reason = None, CANCELLED
        except KernelFailure as failure:
            out, entry.reason = None, str(failure)
        if out is not None:
            return out
        comfy.model_management.throw_exception_if_processing_interrupted()
        if entry.reason == OUT_OF_MEMORY:  # if the host's attention does not fit either, its error reaches ComfyUI
            self._record.note("Memory ran out, so this seed may not repeat exactly.")
        elif entry.reason not in (None, CANCELLED):
            self._declined[kind] = entry.reason
        return None

    def _run(
        self,
        host_call: ComfyCall,
        precision: str,
        sparsity: SparsityConfig | None,
        entry: CallRecord,
        place: Hashable | None,
    ) -> Tensor | None:
        lacks_fp8 = precision == "fp8" and not self._has_fp8(host_call.q.device)
        try:
            call = host_call.to_kernel_call("int8" if lacks_fp8 else precision, sparsity)
        except (ValueError, RuntimeError, IndexError, AttributeError) as error:
            entry.reason = f"Winnow cannot read this call: {error}"
            return None
        entry.reason = unsupported_reason(call)
        if entry.reason is not None:
            return None
        if sparsity is not None and sparsity.needs_plan:
            call = self._with_plan(call, entry, place)
        call, note = first_use.checked(call, self._recovery, unrecorded)
        if note is not None:
            self._record.note(note)
        result = self._recovery.run_with_retry(attend.run, call)
        entry.triton = uses_triton(call)
        entry.path, entry.precision = Route.DENSE if sparsity is None else Route.SPARSE, call.precision
        if (found := result.stats) is not None and found.error is not None:
            with log_and_ignore("keep a call's audit"), unrecorded():
                self._record.defer_findings(entry, found.density, found.error, found.guard_level)
        if lacks_fp8:
            self._record.note(f"{NO_FP8}, so int8 ran in its place.")
        return host_call.to_host_output(result.out)

    def _with_plan(self, call: Call, entry: CallRecord, place: Hashable | None) -> Call:
        key = place, call.q.shape, call.k.shape, call.q.device, call.sparsity
        plan = self._plans.get(key)
        if plan is None:
            entry.planned = True
            with unrecorded():
                plan = self._recovery.run_with_retry(planner.make_plan, call)
                if place is not None:
                    self._plans.keep(key, plan)
        return replace(call, plan=plan)
