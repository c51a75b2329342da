"""Other attention functions, each given the whole call. One that cannot take it is not given an easier one."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from .conditions import Conditions

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v and the output are (batch, tokens, heads, head_dim)

KITCHEN_CURE = "it is in comfy-kitchen 0.2.44"


class Unavailable(Exception):
    """A contender cannot run here, or cannot take this call. The message is the whole reason."""


def heads_first(function: Callable[..., Tensor], **options: Any) -> Attend:
    """For a function of (batch, heads, tokens, head_dim). It gets views of token-major memory, as in a model."""
    return lambda q, k, v: function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def sdpa(conditions: Conditions) -> Attend:
    mask, causal, scale = conditions.mask, conditions.causal, conditions.scale

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if mask is not None and k.shape[1] != q.shape[1]:  # with a mask, SDPA's own GQA holds every logit
            k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, scale=scale, enable_gqa=grouped)

    return heads_first(attend)


def kitchen_sparse(conditions: Conditions, **options: Any) -> Attend:
    sol_attn, has_kernel = (
        _load("comfy_kitchen", name, KITCHEN_CURE) for name in ("sol_attn", "sol_attn_is_available")
    )
    if conditions.mask is not None or conditions.causal:  # its key_bias does not reach the blocks that it pools
        raise Unavailable("it cannot apply this call's mask")

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if k.shape[2] != q.shape[2]:
            raise Unavailable("it needs as many k/v heads as query heads")
        if k.shape[1] < q.shape[1]:
            raise Unavailable("it needs at least as many keys as queries")
        if not has_kernel(q.device, q.shape[-1]):  # sol_attn would quietly run its slow definition
            raise Unavailable("it has no kernel for this device and head size")
        return sol_attn(q, k, v, scale=conditions.scale, **options)

    return attend


@contextmanager
def kitchen_kernels() -> Iterator[None]:
    """ComfyUI turns comfy-kitchen's CUDA kernels off beside a PyTorch built for CUDA 12, and a rival needs them."""
    registry: Any = _load("comfy_kitchen", "registry", KITCHEN_CURE)
    was_on = registry.is_available("cuda")
    registry.enable("cuda")
    try:
        yield
    finally:
        if not was_on:
            registry.disable("cuda")


def kitchen_int8(conditions: Conditions) -> Attend:
    int8_attention = _load("comfy_kitchen", "int8_attention", KITCHEN_CURE)
    if conditions.causal:
        raise Unavailable("it has no causal mode")
    return _on_gpu(heads_first(int8_attention, scale=conditions.scale, attn_mask=conditions.mask))


def sage(conditions: Conditions) -> Attend:
    sageattn = _load("sageattention", "sageattn", "pip install sageattention==1.0.6")
    if conditions.mask is not None:  # it accepts any keyword, and would ignore this one
        raise Unavailable("it cannot apply this call's mask")
    return _on_gpu(heads_first(sageattn, is_causal=conditions.causal, sm_scale=conditions.scale))


def _load(module: str, function: str, cure: str) -> Callable[..., Any]:
    try:
        return getattr(importlib.import_module(module), function)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed; {cure}") from error
    except AttributeError as error:
        raise Unavailable(f"this {module} has no {function}; {cure}") from error


def _on_gpu(attend: Attend) -> Attend:
    def checked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not q.is_cuda:
            raise Unavailable("it needs a GPU")
        return attend(q, k, v)

    return checked
