"""Puts Winnow on a clone of a model, and on top of the attention overrides of each of its sampling passes.

ComfyUI has one slot for an override, and a later node may overwrite it. So the override that does the work goes in
when a pass starts, on that pass's own copy of the options; no state outlives the pass but its record, and the
list of files that count against a capture's limit.
"""

import functools
import logging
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
from .call import SLOT, AttentionFn, Override, pass_through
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
from .patch_names import name_of
from .reporting.sampler import SamplerWatch
from .run import ComfyRun

KEY = "winnow"
RUNNING_KEY = "winnow_running"  # in the options of a pass

logger = logging.getLogger("winnow")


def patch_model(model: ModelPatcher, settings: Settings) -> ModelPatcher:
    clone = model.clone()
    for earlier in clone.get_wrappers(WrappersMP.OUTER_SAMPLE, KEY):
        settings = settings.after(earlier.settings)
    clone.remove_wrappers_with_key(WrappersMP.OUTER_SAMPLE, KEY)
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, KEY, SamplingWrapper(settings))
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
        options = copy_nested_dicts(original.get("transformer_options", {}))
        previous = without_passthrough(options.get(SLOT))
        settings, notes = resolve_conflicts(self.settings, patcher)
        # model_sampling is read now, and not when the node ran, because a shift node may come after ours.
        schedule = Schedule(settings, sigmas.tolist(), patcher.get_model_object("model_sampling").percent_to_sigma)
        run = ComfyRun(settings, schedule, patcher.model.diffusion_model, previous)
        run.record.notes += notes
        run.takeover.before_sampling(patcher.object_patches)
        _install(run, options, original, previous)
        watch = SamplerWatch(patcher, options)
        guider.model_options = original | {"transformer_options": options}
        try:
            with reserving_memory(patcher.model, settings, (kwargs.get("latent_shapes") or [noise.shape])[0]):
                return executor(noise, latent_image, sampler, sigmas, *args, **kwargs)
        except BaseException:
            run.record.stopped = True
            raise
        finally:
            guider.model_options = original
            self.last_record = record = run.finish()
            with log_and_ignore("report a pass"):
                watch.report(record, run.captures)


def _install(run: ComfyRun, options: dict[str, Any], model_options: dict[str, Any], previous: Override | None) -> None:
    options[RUNNING_KEY] = True
    breaks_graphs = must_break_graphs(model_options, previous)
    if breaks_graphs and forbids_breaks(model_options):
        options[SLOT] = previous or _no_override
        run.record.winner = "cudagraphs" if previous is None else name_of(previous)
        run.record.note(f"Winnow did not run: beside {run.record.winner} it needs fullgraph turned off when compiling.")
        return
    options[SLOT] = run.override = override_for(run.attention, breaks_graphs)
    # The backend that all known families call. Taken now, as some guidance nodes rebind the name inside a block.
    backend = comfy.ldm.modules.attention.optimized_attention
    if run.record.family is not None and hasattr(backend, "container_function"):
        options[SLOT].container_function = container_function_for(options[SLOT], run.attend_containers, backend)
    add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, run.apply_model, options)
    if COMPILE_KEY in model_options and run.record.family is not None:
        add_wrapper_with_key(WrappersMP.APPLY_MODEL, KEY, functools.partial(with_own_graphs, breaks_graphs), options)


def _no_override(backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
    return backend(*args, **kwargs)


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
