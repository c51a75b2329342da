"""Watches a sampler from outside, and logs and files its pass when that ends."""

import logging
import sys
import time
from typing import Any

import comfy.model_management
from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import WrapperExecutor, WrappersMP, add_wrapper_with_key

from ...report.passes import PassReport
from ...report.speed import SamplerFacts
from ...sampling.record import RunRecord
from ..history import Captures, file_pass

logger = logging.getLogger("winnow")


class SamplerWatch:
    """Made when the pass starts. `options` are that pass's own transformer options."""

    def __init__(self, patcher: ModelPatcher, options: dict[str, Any]) -> None:
        self._patcher = patcher
        self._started = self._loaded = time.perf_counter()
        add_wrapper_with_key(WrappersMP.SAMPLER_SAMPLE, "winnow", self._sample, options)

    def report(self, record: RunRecord, captures: Captures) -> None:
        """Call it in the `finally` around the sampler, once the record is closed, which waits for the GPU."""
        patcher = self._patcher
        on_gpu = patcher.load_device != patcher.offload_device
        facts = SamplerFacts(
            seconds=time.perf_counter() - self._loaded,
            loading_seconds=self._loaded - self._started,
            offloaded=1 - patcher.loaded_size() / patcher.model_size() if on_gpu else 0.0,
            has_context_windows=patcher.model_options.get("context_handler") is not None,
            cancelled=isinstance(sys.exc_info()[1], comfy.model_management.InterruptProcessingException),
        )
        report = PassReport.of(record, type(patcher.model).__name__, facts)
        logger.log(logging.WARNING if report.warnings else logging.INFO, "%s", report.log_line)
        file_pass(report, captures)

    def _sample(self, executor: WrapperExecutor, *args: Any, **kwargs: Any) -> Any:
        """ComfyUI's SAMPLER_SAMPLE wrapper, which runs once the model is loaded."""
        self._loaded = time.perf_counter()
        return executor(*args, **kwargs)
