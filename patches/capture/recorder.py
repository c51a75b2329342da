"""One WinnowCapture node through one sampling pass: it saves the calls that were named, then says how that went."""

import logging
import threading
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from ...report.answer import Answer, Tone, counted
from ...sampling.call import CallSite
from ...sampling.schedule import Schedule
from ...sampling.tokens import TokenLayout
from ..call import ComfyCall
from ..capture_file import Capture, write_capture
from ..compat import pause_malloc_graph
from ..environment import command_line
from ..pieces.calls import PIECE_KEY, HeadGatherer
from .request import MEGABYTE, CaptureRequest

FILES_IN_COMMAND = 8

logger = logging.getLogger("winnow")

PROMPT = 0  # ComfyUI's number for the positive condition


class Recorder:
    def __init__(
        self, request: CaptureRequest, schedule: Schedule, layers: int, family: str | None, model: str
    ) -> None:
        self._request, self._schedule, self._layers = request, schedule, layers
        self.node = request.node
        self._labels = {"family": family, "model": model}
        self._files: dict[tuple[int, int], Path] = {}  # by step and layer
        self._gatherers: dict[tuple[int, int], HeadGatherer] = defaultdict(HeadGatherer)  # by step and layer
        self._number: int | None = None  # in the names of this pass's files
        self._saw_main_attention = False
        self._why_stopped: str | None = None
        self._lock = threading.Lock()  # several GPUs may evaluate at once

    def see(self, call: ComfyCall, site: CallSite, options: Mapping[str, Any]) -> None:
        """Saves the call if it was asked for. It only reads the tensors, and raises no error."""
        step, steps, layer, tokens = site.forward.step, self._schedule.steps, site.layer, site.tokens
        if layer is None or not isinstance(tokens, TokenLayout):
            return
        if call.unknown_keyword or call.needs_float32:  # a file could not say what these mean
            return
        self._saw_main_attention = True
        request = self._request
        if not (request.steps.includes(step, steps) and request.layers.includes(layer, self._layers)):
            return
        with self._lock, pause_malloc_graph():
            try:
                if self._why_stopped is None and (step, layer) not in self._files and has_prompt(options):
                    if (whole := self._gatherers[step, layer].add(call, options.get(PIECE_KEY))) is None:
                        return
                    del self._gatherers[step, layer]
                    place = {"step": step, "steps": steps, "layer": layer, "layers": self._layers or None}
                    self._save(prompts_item(whole, tokens, options, **place, **self._labels), step, layer)
            except Exception as error:
                cause = " ".join(str(error).split()).rstrip(".") or type(error).__name__
                self._why_stopped = (
                    f"It could not save step {step}, layer {layer}, and stopped: {cause}. Check that the output "
                    "folder is writable and has room, or lower max_megabytes. The render is not affected."
                )

    def finish(self, interrupted: bool) -> Answer:
        """Logs the pass's one line, and returns the same for the node to show."""
        paths, problem = list(self._files.values()), self._why_stopped
        if not paths:
            why = problem or ("The pass stopped first." if interrupted else self._why_idle())
            logger.warning("Winnow Capture saved nothing. %s", why)
            return Answer("Capture", "Saved nothing", (why,), "warning")
        amount = f"{counted(len(paths), 'call')} ({_megabytes(sum(self._request.saved[path] for path in paths))})"
        which = f"the first {FILES_IN_COMMAND}" if len(paths) > FILES_IN_COMMAND else "what it saved"
        sentences = *filter(None, [problem]), f"To bench {which}, run:"
        command, folder = command_line("bench", *paths[:FILES_IN_COMMAND]), paths[0].parent
        line = " ".join([f"Winnow Capture saved {amount} in {folder}.", *sentences, command])
        logger.log(logging.WARNING if problem else logging.INFO, "%s", line)
        tone: Tone = "warning" if problem else "good"
        return Answer("Capture", f"Saved {amount}", (f"In {folder}.", *sentences), tone, command)

    def _save(self, capture: Capture, step: int, layer: int) -> None:
        request, room, size = self._request, self._request.room(), capture.file_bytes
        if size <= room:
            self._write(capture, step, layer)
            return
        fix = "raise it, or delete this node's earlier captures" if room < request.limit else "raise it"
        needs = f"step {step}, layer {layer} needs {_megabytes(size)}"
        if size > request.limit and (part := heads_within(capture, room)) is not None:
            self._write(part, step, layer)
            needs += f", so its file has {part.q.shape[1]} of the {capture.q.shape[1]} heads"
        self._why_stopped = f"It stopped at max_megabytes, {request.max_megabytes:.10g}: {needs}. For more, {fix}."

    def _write(self, capture: Capture, step: int, layer: int) -> None:
        prefix = self._request.prefix
        folder = prefix.folder()
        number = prefix.next_number()
        self._number = self._number or number
        while True:
            path = folder / prefix.name(self._number, step, layer)
            try:
                write_capture(capture, path)
                break
            except FileExistsError:  # another ComfyUI shares the folder
                self._number += 1
        self._request.saved[path] = path.stat().st_size
        self._files[step, layer] = path

    def _why_idle(self) -> str:
        if self._request.steps.misses(self._schedule.steps):
            return f"steps names none of this sampler's steps, which are 0 to {self._schedule.steps - 1}."
        if not self._saw_main_attention:
            return "It saw no self-attention that Winnow could take: Winnow Report says why."
        if self._request.layers.misses(self._layers):
            return f"layers names none of this model's layers, which are 0 to {self._layers - 1}."
        return "Those layers did not reach it at those steps, as when a cache skips them. Name others."


def _megabytes(size: int) -> str:
    return f"{size / MEGABYTE:,.1f} MB"


def has_prompt(options: Mapping[str, Any]) -> bool:
    """Whether this forward has the positive condition. When memory is short, each condition has its own forward."""
    return PROMPT in _conditions(options)


def prompts_item(call: ComfyCall, tokens: TokenLayout, options: Mapping[str, Any], **labels: Any) -> Capture:
    """Views of the first item that the prompt conditions. Under CFG the negative's would double the file."""
    whole, conditions = call.to_kernel_call("16-bit", None), _conditions(options)
    batch, heads = whole.q.shape[:2]
    item = conditions.index(PROMPT) * (batch // len(conditions))
    q, k, v = (x[item : item + 1] for x in (whole.q, whole.k, whole.v))
    mask = None if whole.mask is None else _compact(whole.mask, batch, item)
    scale = None if call.scale is None else float(call.scale)
    labels |= {"source_batch": batch, "source_heads": heads}
    return Capture(q, k, v, mask, scale, tokens.spans, tokens.grid, call.may_quantize, **labels)


def heads_within(capture: Capture, size: float) -> Capture | None:
    """As many of the first heads as fit in `size` bytes, if any. Heads are independent, so each is exact alone."""
    group = capture.q.shape[1] // capture.k.shape[1]
    for kv_heads in range(capture.k.shape[1], 0, -1):
        q, mask = capture.q[:, : kv_heads * group], capture.mask
        mask = None if mask is None else mask[:, : kv_heads * group]
        part = replace(capture, q=q, k=capture.k[:, :kv_heads], v=capture.v[:, :kv_heads], mask=mask)
        if part.file_bytes <= size:
            return part
    return None


def _conditions(options: Mapping[str, Any]) -> list[int]:
    """ComfyUI's number for the condition of each equal chunk of the batch."""
    return list(options.get("cond_or_uncond") or [PROMPT])


def _compact(mask: Tensor, batch: int, item: int) -> Tensor:
    """The item's mask in 4-D, without the axes that `expand` made: written out, they could outweigh q, k and v."""
    mask = mask[(None,) * (4 - mask.ndim)].expand(batch, -1, -1, -1)[item : item + 1]
    return mask[tuple(slice(None if stride else 1) for stride in mask.stride())]
