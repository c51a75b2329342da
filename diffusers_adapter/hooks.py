"""Intercepts the SDPA calls that a transformer's attention processors make.

The processors stay, so fused projections, adapters and Ulysses' exchange of heads all still run. Nothing here touches a
module's `forward`, which diffusers' caches and offloading wrap and unwrap. Instead each attention module gets a
subclass with another `__call__`, as `torch.nn.utils.parametrize` would give it. A copy of the model has none of this.
"""

import contextlib
import copy
import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..kernels.library.autocast import autocast_inputs
from ..kernels.library.ops import empty_out
from ..kernels.spec.call import wants_gradients
from ..kernels.spec.layout import token_major
from ..sampling.call import AttentionCall
from ..serving.tracing import marker_for, owner_of, stateful_op
from .families import Family
from .layout import parallel_degrees

NATIVE = AttentionBackendName.NATIVE.value


class TransformerHooks:
    """Tells `patch`, a `DiffusersPatch`, of one transformer's forwards and attention calls."""

    def __init__(self, model: Any, family: Family, patch: Any) -> None:
        self.model, self.family, self.patch = model, family, patch
        self.layers, self.marker = family.attention_modules(model), marker_for(self)
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        if earlier := vars(self.layers[0][0]).get("_winnow"):
            earlier.transformer.patch.remove()
        self._classes: dict[Any, Any] = {module: type(module) for modules in self.layers for module in modules}
        for layer, modules in enumerate(self.layers):
            for module in modules:
                module._winnow, module.__class__ = _AttentionHook(self, layer), _hooked_class(self._classes[module])
        # PyTorch's own hooks run outside those of diffusers, so these see the inputs before they are split among GPUs.
        self._handles = [
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            model.register_forward_hook(lambda *hook_arguments: _end_forward(self.marker)),
        ]
        model.__getstate__ = self._state_without_hooks

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module, own_class in self._classes.items():
            module.__class__ = own_class
            del module._winnow
        del self.model.__getstate__

    def _state_without_hooks(self) -> dict[str, Any]:
        """What `copy.deepcopy` and `torch.save` take from the model."""
        state, ours = self.model.__class__.__getstate__(self.model), [handle.id for handle in self._handles]
        del state["__getstate__"]
        for name in ("_forward_pre_hooks", "_forward_pre_hooks_with_kwargs", "_forward_hooks"):
            state[name] = type(state[name])(item for item in state[name].items() if item[0] not in ours)
        return state

    def _before_forward(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {name: args[index] for index, name in enumerate(self._parameters[: len(args)])} | kwargs
        if not is_dynamo_compiling():
            self.patch.begin_forward(self, {name: value for name, value in given.items() if value is not None})
            return
        tensors = {name: value.detach() for name, value in given.items() if isinstance(value, Tensor)}
        numbers = {name: value for name, value in given.items() if isinstance(value, int) and type(value) is not bool}
        _begin_forward(self.marker, " ".join([*tensors, *numbers]), [*tensors.values()], [*numbers.values()])


@functools.cache  # blocks must share a class to share a compiled graph
def _hooked_class(base: type[nn.Module]) -> type[nn.Module]:
    own_call = base.__call__

    def call(module: Any, *args: Any, **kwargs: Any) -> Any:
        return module._winnow.call(own_call, module, args, kwargs)

    def reduce(module: nn.Module, protocol: int) -> tuple[Any, ...]:
        return object.__new__, (base,), {name: x for name, x in module.__getstate__().items() if name != "_winnow"}

    return type(base.__name__, (base,), {"__call__": call, "__reduce_ex__": reduce})


class _AttentionHook:
    def __init__(self, transformer: TransformerHooks, layer: int) -> None:
        self.transformer, self._lock = transformer, threading.RLock()
        with torch.inference_mode(False):
            self.layer = torch.tensor(layer, device="cpu")  # as an int, it would get a compiled graph for each block

    def call(self, own_call: Callable[..., Any], module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if wants_gradients(*tensors) or parallel_degrees(module)[1] > 1:
            return own_call(module, *args, **kwargs)
        with contextlib.nullcontext() if is_dynamo_compiling() else self._lock:
            processor = native = module.processor
            chosen = getattr(processor, "_attention_backend", None)
            backend = chosen or _AttentionBackendRegistry.get_active_backend()[0]
            backend = backend.value if isinstance(backend, AttentionBackendName) else backend
            if backend != NATIVE:  # that backend may not call SDPA, so it gets only the calls that are passed through
                # Other modules, in other threads, may share the processor. A graph changes nothing as it runs.
                module.processor = native = processor if is_dynamo_compiling() else copy.copy(processor)
                native._attention_backend = NATIVE
            try:
                with _TakeSdpa(self, backend):
                    return own_call(module, *args, **kwargs)
            finally:
                if backend != NATIVE:
                    module.processor, native._attention_backend = processor, chosen


class _TakeSdpa(TorchFunctionMode):
    def __init__(self, hook: _AttentionHook, backend: str) -> None:
        super().__init__()
        self.hook, self.backend = hook, backend

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is scaled_dot_product_attention:
            return self._sdpa(*args, **(kwargs or {}))
        if func is Tensor.unflatten:  # PyTorch 2.8 cannot trace this method inside a mode
            return torch.unflatten(*args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))

    def _sdpa(
        self, query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, dropout_p: float = 0.0,
        is_causal: bool = False, scale: float | None = None, enable_gqa: bool = False,
    ) -> Tensor:  # fmt: skip
        q, k, v, mask = autocast_inputs(query, key, value, attn_mask)
        if dropout_p or is_causal or enable_gqa or q.ndim != 4 or wants_gradients(q, k, v, mask):
            return scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        attend = _attention if is_dynamo_compiling() else _attend
        return attend(self.hook.transformer.marker, q, k, v, mask, scale, self.hook.layer, self.backend)


def _attend(
    marker: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, layer: Tensor,
    backend: str,
) -> Tensor:  # fmt: skip
    run = owner_of(marker).patch.thread.run
    out = run and run.offer(AttentionCall(q, k, v, mask, scale), int(layer), other_backend=NATIVE not in backend)
    if out is None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        out = dispatch_attention_fn(q, k, v, mask, scale=scale, backend=backend).transpose(1, 2)
    return token_major(out.to(v.dtype))


_attention = stateful_op("diffusers_attention")(_attend)
_attention.register_fake(lambda marker, q, k, v, *options: empty_out(q, v))


@stateful_op("diffusers_begin_forward")
def _begin_forward(marker: Tensor, names: str, tensors: list[Tensor], numbers: list[int]) -> None:
    hooks = owner_of(marker)
    hooks.patch.begin_forward(hooks, dict(zip(names.split(), [*tensors, *numbers], strict=True)))


@stateful_op("diffusers_end_forward")
def _end_forward(marker: Tensor) -> None:
    if run := owner_of(marker).patch.thread.run:
        run.current = None
