"""The adapter's entry point, which imports without diffusers. It gives each forward to the run of its own request."""

import contextlib
import threading
import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..kernels.library.fallback import warn_once
from ..sampling.record import RunRecord
from ..sampling.settings import Settings
from ..serving.inputs import settings_from
from ..serving.run import GRADIENTS
from .families import Family, Inputs, transformers_in
from .layout import parallel_degrees
from .request import Request, pipelines_request
from .run import DiffusersRun

NOT_RUN = "The transformer has not run since it was patched."
RING = "Ring attention splits the keys among GPUs, so it ran dense, without Winnow. Use ulysses_degree alone."
UNREADABLE = "Winnow could not read the transformer's inputs, so attention ran dense, without it ({})."


def patch_diffusers(transformer: Any, *, family: Family | None = None, **inputs: Any) -> "DiffusersPatch":
    """Give the main self-attention of a diffusers transformer, or of every transformer in a pipeline, to Winnow.

    `inputs` are those of the Winnow Attention node, and `family` describes a model that Winnow does not know. An
    earlier patch of the same transformer is removed.
    """
    return DiffusersPatch(transformer, family, settings_from(inputs))


class _Thread(threading.local):
    def __init__(self) -> None:
        self.own_loop = Request()  # for the forwards that no pipeline makes
        self.run: DiffusersRun | None = None  # that of the latest forward


class DiffusersPatch:
    """Any number of threads and pipelines may use it at once. As a context manager, it is removed at the end."""

    def __init__(self, target: Any, family: Family | None, settings: Settings) -> None:
        from .hooks import TransformerHooks

        self._pipeline, self._settings = None if isinstance(target, nn.Module) else target, settings
        self.thread, self._runs = _Thread(), weakref.WeakSet[DiffusersRun]()
        self._latest: DiffusersRun | None = None
        self._hooks = [TransformerHooks(*found, self) for found in transformers_in(target, family).items()]

    def __enter__(self) -> "DiffusersPatch":
        return self

    def __exit__(self, *error: object) -> None:
        self.remove()

    @property
    def record(self) -> RunRecord | None:
        """Of this thread's latest run, or of any thread's if this one has had none. Reading it waits for the GPU."""
        return run.read_record() if (run := self.thread.run or self._latest) else None

    def report(self) -> str:
        """What Winnow did in the same run, and the error that it measured."""
        return run.report() if (run := self.thread.run or self._latest) else NOT_RUN

    @contextlib.contextmanager
    def request(self, scheduler: Any = None) -> Iterator[None]:
        """Makes one run of the forwards in a loop of your own. `scheduler`, if it is given, counts their steps."""
        outer, self.thread.own_loop = self.thread.own_loop, Request(scheduler)
        try:
            yield
        finally:
            self.thread.own_loop.finish()
            self.thread.own_loop = outer

    def remove(self) -> None:
        """The model then computes exactly what it did before. The latest report stays."""
        while self._hooks:
            self._hooks.pop().remove()
        self._pipeline = None
        for run in list(self._runs):
            run.close()

    def begin_forward(self, hooks: Any, inputs: Inputs) -> None:
        """The `TransformerHooks` of each transformer call this."""
        family, self.thread.run = hooks.family, None
        try:
            timestep, tokens = family.timestep(inputs), family.tokens(hooks.model.config, inputs)
            latent, sigma = inputs["hidden_states"], family.noise(timestep)
        except (AttributeError, IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
            warn_once(UNREADABLE.format(repr(error)))
            return
        request = pipelines_request() or self.thread.own_loop
        run = request.runs.get(id(self))
        if run is None or not run.is_continued_by(request.scheduler, timestep, sigma):
            if run is not None:
                run.close()
            scheduler = request.scheduler or self._waiting_scheduler()
            run = DiffusersRun(self._settings, len(hooks.layers), family.name, scheduler, timestep)
            self._runs.add(run)
        request.runs[id(self)] = self.thread.run = self._latest = run
        ulysses, ring = parallel_degrees(hooks.layers[0][0])
        if ring > 1:
            run.note_obstacle(RING)
        elif torch.is_grad_enabled() and any(weight.requires_grad for weight in hooks.model.parameters()):
            run.note_obstacle(GRADIENTS)
        run.move_to(timestep, sigma)
        # Wan 2.2's two transformers share a run, but not their plans.
        run.current = run.begin_forward(max(sigma, 0), latent, window=id(hooks)), tokens, tokens.layout(ulysses)

    def _waiting_scheduler(self) -> Any:
        """The patched pipeline's, if the user's own loop has set its timesteps and has not yet taken a step."""
        scheduler = getattr(self._pipeline, "scheduler", None)
        is_waiting = getattr(scheduler, "num_inference_steps", None) and getattr(scheduler, "step_index", None) is None
        return scheduler if is_waiting else None
