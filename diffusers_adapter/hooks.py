"""Intercepts the SDPA calls that a transformer's attention processors make.

The processors stay, so fused projections, adapters and Ulysses' exchange of heads all still run. Under torch.compile
each hook becomes an op that finds the hook by number as it runs: a graph holds nothing of a step, a layer or a patch.
"""

import functools
import inspect
import itertools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models.attention_dispatch import AttentionBackendName, _AttentionBackendRegistry, dispatch_attention_fn
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention
from torch.overrides import TorchFunctionMode

from ..kernels.library.ops import NAMESPACE
from ..kernels.spec.call import wants_gradients
from ..sampling.call import AttentionCall
from .families import Family, Inputs

NATIVE = AttentionBackendName.NATIVE.value
_TAGS = (torch.Tag.cudagraph_unsafe,)  # a CUDA graph would replay one step's route
_numbers = itertools.count()
_hooks: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


class Listener(Protocol):
    def begin_forward(self, hooks: "TransformerHooks", inputs: Inputs) -> None: ...
    def attend(self, call: AttentionCall, layer: int, other_backend: bool) -> Tensor | None: ...
    def finish_run(self) -> None: ...
    def remove(self) -> None: ...


class TransformerHooks:
    def __init__(self, model: Any, family: Family, listener: Listener) -> None:
        self.model, self.family, self.listener = model, family, listener
        self.layers = family.attention_modules(model)
        self.in_forward = False  # still True after a forward that raised
        self.marker = self.token = _marker_for(self)
        self._parameters = list(inspect.signature(type(model).forward).parameters)[1:]
        self._names = ("hidden_states", "timestep", *family.reads)

        # A list of blocks is never called, so a hook on it is only ever reset, which marks the end of a run.
        stack = getattr(model, family.stacks[0])
        if earlier := HookRegistry.check_if_exists_or_initialize(stack).get_hook(_RunEnd.name):
            earlier.listener.remove()
        self._registered: list[tuple[Any, Any]] = [(stack, _RunEnd(listener))]
        for layer, modules in enumerate(self.layers):
            self._registered += [(module, _AttentionHook(self, layer, module)) for module in modules]
        for module, hook in self._registered:
            HookRegistry.check_if_exists_or_initialize(module).register_hook(hook, hook.name)
            module.forward = _as_function(module.forward)
        # PyTorch's own hooks run outside those of diffusers, so these see the inputs before they are split among GPUs.
        self._handles = [
            model.register_forward_pre_hook(self._before_forward, with_kwargs=True),
            model.register_forward_hook(self._after_forward),
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()
        for module, hook in self._registered:
            hook.is_removed = True
            # Taking a hook from beneath a later one would cut that one's `new_forward` out too, so it is left idle.
            if list(module._diffusers_hook.hooks)[-1] == hook.name:
                module._diffusers_hook.remove_hook(hook.name, recurse=False)
                if _uses_class_forward(module):
                    del module.forward

    def begin_forward(self, values: list[Tensor | None]) -> None:
        inputs = {name: value for name, value in zip(self._names, values, strict=True) if value is not None}
        self.listener.begin_forward(self, inputs)
        self.in_forward = True

    def _before_forward(self, model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        given = {name: args[index] for index, name in enumerate(self._parameters[: len(args)])} | kwargs
        values = [_as_tensor(given.get(name)) for name in self._names]
        if torch.compiler.is_compiling():
            self.token = _begin_forward(self.marker, values)  # the attention op takes this, so it must run later
        else:
            self.begin_forward(values)

    def _after_forward(self, *hook_arguments: object) -> None:
        self.in_forward = False


class _RunEnd(ModelHook):
    """A pipeline resets its stateful hooks when it has finished."""

    name = "winnow"
    _is_stateful = True

    def __init__(self, listener: Listener) -> None:
        super().__init__()
        self.listener = listener

    def reset_state(self, module: nn.Module) -> None:
        self.listener.finish_run()


class _AttentionHook(ModelHook):
    def __init__(self, transformer: TransformerHooks, layer: int, module: nn.Module) -> None:
        super().__init__()
        self.transformer, self.layer, self.is_removed = transformer, layer, False
        # Looked up here, since torch.compile cannot trace the attributes of a class marked `allow_in_graph`.
        self.class_forward = type(module).forward if _uses_class_forward(module) else None
        self.marker = _marker_for(self)
        self.name = f"winnow_{int(self.marker)}"

    def new_forward(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        # PyTorch 2.8 would compile the block again for each bound method.
        forward = functools.partial(self.class_forward, module) if self.class_forward else self.fn_ref.original_forward
        processor = module.processor
        tensors = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)]
        if self.is_removed or wants_gradients(*tensors) or parallel_degrees(module)[1] > 1:
            return forward(*args, **kwargs)
        chosen = getattr(processor, "_attention_backend", None)
        backend = chosen or _AttentionBackendRegistry.get_active_backend()[0]
        backend = backend.value if isinstance(backend, AttentionBackendName) else backend
        if backend != NATIVE:  # another backend may not call SDPA, so it gets only the calls that are passed through
            processor._attention_backend = NATIVE
        try:
            with _TakeSdpa(self, backend):
                return forward(*args, **kwargs)
        finally:
            if backend != NATIVE:
                processor._attention_backend = chosen

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None, backend: str) -> Tensor:
        call = AttentionCall(q, k, v, mask, scale)
        out = self.transformer.listener.attend(call, self.layer, other_backend=NATIVE not in backend)
        if out is not None:
            return out
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return dispatch_attention_fn(q, k, v, mask, scale=scale, backend=backend).transpose(1, 2)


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
        q, k, v, mask = query, key, value, attn_mask
        if dropout_p or is_causal or enable_gqa or q.ndim != 4 or wants_gradients(q, k, v, mask):
            return scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa)
        if torch.is_autocast_enabled(q.device.type):  # autocast would have cast them inside SDPA
            q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        if torch.compiler.is_compiling():
            return _attention(self.hook.marker, self.hook.transformer.token, q, k, v, mask, scale, self.backend)
        return self.hook.attend(q, k, v, mask, scale, self.backend)


def parallel_degrees(attention: Any) -> tuple[int, int]:
    """Among how many ranks Ulysses splits this module's heads, and ring attention its keys."""
    config = getattr(attention.processor, "_parallel_config", None)
    if config is None or config.context_parallel_config is None:
        return 1, 1
    return config.context_parallel_config.ulysses_degree, config.context_parallel_config.ring_degree


def _uses_class_forward(module: nn.Module) -> bool:
    return getattr(module.forward, "__func__", None) is type(module).forward


def _as_function(forward: Callable[..., Any]) -> Callable[..., Any]:
    """diffusers makes a partial, for each of which PyTorch 2.8 would compile the block again."""

    @functools.wraps(forward)
    def call(*args: Any, **kwargs: Any) -> Any:
        return forward(*args, **kwargs)

    return call


def _as_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach()
    return None if value is None else torch.scalar_tensor(value, device="cpu")


def _marker_for(hook: object) -> Tensor:
    """torch.compile would bake an int into the graph, and trace again for every block. A tensor is an input."""
    _hooks[number := next(_numbers)] = hook
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


@torch.library.custom_op(f"{NAMESPACE}::diffusers_begin_forward", mutates_args=(), tags=_TAGS)
def _begin_forward(marker: Tensor, values: list[Tensor | None]) -> Tensor:
    _hooks[int(marker)].begin_forward(values)
    return marker.clone()


@_begin_forward.register_fake
def _(marker: Tensor, values: list[Tensor | None]) -> Tensor:
    return torch.empty_like(marker)


@torch.library.custom_op(f"{NAMESPACE}::diffusers_attention", mutates_args=(), tags=_TAGS)
def _attention(
    marker: Tensor, token: Tensor, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float | None,
    backend: str,
) -> Tensor:  # fmt: skip
    out: Tensor = _hooks[int(marker)].attend(q, k, v, mask, scale, backend)
    return out.to(v.dtype).transpose(1, 2).contiguous().transpose(1, 2)


@_attention.register_fake
def _(marker: Tensor, token: Tensor, q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    return v.new_empty(q.shape[0], q.shape[2], q.shape[1], v.shape[3]).transpose(1, 2)
