"""Puts Winnow on a clone of a model, and on top of the attention overrides of each of its sampling passes.

ComfyUI has one slot for an override, and a later node may overwrite it. So the override that does the work goes in
when a pass starts, on that pass's own copy of the options; no state outlives the pass but its record, and the
list of files that count against a capture's limit.
"""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import comfy.ldm.modules.attention
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key, copy_nested_dicts
from torch import Tensor

from ..sampling.emphasis import Emphasis
from ..sampling.errors import log_and_ignore
from ..sampling.record import RunRecord
from ..sampling.schedule import Schedule
from ..sampling.settings import Settings
from .call import SLOT, AttentionFn, Override, pass_through, put_override
from .capture.request import CaptureRequest
from .compile import (
    COMPILE_KEY,
    container_function_for,
    forbids_breaks,
    must_break_graphs,
    override_for,
    with_own_graphs,
)
from .conflicts import resolve_conflicts
from .memory import reserving_memory
from .own_attention import named_attentions
from .patch_names import name_of
from .reporting.sampler import SamplerWatch
from .run import ComfyRun
from .second_model import KEY, RUNNING_KEY, Pass, SecondModel, for_own_model

SAMPLED_KEY = "winnow_sampled"  # in a sampler's model options, once it has made a pass

logger = logging.getLogger("winnow")


def patch_model(model: ModelPatcher, settings: Settings) -> ModelPatcher:
    clone = model.clone()
    for earlier in clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        settings = settings.after(earlier.settings)
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    wrapper = SamplingWrapper(settings)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, wrapper)
    SecondModel(wrapper).listen_to(clone)
    options = clone.model_options.setdefault("transformer_options", {})
    options[SLOT] = PassthroughOverride(without_passthrough(options.get(SLOT)))
    return clone


def emphasise(model: ModelPatcher, emphasis: Emphasis) -> ModelPatcher:
    return patch_model(model, Settings.from_emphasis(emphasis)) if any(emphasis) else model.clone()


def capture(model: ModelPatcher, request: CaptureRequest) -> ModelPatcher:
    return patch_model(model, Settings.from_capture(request))


def last_record(model: ModelPatcher) -> RunRecord | None:
    """The record of the latest sampling pass through this model's Winnow nodes, if there was one."""
    wrappers = model.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY)
    return wrappers[0].last_record if wrappers else None


class SamplingWrapper:
    """ComfyUI's OUTER_SAMPLE wrapper: one `ComfyRun` for each pass, and one log line at its end, cancelled or not."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.last_record: RunRecord | None = None

    def __call__(
        self,
        executor: WrapperExecutor,
        noise: Tensor,
        latent_image: Tensor,
        sampler: Any,
        sigmas: Tensor,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        guider = executor.class_obj
        patcher, original = guider.model_patcher, guider.model_options
        shape = (kwargs.get("latent_shapes") or [noise.shape])[0]
        has_mask = (args[0] if args else kwargs.get("denoise_mask")) is not None
        with (
            self.running(patcher, original, sigmas) as (settings, options),
            reserving_memory(patcher.model, settings, options[RUNNING_KEY].runs[self].saver, shape, has_mask),
        ):
            guider.model_options = original | {"transformer_options": options}
            try:
                return executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
            finally:
                guider.model_options = original

    @contextlib.contextmanager
    def running(
        self, patcher: ModelPatcher, model_options: dict[str, Any], sigmas: Tensor, joined: Pass | None = None
    ) -> Iterator[tuple[Settings, dict[str, Any]]]:
        """Gives the settings and the transformer options of a run. One that has `joined` a pass is reported with it.

        `model_options` are the sampler's own copy, which lasts for one execution of its node.
        """
        options = copy_nested_dicts(model_options.get("transformer_options", {}))
        previous = without_passthrough(options.get(SLOT))
        settings, notes = resolve_conflicts(self.settings, patcher)
        # model_sampling is read now, and not when the node ran, because a shift node may come after ours.
        schedule = Schedule(settings, sigmas.tolist(), patcher.get_model_object("model_sampling").percent_to_sigma)
        run = ComfyRun(settings, schedule, patcher.model.diffusion_model, previous)
        run.record.notes += notes
        run.takeover.may_warn = not model_options.get(SAMPLED_KEY)
        run.takeover.before_sampling(patcher.object_patches)
        options[RUNNING_KEY] = this_pass = joined or Pass()
        this_pass.runs[self] = run
        _install(run, patcher, options, model_options, previous)
        watch = SamplerWatch(patcher, options)
        try:
            yield settings, options
        except BaseException:
            run.record.stopped = True
            raise
        finally:
            record = run.finish()
            # A forecasting node samples again from the outputs that it has stored, which is no pass of the model.
            if record.entries or record.stopped or not model_options.get(SAMPLED_KEY):
                self.last_record, model_options[SAMPLED_KEY] = record, True
                if joined is None:
                    with log_and_ignore("report a pass"):
                        watch.report(*this_pass.close())


def _install(
    run: ComfyRun,
    patcher: ModelPatcher,
    options: dict[str, Any],
    model_options: dict[str, Any],
    previous: Override | None,
) -> None:
    rival = previous or next(iter(named_attentions(patcher)), None)
    if COMPILE_KEY in model_options:
        run.saver.step_aside()
    breaks_graphs = must_break_graphs(model_options, rival)
    if breaks_graphs and forbids_breaks(model_options):
        put_override(options, previous)
        run.record.winner = "cudagraphs" if rival is None else name_of(rival)
        run.record.note(f"Winnow did not run: beside {run.record.winner} it needs fullgraph turned off when compiling.")
        return
    options[SLOT] = run.override = override_for(run.attention, breaks_graphs)
    # The backend that all known families call. Taken now, as some guidance nodes rebind the name inside a block.
    backend = comfy.ldm.modules.attention.optimized_attention
    if run.record.family is not None and hasattr(backend, "container_function"):
        options[SLOT].container_function = container_function_for(options[SLOT], run.attend_containers, backend)
    add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, for_own_model(run, patcher, previous), options)
    if COMPILE_KEY in model_options and run.record.family is not None:
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, functools.partial(with_own_graphs, breaks_graphs), options)


class PassthroughOverride:
    """Holds the slot between passes, and passes every call through.

    During a pass it is reached only if a later node chained to it, by calls that the pass has already declined.
    At any other time the model is being run by a sampler that skips ComfyUI's wrappers, and the user is told.
    """

    def __init__(self, previous: Override | None) -> None:
        self.previous = previous
        self._warned = False

    def __call__(self, backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
        if not self._warned and RUNNING_KEY not in (kwargs.get("transformer_options") or {}):
            self._warned = True
            logger.warning(
                "Winnow is idle: this sampler runs the model without ComfyUI's sampling wrappers. "
                "Use KSampler or SamplerCustomAdvanced."
            )
        return pass_through(self.previous, backend, args, kwargs)


def without_passthrough(override: Override | None) -> Override | None:
    return override.previous if isinstance(override, PassthroughOverride) else override
