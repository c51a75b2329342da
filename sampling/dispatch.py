"""Runs a routed call on the kernels, or finds out why it must be passed through after all."""

import contextlib
import functools
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor

from ..kernels.device.support import NO_FP8, has_fp8, unsupported_reason, uses_triton
from ..kernels.pipeline import attend, first_use, planner
from ..kernels.pipeline.backend import Cancelled
from ..kernels.pipeline.retry import Failure, KernelFailure, Recovery, forget_passing_failures
from ..kernels.spec.call import Call, SparseStats
from ..kernels.spec.precision import MODES
from .call import AttentionCall, CallSite
from .causes import Reason
from .errors import log_and_ignore
from .guard_history import GuardHistory
from .plan_cache import Latents, PlanCache
from .routing import Decision

INT8_FOR_FP8 = f"{NO_FP8}, so int8 ran in its place."
MEMORY_RAN_OUT = "Memory ran out, so this seed may not repeat exactly."


class PipelineHooks(NamedTuple):
    """What a run needs from the pipeline around it."""

    cancelled: Callable[[], bool] | None = None
    # The context for tensors that outlive their call, and for work that only some steps do.
    lasting_allocations: Callable[[], contextlib.AbstractContextManager[object]] = contextlib.nullcontext
    survives_out_of_memory: Callable[[], bool] = lambda: True


class Outcome(NamedTuple):
    reason: Reason | None = None  # why the call is passed through; None if the kernels ran it
    detail: str | None = None
    precision: str | None = None
    triton: bool = False
    planned: bool = False
    stats: SparseStats | None = None
    notes: tuple[str | None, ...] = ()  # for the user


class Dispatcher:
    """Lives for one run. A kind of call that was refused or has failed is not tried again in it."""

    def __init__(self, plans: PlanCache, hooks: PipelineHooks) -> None:
        self._plans, self._hooks, self.history = plans, hooks, GuardHistory()
        self._refused: dict[Hashable, Outcome] = {}
        self._has_fp8 = functools.cache(has_fp8)
        self._retrying = Recovery(plans.leave_device, hooks.cancelled)
        self._not_retrying = Recovery(cancelled=hooks.cancelled, retry_out_of_memory=False)
        forget_passing_failures()

    def attend(self, given: AttentionCall, site: CallSite, decision: Decision) -> tuple[Tensor | None, Outcome]:
        """The output in the caller's layout, or None to pass the call through."""
        precision, sparsity, note = decision.precision, decision.sparsity, None
        assert precision is not None
        if MODES[precision].needs_fp8 and not self._has_fp8(given.q.device):
            precision, note = "int8", INT8_FOR_FP8
        kind = given.signature(), precision, sparsity is None
        if kind in self._refused:
            return None, self._refused[kind]
        try:
            call = given.to_kernel_call(precision, sparsity)
        except (ValueError, RuntimeError, IndexError, AttributeError) as error:
            return self._refuse(kind, Reason.UNREADABLE, f"{Reason.UNREADABLE}: {error}")
        if unsupported := unsupported_reason(call):
            return self._refuse(kind, Reason.UNSUPPORTED, unsupported)
        recovery = self._retrying if self._hooks.survives_out_of_memory() else self._not_retrying
        try:
            call, first_use_note = first_use.checked(call, recovery, self._hooks.lasting_allocations)
            plan_key, history_keys = _keys_of(call, site)
            call, planned = self._with_plan(call, site, plan_key, recovery)
            result = recovery.run_with_retry(attend.run, self.history.continued(call, history_keys))
        except Cancelled:
            return None, Outcome(Reason.CANCELLED)
        except KernelFailure as failure:
            if failure.cause is Failure.OUT_OF_MEMORY:  # the next call may fit
                return None, Outcome(Reason.OUT_OF_MEMORY, notes=(MEMORY_RAN_OUT,))
            return self._refuse(kind, Reason.KERNEL_FAILED, str(failure))
        if history_keys and result.stats is not None and result.stats.history is not None:
            with log_and_ignore("keep the guard's history"), self._hooks.lasting_allocations():
                self.history.keep(history_keys, result.stats.history)
        outcome = Outcome(None, None, call.precision, uses_triton(call), planned, result.stats, (note, first_use_note))
        return given.from_kernel_output(result.out), outcome

    def _refuse(self, kind: Hashable, reason: Reason, detail: str) -> tuple[None, Outcome]:
        return None, self._refused.setdefault(kind, Outcome(reason, detail))

    def _with_plan(self, call: Call, site: CallSite, key: Hashable, recovery: Recovery) -> tuple[Call, bool]:
        """Also returns whether the plan is a new one."""
        latents, sparsity = site.forward.latents, call.sparsity
        if sparsity is None or not sparsity.needs_plan or latents is None:
            return call, False
        kept = self._plans.get(key)
        if kept is not None:
            call = replace(call, plan=kept.plan.serving(sparsity, call.q.shape[2], call.k.shape[2]))
            if not kept.expired:
                return call, False
        with self._hooks.lasting_allocations():
            plan = recovery.run_with_retry(planner.make_plan, _first_items(call, _distinct_items(call, latents)))
            self._plans.keep(key, plan)
        return replace(call, plan=plan), True


def _keys_of(call: Call, site: CallSite) -> tuple[Hashable, list[Hashable]]:
    """What this call shares with itself at other steps: a key for its plan, and one for each item's history."""
    forward, latents = site.forward, site.forward.latents
    if call.sparsity is None or latents is None:
        return None, []
    # The protected tokens are left out, so that prompts of any length share an order.
    place = site.layer, call.q.shape[1], call.k.shape[1], call.sparsity.unprotected(call.q.shape[2], call.k.shape[2])
    forward.sparse_calls[place] += 1  # a layer makes several calls when it is split by heads, or has a VACE block
    where = place, forward.sparse_calls[place]
    items = latents.items if len(call.q) % len(latents.items) == 0 else (latents.items,)
    return (latents.key, _distinct_items(call, latents), where), [
        (item, len(call.q) // len(items), where) for item in items
    ]


def _distinct_items(call: Call, latents: Latents) -> int:
    """A model may fold frames or windows into the batch, and then its items are not the latent's."""
    return latents.distinct if len(call.q) == len(latents.items) else len(call.q)


def _first_items(call: Call, items: int) -> Call:
    mask = call.mask[:items] if call.mask is not None and call.mask.ndim == 4 else call.mask
    return replace(call, q=call.q[:items], k=call.k[:items], v=call.v[:items], mask=mask)
