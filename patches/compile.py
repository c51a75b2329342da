"""Attention inside a model that torch.compile has traced: one op, which routes the call each time that it runs.

The host's compile node drops its guards on the options, and graphs outlive runs. So a graph holds nothing of a run, a
step or a layer: the op finds the forward that is running on its thread.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..kernels.library.ops import NAMESPACE
from ..kernels.spec.call import wants_gradients
from .block_patches import IN_PATCH_KEY
from .call import AttentionFn, Override

COMPILE_KEY = "torch_compile_kwargs"  # where the host's compile node notes its arguments
CONSTANTS = (bool, str, torch.dtype, type(None))


class _Serving(NamedTuple):
    attention: Override
    options: dict[str, Any]


_thread = threading.local()
_manners: list[tuple[AttentionFn, tuple[tuple[str, Any], ...]]] = []  # what graphs refer to by number


def must_break_graphs(model_options: Mapping[str, Any], previous: Override | None) -> bool:
    """A CUDA graph would replay one step's route. Another override may read any option, and the op carries none."""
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


def with_own_graphs(breaks_graphs: bool, executor: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    """An APPLY_MODEL wrapper. A keyword that the model ignores keeps it from reusing a graph traced otherwise."""
    return executor(*args, **kwargs, winnow=breaks_graphs)


@contextlib.contextmanager
def serving(attention: Override, options: dict[str, Any]) -> Iterator[None]:
    before = getattr(_thread, "serving", None)
    _thread.serving = _Serving(attention, options)
    try:
        yield
    finally:
        _thread.serving = before


def _traced(
    backend: AttentionFn, q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None = None,
    attn_precision: torch.dtype | None = None, skip_reshape: bool = False, skip_output_reshape: bool = False,
    *, transformer_options: dict[str, Any], scale: float | None = None, **keywords: Any,
) -> Tensor | None:  # fmt: skip
    """None for a call that the op cannot carry, at which the graph breaks."""
    if wants_gradients(q, k, v, mask) or not all(isinstance(value, CONSTANTS) for value in keywords.values()):
        return None
    manner = _number_of(backend, attn_precision=attn_precision, **keywords)
    in_patch = transformer_options.get(IN_PATCH_KEY, False)
    return _attention(q, k, v, heads, mask, scale, skip_reshape, skip_output_reshape, in_patch, manner)


@torch.compiler.assume_constant_result
def _number_of(backend: AttentionFn, **keywords: Any) -> int:
    manner = backend, tuple(keywords.items())
    if manner not in _manners:
        _manners.append(manner)
    return _manners.index(manner)


@torch.library.custom_op(f"{NAMESPACE}::host_attention", mutates_args=())
def _attention(
    q: Tensor, k: Tensor, v: Tensor, heads: int, mask: Tensor | None, scale: float | None,
    skip_reshape: bool, skip_output_reshape: bool, in_patch: bool, manner: int,
) -> Tensor:  # fmt: skip
    backend, constants = _manners[manner]
    keywords = dict(constants, mask=mask, skip_reshape=skip_reshape, skip_output_reshape=skip_output_reshape)
    keywords |= {} if scale is None else {"scale": scale}
    now: _Serving | None = getattr(_thread, "serving", None)
    if now is None:  # a sampler without Winnow has inherited the graph
        out = backend(q, k, v, heads, **keywords)
    else:
        out = now.attention(
            backend, q, k, v, heads, transformer_options=now.options | {IN_PATCH_KEY: in_patch}, **keywords
        )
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
