"""Watches a sampler from outside, and logs and files its pass when that ends."""

import logging
import sys
import time
from typing import Any

import comfy.model_management
import torch
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key

from ...report.passes import PassReport
from ...report.speed import SamplerFacts
from ...sampling.errors import log_and_ignore
from ...sampling.record import RunRecord
from ..history import Captures, file_pass, watch_samplers
from .runs import follow_prompt

STEP_CACHE = "easycache"  # the key in the options of both EasyCache and LazyCache

logger = logging.getLogger("winnow")


class SamplerWatch:
    """Made when the pass starts. `options` are that pass's own transformer options."""

    def __init__(self, patcher: ModelPatcher, options: dict[str, Any]) -> None:
        self._patcher, self._has_step_cache = patcher, STEP_CACHE in options
        watch_samplers()
        self._started = self._loaded = time.perf_counter()
        add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "winnow", self._sample, options)

    def report(self, record: RunRecord, captures: Captures) -> None:
        """Call it in the `finally` around the sampler, once the record is closed, which waits for the GPU."""
        patcher = self._patcher
        device, on_gpu = patcher.load_device, patcher.load_device != patcher.offload_device
        on_nvidia = device.type == "cuda" and torch.version.cuda
        facts = SamplerFacts(
            seconds=time.perf_counter() - self._loaded,
            paced_seconds=follow_prompt().take_paced_seconds(),
            loading_seconds=self._loaded - self._started,
            offloaded=1 - patcher.loaded_size() / patcher.model_size() if on_gpu else 0.0,
            capability=torch.cuda.get_device_capability(device) if on_nvidia else None,
            has_float_weights=not any(map(_multiplies_integers, patcher.model.diffusion_model.modules())),
            can_add_step_cache=not self._has_step_cache and _ran_every_layer(record),
            has_context_windows=patcher.model_options.get("context_handler") is not None,
            cancelled=isinstance(sys.exc_info()[1], comfy.model_management.InterruptProcessingException),
            in_comfyui=True,
        )
        report = PassReport.of(record, type(patcher.model).__name__, facts)
        with log_and_ignore("file a pass"):
            report = file_pass(report, captures)
        logger.log(logging.WARNING if report.warnings or report.speed.slower else logging.INFO, "%s", report.log_line)

    def _sample(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's SAMPLER_SAMPLE wrapper, which runs once the model is loaded."""
        self._loaded = time.perf_counter()
        return executor(*args, **kwargs)


def _multiplies_integers(module: torch.nn.Module) -> bool:
    """True also for another pack's integer layers, which keep plain INT8 weights."""
    if str(getattr(module, "quant_format", None)).startswith(("int", "convrot")):
        return True
    return any(weight.dtype == torch.int8 for weight in module.parameters(recurse=False))


def _ran_every_layer(record: RunRecord) -> bool:
    """Another pack's cache shows as steps or layers that never ran."""
    ran = {(entry.step, entry.layer) for entry in record.entries if entry.layer is not None}
    return len(ran) >= record.steps * record.layers
