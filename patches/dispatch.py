"""Runs a routed call on the kernels, or finds out why it must be handed on after all."""

import functools
import logging
import traceback

import comfy.model_management
from torch import Tensor

from ..kernels import pipeline
from ..kernels.sparsity import Sparsity
from ..kernels.support import has_fp8, refusal, uses_triton
from .host_call import HostCall
from .record import Entry, Path, RunRecord

logger = logging.getLogger("winnow")


class Dispatcher:
    """Lives for one run. A kind of call that was refused or has failed is not tried again in it."""

    def __init__(self, record: RunRecord) -> None:
        self._record = record
        self._declined: dict[tuple[object, ...], str] = {}
        self._has_fp8 = functools.cache(has_fp8)

    def attend(self, host: HostCall, precision: str, sparsity: Sparsity | None, entry: Entry) -> Tensor | None:
        """The output in the host's layout, or None to hand the call on. Either way `entry` says what happened."""
        kind = (host.signature(), precision, sparsity is None)
        entry.reason = self._declined.get(kind)
        if entry.reason is not None:
            return None
        try:
            out = self._run(host, precision, sparsity, entry)
        except comfy.model_management.InterruptProcessingException:  # an Exception in older hosts
            raise
        except Exception as error:
            # As text: a log handler may keep its records, and one that held the exception would hold its tensors.
            logger.debug("Winnow's kernels failed:\n%s", traceback.format_exc())
            _release_frames(error)
            if comfy.model_management.is_oom(error):
                # If the host's attention does not fit either, its error reaches ComfyUI.
                entry.reason = "out of memory"
                self._record.note("Memory ran out, so this seed may not repeat exactly.")
                return None
            self._record.note("Start ComfyUI with --verbose to see the failure's traceback.")
            out, entry.reason = None, f"failed with {type(error).__name__}: {str(error)[:300]}"
        if entry.reason is not None:
            self._declined[kind] = entry.reason
        return out

    def _run(self, host: HostCall, precision: str, sparsity: Sparsity | None, entry: Entry) -> Tensor | None:
        lacks_fp8 = precision == "fp8" and not self._has_fp8(host.q.device)
        call = host.to_kernel_call("int8" if lacks_fp8 else precision, sparsity)
        entry.reason = refusal(call)
        if entry.reason is not None:
            return None
        result = pipeline.run(call)
        out = host.to_host_output(result.out)
        entry.triton = uses_triton(call)
        entry.path, entry.precision = Path.DENSE if sparsity is None else Path.SPARSE, call.precision
        if result.density is not None:
            self._record.defer_density(entry, result.density)
        if lacks_fp8:
            self._record.note("FP8 needs an RTX 40 or newer (compute capability 8.9), so int8 ran in its place.")
        return out


def _release_frames(error: BaseException | None) -> None:
    """Free the failed call's scratch now, before the host's attention needs the memory.

    A traceback holds each frame's tensors, and an exception outlives its `except` block if a retry loop or a cache has
    kept it. The exceptions that led to this one hold frames too.
    """
    if error is not None and error.__traceback__ is not None:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        _release_frames(error.__cause__)
        _release_frames(error.__context__)
