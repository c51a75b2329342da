"""Stand-ins for a module: shallow copies whose weights are ready on the device, for as long as its pieces take.

ComfyUI fetches, dequantises and patches a layer's weight each time that the layer runs. A stand-in pays for that once,
and its parts can be swapped without touching the model.
"""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from typing import Any

import comfy.model_management
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..patch_names import function_of, module_of

PROBE_ROWS = 2


class MustRunWhole(Exception):
    """The message completes the sentence "It ran whole, because ...", for the user."""


def replacement_of(module: nn.Module, method: str = "forward") -> Callable[..., Any] | None:
    """What another pack has put in this method's place, on the module or on ComfyUI's class."""
    found = getattr(module, method)
    function = function_of(found)
    if function is not getattr(type(module), method, None):
        return found
    is_stock = module_of(function).startswith(("comfy.", "torch."))
    return found if type(module).__module__.startswith("comfy.ldm.") and not is_stock else None


def stand_in(module: nn.Module, **attributes: Any) -> Any:
    """A shallow copy with these attributes, which runs its class's `forward` unless it is given another."""
    copy = object.__new__(type(module))
    vars(copy).update({name: value for name, value in vars(module).items() if name != "forward"}, **attributes)
    return copy


def with_ready_weights(module: nn.Module, like: Tensor, skip: Collection[str] = ()) -> Any:
    """A stand-in for inputs of `like`'s dtype and device. The children named in `skip` stay as they are."""
    children = {
        name: child if child is None or name in skip else _ready_layer(child, like)
        for name, child in module._modules.items()
    }
    return stand_in(module, _modules=children, _parameters=_parameters_on(module, like.device))


def ready_linear(layer: Any, like: Tensor) -> Any:
    """Runs the layer once, and keeps the weight that it would have multiplied by. That serves every kind of loader.

    A layer that does not come down to one `linear` is returned as it is, if running it again fetches nothing.
    """
    is_offloaded = any(parameter.device != like.device for parameter in layer.parameters())
    # ComfyUI fetches a weight into a buffer that the next layer overwrites, unless it has prefetched the whole block.
    watch = _LinearWatch(copies=is_offloaded and not hasattr(layer, "_prefetch"))
    probe = like.new_zeros(PROBE_ROWS, layer.in_features)
    if not replacement_of(layer):
        with watch:
            result = layer.forward(probe)
    if len(watch.calls) != 1:
        if is_offloaded:
            raise MustRunWhole("each piece would have to fetch its offloaded weights again")
        return layer
    x, weight, bias, out = watch.calls[0]
    if _is_quantized(weight) and not _is_quantized(layer.weight):  # ComfyUI's plain FP8 layer wraps its weight itself.
        weight = weight._qdata
    parameters = _parameters_on(layer, like.device, ("weight", "bias")) | {"weight": weight, "bias": bias}
    ready = stand_in(layer, _parameters=parameters, weight_function=[], bias_function=[], is_ready=True)
    for name in ("_v", "weight", "bias"):
        vars(ready).pop(name, None)
    if not _is_quantized(weight):
        ready.layout_type = None  # Beside a dequantised weight, ComfyUI does not quantise the input either.
        if x is probe and result is out:
            ready.forward = PlainLinear(weight, bias)
    return ready


def with_rows(layer: Any, rows: Sequence[slice]) -> Any:
    """A layer from `ready_linear` that computes only these runs of its outputs. None if it is not one."""
    if not getattr(layer, "is_ready", False):
        return None
    count = sum(run.stop - run.start for run in rows)

    def take(x: Any) -> Any:
        if getattr(x, "shape", ())[:1] != (layer.out_features,):
            return x
        if _is_quantized(x):
            fields = {name: take(value) for name, value in vars(x._params).items()}
            params = dataclasses.replace(x._params, **fields | {"orig_shape": (count, layer.in_features)})
            return type(x)(take(x._qdata), x._layout_cls, params)
        return x[rows[0]] if len(rows) == 1 else torch.cat([x[run] for run in rows])

    weight, bias = take(layer.weight), take(layer.bias)
    part = stand_in(layer, _parameters=layer._parameters | {"weight": weight, "bias": bias}, out_features=count)
    if isinstance(layer.forward, PlainLinear):
        part.forward = PlainLinear(weight, bias)
    return part


def is_linear(module: nn.Module) -> bool:
    """ComfyUI's quantised layers do not derive from `nn.Linear`."""
    return type(module).__name__.endswith("Linear") and hasattr(module, "in_features")


def linear_layers(module: nn.Module) -> list[Any]:
    return list(filter(is_linear, module.modules()))


class PlainLinear:
    """The `forward` of a layer that only multiplies and adds. It can write its next result in place, saving a copy."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias
        self.next_out: Tensor | None = None

    def __call__(self, x: Tensor) -> Tensor:
        out, self.next_out = self.next_out, None
        if out is None or not out.is_contiguous() or out.shape != (*x.shape[:-1], len(self.weight)):
            return functional.linear(x, self.weight, self.bias)
        multiply: Any = torch.mm if self.bias is None else functools.partial(torch.addmm, self.bias)
        multiply(x.flatten(0, -2), self.weight.t(), out=out.flatten(0, -2))
        return out


class _LinearWatch(TorchFunctionMode):
    """Lists each call of `linear` as (input, weight, bias, output), and skips its work."""

    def __init__(self, copies: bool) -> None:
        super().__init__()
        self.calls: list[tuple[Any, ...]] = []
        self._copies = copies

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not functional.linear:
            return func(*args, **kwargs or {})
        given = dict(zip(("input", "weight", "bias"), args, strict=False)) | (kwargs or {})
        x, weight, bias = given["input"], given["weight"], given.get("bias")
        out = torch.zeros((*x.shape[:-1], weight.shape[0]), dtype=x.dtype, device=x.device)
        self.calls.append((x, self._kept(weight), self._kept(bias), out))
        return out

    def _kept(self, x: Tensor | None) -> Tensor | None:
        if x is not None and not _is_quantized(x):
            x = x.as_subclass(Tensor)  # A GGUF tensor's `clone` returns the tensor itself.
        return x.clone() if x is not None and self._copies else x


def _ready_layer(layer: nn.Module, like: Tensor) -> nn.Module:
    if layer._forward_hooks or layer._forward_pre_hooks:
        raise MustRunWhole("another node watches its layers")
    if is_linear(layer):
        return ready_linear(layer, like)
    is_dynamic = hasattr(layer, "_v")  # ComfyUI's dynamic loader keeps a norm's weight on the device by itself.
    return layer if is_dynamic or replacement_of(layer) else with_ready_weights(layer, like)


def _parameters_on(module: nn.Module, device: torch.device, skip: Collection[str] = ()) -> dict[str, Tensor | None]:
    return {
        name: parameter if parameter is None else comfy.model_management.cast_to_device(parameter, device, None)
        for name, parameter in module._parameters.items()
        if name not in skip
    }


def _is_quantized(x: Any) -> bool:
    """True for comfy-kitchen's `QuantizedTensor`, which ComfyUI can run without."""
    return hasattr(x, "_qdata")
