"""Which path a call takes. A pure function of the call, the settings and the device, so a seed keeps its picture."""

from typing import NamedTuple

from .host_call import HostCall
from .layers import Layer
from .record import Path
from .settings import Settings

AUTO_PRECISION = "int8"
AUTO_MIN_DENSE_TOKENS = 8192


class Route(NamedTuple):
    path: Path
    precision: str | None = None  # None when handed on
    reason: str | None = None  # why it is handed on


def why_dense(settings: Settings, call: HostCall, is_self: bool, layer: Layer, at_this_step: str | None) -> str | None:
    """Why the call may not be sparse, or None. `at_this_step` is the schedule's answer."""
    if settings.sparsity is None:
        return "sparsity is off"
    if not is_self:
        return "cross-attention"
    if call.q_len < settings.min_tokens:
        return f"{call.q_len} tokens, under min_tokens"
    if at_this_step is not None:
        return at_this_step
    if layer.depth is None and settings.dense_layers.counts_from_end:
        return "counting the layers for dense_layers"
    if settings.dense_layers.includes(layer.number, layer.depth or 0):
        return "in dense_layers"
    return None


def route(settings: Settings, call: HostCall, *, sparse: bool, on_cpu: bool, other_backend: bool) -> Route:
    if call.needs_float32:
        return _hand_on("the model asks for float32 scores")
    if sparse:
        return Route(Path.SPARSE, _resolve(settings.precisions[0]) if call.may_quantize else "16-bit")
    if not call.may_quantize:
        return _hand_on("the model forbids 8-bit attention here")
    if on_cpu:
        return _hand_on("dense calls gain nothing on the CPU")
    for precision in settings.precisions:
        reason = _why_not_dense_kernels(precision, call, other_backend)
        if reason is None:
            return Route(Path.DENSE, _resolve(precision))
    return Route(Path.HANDED_ON, reason=reason)


def dense_kernels_gain(q_len: int, kv_len: int) -> bool:
    """Whether 8-bit dense attention repays its quantising at this shape; `auto` asks nothing else about speed."""
    return min(q_len, kv_len) >= AUTO_MIN_DENSE_TOKENS


def _why_not_dense_kernels(precision: str, call: HostCall, other_backend: bool) -> str | None:
    if precision == "16-bit":
        return "16-bit leaves dense calls to ComfyUI"
    if precision == "auto" and other_backend:
        return "auto leaves dense calls to your own attention backend"
    if precision == "auto" and not dense_kernels_gain(call.q_len, call.kv_len):
        return "too short to gain from 8 bits"
    return None


def _resolve(precision: str) -> str:
    return AUTO_PRECISION if precision == "auto" else precision


def _hand_on(reason: str) -> Route:
    return Route(Path.HANDED_ON, reason=reason)
