"""Guiders that run two models in one pass, as ComfyUI's Dual Model CFG Guider does. Each follows its own node.

Such a guider gives both models the options and the wrappers of the first. So the first model's run must leave the
second alone, and the second model's run starts from its callbacks, which are all of its own that ComfyUI calls.
"""

import contextlib
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import (
    CallbacksMP,
    WrapperExecutor,
    WrappersMP,
    get_wrappers_with_key,
)
from torch import Tensor

from ..sampling.record import RunRecord
from .call import SLOT, Override, put_override
from .history import Captures
from .run import ComfyRun

KEY = "winnow"  # of Winnow's wrappers and callbacks
RUNNING_KEY = "winnow_running"  # in the options of a pass: its `Pass`


@dataclass
class Pass:
    runs: dict[object, ComfyRun] = field(default_factory=dict)  # by the sampling wrapper of each model's node

    def close(self) -> tuple[RunRecord, Captures]:
        """What the finished runs did, as one record."""
        first, *others = runs = list(self.runs.values())
        self.runs.clear()
        record = first.record
        for other in (run.record for run in others):
            record = replace(
                record,
                entries=record.entries + other.entries,
                notes=list(dict.fromkeys(record.notes + other.notes)),
                warm_up_seconds=record.warm_up_seconds + other.warm_up_seconds,
            )
        return record, {node: answer for run in runs for node, answer in run.captures.items()}


def for_own_model(run: ComfyRun, patcher: ModelPatcher, previous: Override | None) -> Callable[..., Tensor]:
    """The run's APPLY_MODEL wrapper. Any other model gets the attention that it would have had without Winnow."""
    nodes = patcher.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)

    def apply_model(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
        model = executor.class_obj
        owner = model.current_patcher or patcher  # each further GPU has a copy of the model, with the same wrappers
        if model is patcher.model or owner.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY) == nodes:
            return run.apply_model(executor, *args, **kwargs)
        return _run_with(lambda found: previous if found is run.override else found, executor, *args, **kwargs)

    return apply_model


class SecondModel:
    """Runs a node's model while it takes part in another model's pass."""

    def __init__(self, wrapper: Any) -> None:
        self._wrapper, self._running = wrapper, contextlib.ExitStack()

    def listen_to(self, patcher: ModelPatcher) -> None:
        for event, callback in {CallbacksMP.ON_PREPARE_STATE: self._start, CallbacksMP.ON_CLEANUP: self._end}.items():
            patcher.remove_callbacks_with_key(event, KEY)
            patcher.add_callback_with_key(event, KEY, callback)

    def _start(self, patcher: ModelPatcher, timestep: Tensor, model_options: dict[str, Any] | None = None) -> None:
        """ComfyUI calls it before each evaluation, with the options that both models share."""
        shared = (model_options or {}).get("transformer_options", {})
        joined: Pass | None = shared.get(RUNNING_KEY)
        if "sample_sigmas" not in shared or (joined is not None and self._wrapper in joined.runs):
            return
        running = self._wrapper.running(patcher, dict(patcher.model_options), shared["sample_sigmas"], joined)
        _, own = self._running.enter_context(running)

        def use_own_override(executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Tensor:
            is_own = executor.class_obj is patcher.model
            return _run_with(lambda found: own.get(SLOT) if is_own else found, executor, *args, **kwargs)

        wrappers = shared.setdefault("wrappers", {}).setdefault(WrappersMP.APPLY_MODEL, {})
        wrappers[self] = [use_own_override, *get_wrappers_with_key(WrappersMP.APPLY_MODEL, KEY, own)]
        self._running.callback(wrappers.pop, self)
        if joined is None:
            shared[RUNNING_KEY] = own[RUNNING_KEY]
            self._running.callback(shared.pop, RUNNING_KEY)

    def _end(self, patcher: ModelPatcher) -> None:
        """ComfyUI calls it in a `finally`, so the run learns of an error or a cancel."""
        self._running.__exit__(*sys.exc_info())


def _run_with(
    choose_override: Callable[[Override | None], Override | None],
    executor: WrapperExecutor,
    x: Tensor,
    t: Tensor,
    c_concat: Tensor | None = None,
    c_crossattn: Tensor | None = None,
    control: Any = None,
    transformer_options: dict[str, Any] | None = None,
    **conds: Any,
) -> Tensor:
    """Goes on with a forward, under the override that is chosen in place of the one in its options."""
    options = dict(transformer_options or {})
    put_override(options, choose_override(options.get(SLOT)))
    return executor(x, t, c_concat, c_crossattn, control, options, **conds)
