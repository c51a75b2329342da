"""Attention inside a model that torch.compile has traced: one op, which routes the call each time that it runs.

ComfyUI's compile node drops its guards on the options, and graphs outlive runs. So a graph holds nothing of a run
or a step: the op finds the forward that is running on its thread.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.library.ops import NAMESPACE
from ..kernels.spec.call import wants_gradients
from ..sampling.layers import TRACED_BLOCK, layer_of
from .block_patches import IN_PATCH_KEY
from .call import AttentionFn, Override

COMPILE_KEY = "torch_compile_kwargs"  # where ComfyUI's compile node notes its arguments
TRACED_LAYER_KEY = "winnow_traced_layer"  # in a graph of many blocks, no hook runs between them
CONSTANTS = (bool, str, torch.dtype, type(None))


class ActiveOverride(NamedTuple):
    attention: Override
    options: dict[str, Any]


_thread = threading.local()
_call_signatures: list[tuple[AttentionFn, tuple[tuple[str, Any], ...]]] = []  # what graphs refer to by number


def must_break_graphs(model_options: Mapping[str, Any], previous: Override | None) -> bool:
    """A CUDA graph would replay one step's route. Another override may read options that the op does not pass on."""
    return previous is not None or model_options.get(COMPILE_KEY, {}).get("backend") == "cudagraphs"


def forbids_breaks(model_options: Mapping[str, Any]) -> bool:
    return bool(model_options.get(COMPILE_KEY, {}).get("fullgraph"))


def override_for(attention: Override, breaks_graphs: bool) -> Override:
    eager = torch.compiler.disable(attention)
    if breaks_graphs:
        return eager

    def override(backend: AttentionFn, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            out = _traced(backend, *args, **kwargs)
            if out is not None:
                return out
        return eager(backend, *args, **kwargs)

    return override


def container_function_for(override: Override, attend_containers: Override, backend: Any) -> Callable[..., Tensor]:
    """ComfyUI calls it without a backend. A traced graph frees its own tensors, so it needs no containers."""
    eager = torch.compiler.disable(attend_containers)

    def container_function(q: Any, k: Any, v: Any, *args: Any, **kwargs: Any) -> Tensor:
        if torch.compiler.is_compiling():
            return override(backend.__wrapped__, q.take(), k.take(), v.take(), *args, **kwargs)
        return eager(backend, q, k, v, *args, **kwargs)

    return container_function


def with_own_graphs(breaks_graphs: bool, executor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """An APPLY_MODEL wrapper. It adds a keyword that the model ignores, so that other graphs are not reused."""
    return executor(*args, **kwargs, winnow=breaks_graphs)


@contextlib.contextmanager
def active_override(attention: Override, options: dict[str, Any]) -> Iterator[None]:
    before = getattr(_thread, "active", None)
    _thread.active = ActiveOverride(attention, options)
    try:
        yield
    finally:
        _thread.active = before


def _traced(
    backend: AttentionFn, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None, skip_reshape: bool = False, skip_output_reshape: bool = False,
    *, transformer_options: dict[str, Any], scale: float | None = None, **keywords: Any,
) -> Tensor | None:  # fmt: skip
    """Returns None for a call whose arguments the op cannot take. The graph then breaks at that call."""
    if wants_gradients(q, k, v, mask) or not all(isinstance(value, CONSTANTS) for value in keywords.values()):
        return None
    call_signature = _number_of(backend, attn_precision=attn_precision, **keywords)
    in_patch = transformer_options.get(IN_PATCH_KEY, False)
    layout = skip_reshape, skip_output_reshape
    return _attention(q, k, v, heads, mask, scale, *layout, in_patch, TRACED_BLOCK.marker, call_signature)


@torch.compiler.assume_constant_result
def _number_of(backend: AttentionFn, **keywords: Any) -> int:
    call_signature = backend, tuple(keywords.items())
    if call_signature not in _call_signatures:
        _call_signatures.append(call_signature)
    return _call_signatures.index(call_signature)


@torch.library.custom_op(f"{NAMESPACE}::host_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, scale: float | None,
    skip_reshape: bool, skip_output_reshape: bool, in_patch: bool, block_marker: Tensor, call_signature: int,
) -> Tensor:  # fmt: skip
    backend, constants = _call_signatures[call_signature]
    keywords = dict(constants, mask=mask, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape)
    keywords |= {} if scale is None else {"scale": scale}
    now: ActiveOverride | None = getattr(_thread, "active", None)
    if now is None:  # a sampler without Winnow has inherited the graph
        out = backend(q, k, v, heads, **keywords)
    else:
        options = now.options | {IN_PATCH_KEY: in_patch}
        if (layer := layer_of(block_marker)) is not None:
            options[TRACED_LAYER_KEY] = layer
        out = now.attention(backend, q, k, v, heads, transformer_options=options, **keywords)
    out = out.to(q.dtype)
    return out.transpose(1, 2).contiguous().transpose(1, 2) if skip_output_reshape else out.contiguous()


@_attention.register_fake
def _(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, scale: float | None,
    skip_reshape: bool, skip_output_reshape: bool, *rest: object,
) -> Tensor:  # fmt: skip
    q_len, head_dim = (q.shape[2], v.shape[3]) if skip_reshape else (q.shape[1], q.shape[2] // heads)
    out = q.new_empty(q.shape[0], q_len, heads, head_dim)
    return out.transpose(1, 2) if skip_output_reshape else out.flatten(2)
