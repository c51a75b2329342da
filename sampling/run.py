"""One sampling pass, for any pipeline. An adapter calls `begin_forward`, then `route` and `attend` for each call."""

from collections.abc import Hashable

from torch import Tensor

from .call import AttentionCall, CallSite, Forward
from .causes import Reason
from .dispatch import Dispatcher, Outcome, PipelineHooks
from .errors import log_and_ignore
from .int8_speed import architecture
from .plan_cache import PlanCache
from .record import CallRecord, Route, RunRecord
from .routing import Decision, route
from .schedule import Schedule, StepSchedule
from .settings import Settings
from .tokens import TokenLayout


class Run:
    def __init__(
        self, settings: Settings, schedule: Schedule | StepSchedule, layers: int, hooks: PipelineHooks | None = None
    ) -> None:
        self.settings, self.schedule, self.layers = settings, schedule, layers
        self.record = RunRecord(schedule.steps, layers=layers, inputs=settings.inputs, for_speed=settings.for_speed)
        self._hooks, self._plans = hooks or PipelineHooks(), PlanCache()
        self._dispatcher = Dispatcher(self._plans, self._hooks)

    def begin_forward(self, sigma: float, latent: Tensor, window: Hashable = None) -> Forward:
        """`latent` is the model's input, batch first. `window` names the frames, if they are part of a longer clip."""
        step, why_dense = self.schedule.advance(sigma)
        if why_dense is not None or self.settings.sparsity is None:
            return Forward(step, why_dense, None)
        return Forward(step, None, self._plans.begin_forward(step, self.schedule.steps, sigma, latent, window))

    def route(self, call: AttentionCall, site: CallSite) -> Decision:
        return route(self.settings, self.layers, call, site, architecture(call.q.device))

    def attend(self, call: AttentionCall, site: CallSite, decision: Decision) -> tuple[Tensor | None, CallRecord]:
        """Runs the call and records it. An output of None means that the caller's own attention must run it."""
        layout = site.tokens if isinstance(site.tokens, TokenLayout) else None
        if decision.path is Route.PASSED_THROUGH:
            detail = f"{decision.reason}, {call.unknown_keyword}" if decision.reason is Reason.UNKNOWN_KEYWORD else None
            out, outcome = None, Outcome(decision.reason, detail)
        else:
            out, outcome = self._dispatcher.attend(call, site, decision)
            for note in filter(None, (*decision.notes, *outcome.notes)):
                self.record.note(note)
        entry = CallRecord(
            step=site.forward.step,
            layer=site.layer,
            path=Route.PASSED_THROUGH if out is None else decision.path,
            why_dense=decision.why_dense,
            reason=outcome.reason,
            detail=outcome.detail,
            tokens=call.q_len,
            device=call.q.device,
            token_layout=layout,
            emphasised=site.emphasised,
            precision=outcome.precision,
            triton=outcome.triton,
            planned=outcome.planned,
            protected=decision.sparsity.key_spans(call.kv_len) if decision.sparsity else (),
        )
        self.record.entries.append(entry)
        if (stats := outcome.stats) is not None and stats.error is not None:
            with log_and_ignore("keep a call's audit"), self._hooks.lasting_allocations():
                self.record.defer_stats(entry, stats.density, stats.error, stats.guard_level)
        return out, entry

    def finish(self) -> RunRecord:
        """Frees the plans and completes the record, which waits for the GPU."""
        self.record.steps, self.record.plan_bytes = self.schedule.steps, self._plans.device_bytes
        with log_and_ignore("free the plans"):
            self._dispatcher.history.clear()
            self._plans.clear()
        with log_and_ignore("read the audits"):
            self.record.close()
        self._note_unused_inputs()
        return self.record

    def _note_unused_inputs(self) -> None:
        """Tell the user of inputs that name steps, layers or kinds of token which the pass did not have."""
        record, settings, last = self.record, self.settings, self.schedule.step
        if beyond := settings.dense_steps.beyond(record.steps):
            record.note(f"dense_steps names {beyond}, but this sampler's steps are 0 to {record.steps - 1}.")
        if settings.dense_steps.counts_from_end and record.entries and not record.stopped and last < record.steps - 1:
            record.note(
                f"dense_steps counted back from a step that never ran: the model last ran at step {last} of 0 to "
                f"{record.steps - 1}. Write {last} in place of -1."
            )
        if self.layers and (beyond := settings.dense_layers.beyond(self.layers)):
            record.note(f"dense_layers names {beyond}, but this model's layers are 0 to {self.layers - 1}.")
        found = {span.kind for entry in record.entries for span in entry.emphasised}
        if record.entries and (missing := [kind for kind in settings.emphasis.kinds if kind not in found]):
            record.note(
                f"Winnow Emphasis changed nothing for {' and '.join(missing)}: Winnow found no such tokens in this "
                "model's self-attention."
            )
