"""Which path a call takes. A pure function of the call, the settings and the device, so a seed keeps its picture."""

from typing import NamedTuple

from ..kernels.spec.precision import MODES
from ..sampling import causes
from ..sampling.record import CallRecord, Route
from ..sampling.settings import Settings
from ..sampling.tokens import TokenLayout
from .call import ComfyCall
from .families.layers import Layer
from .gains import CPU, int8_gains


class Decision(NamedTuple):
    path: Route
    precision: str | None = None  # None when handed on
    reason: str | None = None  # why it is handed on


def _handed_on(reason: str) -> Decision:
    return Decision(Route.HANDED_ON, reason=reason)


NEEDS_FLOAT32 = _handed_on("the model asks for float32 scores")
FORBIDS_8_BIT = _handed_on("the model forbids 8-bit attention here")
ON_CPU = _handed_on("dense calls gain nothing on the CPU")
IN_16_BIT = _handed_on("16-bit leaves dense calls to ComfyUI")
OTHER_BACKEND = _handed_on("auto leaves dense calls to your own attention backend")
NO_GAIN = _handed_on("8 bits gain nothing at this size on this GPU")
NO_EMPHASIS = _handed_on("nothing to emphasise")
ONLY_CAPTURING = _handed_on("Winnow Capture only watches")


def why_dense(
    settings: Settings, call: ComfyCall, found: TokenLayout | str, layer: Layer, at_step: str | None
) -> str | None:
    """Why the call may not be sparse, or None. `found` is the family's answer, and `at_step` the schedule's."""
    if settings.sparsity is None:
        return causes.SPARSITY_OFF
    if isinstance(found, str):
        return found
    if (tokens := min(call.q_len, call.kv_len)) < settings.min_tokens:
        return f"{tokens} tokens, {causes.UNDER_MIN_TOKENS}"
    if at_step is not None:
        return at_step
    if layer.depth is None and settings.dense_layers.counts_from_end:
        return causes.COUNTING_LAYERS
    if settings.dense_layers.includes(layer.number, layer.depth or 0):
        return causes.IN_DENSE_LAYERS
    return None


def route(settings: Settings, call: ComfyCall, entry: CallRecord, gpu: str, other_backend: bool) -> Decision:
    """`gpu` is one of the architectures in `gains`."""
    if call.unknown:
        return _handed_on(f"Winnow does not know the keyword {call.unknown[0]}")
    if call.needs_float32:
        return NEEDS_FLOAT32
    if entry.why_dense is None:
        return Decision(Route.SPARSE, MODES[settings.precisions[0]].name if call.may_quantize else "16-bit")
    if not settings.precisions and settings.captures and not any(settings.emphasis):
        return ONLY_CAPTURING
    if gpu == CPU:
        return ON_CPU
    chosen = _dense_route(settings, call, gpu, other_backend) if call.may_quantize else FORBIDS_8_BIT
    if chosen.precision is None and entry.emphasised:  # a mask slows PyTorch down, and some backends ignore it
        return Decision(Route.DENSE, "16-bit")
    return chosen


def _dense_route(settings: Settings, call: ComfyCall, gpu: str, other_backend: bool) -> Decision:
    chosen = NO_EMPHASIS
    for precision in settings.precisions:
        if precision == "16-bit":
            chosen = IN_16_BIT
        elif precision == "auto" and other_backend:
            chosen = OTHER_BACKEND
        elif precision == "auto" and not int8_gains(gpu, call):
            chosen = NO_GAIN
        else:
            return Decision(Route.DENSE, MODES[precision].name)
    return chosen
