"""What `patch_diffusers` returns. It follows a pipeline's runs, and offers their attention calls to the core."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..kernels.library.fallback import warn_once
from ..report.answer import counted
from ..report.passes import MEASURE_IT, PassReport
from ..sampling.call import AttentionCall, CallSite, Forward
from ..sampling.causes import Cause
from ..sampling.layers import uncompiled
from ..sampling.record import RunRecord
from ..sampling.run import Run
from ..sampling.settings import Settings
from ..sampling.tokens import TokenLayout
from .families import FAMILIES, Family, Inputs, family_of
from .hooks import TransformerHooks, parallel_degrees
from .schedule import CountedSchedule, Position

NOT_RUN = "The transformer has not run since it was patched."
NO_TOTAL = (
    "dense_steps counts from the last step, which a transformer does not know. Give patch_diffusers the pipeline in "
    "its place, or count from 0."
)
PERCENTS_OF_NOISE = (
    "start_percent and end_percent followed the timestep. To have them count steps, give patch_diffusers the pipeline."
)
RING = "Ring attention splits the keys among GPUs, so it ran dense, without Winnow. Use ulysses_degree alone."
GRADIENTS = "Winnow computes no gradients, so attention ran dense, without it. Sample inside torch.no_grad()."
UNREADABLE = "Winnow could not read the transformer's inputs, so attention ran dense, without it ({})."
UNSEEN = "No attention call reached Winnow. Restore the transformer's own attention processors."


class CurrentForward(NamedTuple):
    forward: Forward
    layout: TokenLayout
    tokens: int


class DiffusersPatch:
    """As a context manager, it is removed at the end."""

    def __init__(self, target: Any, settings: Settings) -> None:
        self._pipeline = None if isinstance(target, nn.Module) else target
        models = _known_transformers(target)
        if self._pipeline is None and settings.dense_steps.counts_from_end:
            raise ValueError(NO_TOTAL)
        self._settings = settings
        self._record: RunRecord | None = None
        self._running: tuple[Run, CountedSchedule] | None = None
        self._current: CurrentForward | None = None
        self._hooks = [TransformerHooks(model, family, self) for model, family in models.items()]

    def __enter__(self) -> "DiffusersPatch":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    @property
    def record(self) -> RunRecord | None:
        """The record of the latest run, or of the present one so far. Reading it waits for the GPU."""
        if self._running is not None:
            self._update_record(*self._running)
        return self._record

    def report(self) -> str:
        """What Winnow did in the latest run, and the error that it measured."""
        if (record := self.record) is None:
            return NOT_RUN
        one = PassReport.of(record, str(record.family))
        title = f"{one.name}, {one.preset}, {counted(one.steps, 'step')}."
        closeness = one.closeness.text.removesuffix(f" {MEASURE_IT}")  # that sentence names a ComfyUI node
        return "\n".join([title, closeness, *one.warnings, *one.suggestions, *one.lines])

    def remove(self) -> None:
        """The model then computes exactly what it did before. The latest report stays."""
        for hooks in self._hooks:
            hooks.remove()
        self.finish_run()
        self._hooks, self._pipeline = [], None

    def begin_forward(self, hooks: TransformerHooks, inputs: Inputs) -> None:
        self._current, family = None, hooks.family
        scheduler = getattr(self._pipeline, "scheduler", None)
        try:
            timestep, tokens = family.timestep(inputs), family.tokens(hooks.model.config, inputs)
        except (AttributeError, IndexError, KeyError, RuntimeError, ValueError) as error:
            warn_once(UNREADABLE.format(repr(error)))
            return
        position = Position(family.noise(timestep), getattr(scheduler, "step_index", None))
        was_stopped = any(one.in_forward for one in self._hooks)
        if self._running is None or was_stopped or not self._running[1].is_continued_by(position, scheduler):
            self.finish_run()
            self._running = self._start_run(hooks, CountedSchedule(self._settings, scheduler, timestep))
        run, schedule = self._running
        ulysses, ring = parallel_degrees(hooks.layers[0][0])
        if ring > 1:
            run.record.winner = RING
        elif torch.is_grad_enabled() and any(weight.requires_grad for weight in hooks.model.parameters()):
            run.record.winner = GRADIENTS
        schedule.move_to(position)
        # Wan 2.2's two transformers share a run, but not their plans.
        forward = run.begin_forward(position.noise, inputs["hidden_states"], window=id(hooks))
        self._current = CurrentForward(forward, tokens.layout(ulysses), tokens.length)

    def attend(self, call: AttentionCall, layer: int, other_backend: bool) -> Tensor | None:
        """Returns None to pass the call through. A processor may also attend to an adapter's tokens, or to a cache."""
        if self._running is None or self._current is None:
            return None
        run, current = self._running[0], self._current
        is_main = call.q_len == call.kv_len == current.tokens
        site = CallSite(current.forward, layer, current.layout if is_main else Cause.UNKNOWN_KIND, (), other_backend)
        return run.attend(call, site, run.route(call, site))[0]

    def finish_run(self) -> None:
        """Frees the plans, and warns of what kept Winnow from working."""
        if self._running is None:
            return
        (run, schedule), self._running, self._current = self._running, None, None
        run.record.stopped = any(hooks.in_forward for hooks in self._hooks)
        for hooks in self._hooks:
            hooks.in_forward = False
        schedule.total = schedule.total or schedule.step + 1
        if not run.record.entries and not run.record.stopped:
            run.record.winner = run.record.winner or UNSEEN
        self._update_record(run, schedule)
        for warning in PassReport.of(run.finish(), "").warnings:
            warn_once(warning)

    def _start_run(self, hooks: TransformerHooks, schedule: CountedSchedule) -> tuple[Run, CountedSchedule]:
        run = Run(self._settings, schedule, len(hooks.layers))
        self._record = run.record
        run.record.family = hooks.family.name
        if schedule.total is None and (self._settings.start_percent > 0 or self._settings.end_percent < 1):
            run.record.note(PERCENTS_OF_NOISE)
        return run, schedule

    @staticmethod
    def _update_record(run: Run, schedule: CountedSchedule) -> None:
        run.record.steps = schedule.steps if schedule.total else schedule.step + 1
        if run.record.winner is not None:
            run.record.note(run.record.winner)
        run.record.close()


def _known_transformers(target: Any) -> dict[nn.Module, Family]:
    parts = [target] if isinstance(target, nn.Module) else getattr(target, "components", {}).values()
    found = {model: family for model in map(uncompiled, parts) if (family := family_of(model))}
    if not found:
        raise TypeError(
            f"Winnow cannot patch a {type(target).__name__}. Give one of these transformers, or a pipeline that has "
            f"loaded one: {', '.join(FAMILIES)}."
        )
    return found
