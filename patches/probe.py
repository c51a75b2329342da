"""Measures ComfyUI's attention on a slice of a call's queries. Its time is proportional to their number."""

import re
from typing import NamedTuple

from ..sampling.stopwatch import Stopwatch
from .call import AttentionFn, ComfyCall, Override

COMFYUI_MODULE = "comfy.ldm.modules.attention"
# Overrides that only swap the backend: KJNodes' Sage and Flash patches, and ComfyUI's Model Attention Backend.
PLAIN_BACKENDS = re.compile(r"attention_override_(sage|flash|pytorch|xformers)$|\.set_model_optimized_attention\.")
MIN_ROWS = 65536  # over all heads and the batch: four waves of 128-row tiles on the largest GPUs
SHARE = 16  # a probe takes at least one query in this many
TRIES = 2  # the first try may compile


class Probe(NamedTuple):
    tries: list[Stopwatch]
    factor: float

    def seconds(self) -> float:
        """The time that the whole call would take."""
        return self.factor * min(watch.seconds() for watch in self.tries)


def can_probe(backend: AttentionFn) -> bool:
    """ComfyUI's own backends keep no state. Another pack's function may count its calls."""
    return getattr(backend, "__module__", None) == COMFYUI_MODULE


def is_plain_backend(override: Override | None) -> bool:
    return bool(PLAIN_BACKENDS.search(getattr(override, "__qualname__", "")))


def probe(backend: AttentionFn, call: ComfyCall) -> Probe:
    rows = max(call.q_len // SHARE, MIN_ROWS // (call.q.shape[0] * call.heads))
    rows = min(call.q_len, 128 * (rows // 128 + 1))
    q, mask = call.q.narrow(2 if call.skip_reshape else 1, 0, rows), call.mask
    if mask is not None and mask.ndim > 1:
        mask = mask[..., :rows, :]
    # Without the options, a backend that falls back to another cannot reach an override.
    keywords = {name: value for name, value in call.keywords.items() if name != "transformer_options"}
    keywords |= call.layout | {"mask": mask}
    tries = []
    for _ in range(TRIES):
        tries.append(Stopwatch(q.device))
        backend(q, call.k, call.v, call.heads, **keywords)
        tries[-1].stop()
    return Probe(tries, call.q_len / rows)
