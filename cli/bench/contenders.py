"""What the bench measures. To add a contender, add a line to the table at the end."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from ...kernels.api import attention
from ...kernels.sparsity import PRESETS, Sparsity
from .kept_plan import CALLS_PER_PLAN, KeptPlan

Attend = Callable[[Tensor, Tensor, Tensor], Tensor]  # q, k, v and the output are (batch, tokens, heads, head_dim)

BASELINE = "sdpa"
DENSE_AUTO = "int8"  # what the node runs its dense steps on
PRESET_NAMES, DEFAULT_PRESET = ("draft", "balanced", "high"), "balanced"
KITCHEN_CURE = "it is in comfy-kitchen 0.2.44"


class Unavailable(Exception):
    """A rival cannot run here. The message is the whole reason."""


@dataclass(frozen=True)
class Contender:
    name: str  # for --only, the JSON and the targets
    title: str
    start: Callable[[], Attend]  # a fresh function for one layer's calls, which may keep a plan between them
    period: int = 1  # its work repeats after so many calls, so it is timed over a multiple of them
    ours: bool = False
    overwrites_k: bool = False
    dense_steps_on: str = BASELINE  # the contender that runs a clip's dense steps


def _heads_first(function: Callable[..., Tensor], **options: Any) -> Attend:
    """For a function of (batch, heads, tokens, head_dim). It gets views of token-major memory, as in a model."""
    return lambda q, k, v: function(q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), **options).transpose(1, 2)


def _winnow(name: str, title: str, precision: str = "auto", sparsity: Sparsity | None = None) -> Contender:
    # Without strict, a call that the kernels refuse would run in PyTorch and be timed under their name.
    attend = _heads_first(attention, precision=precision, sparsity=sparsity, strict=True)
    dense_steps_on = BASELINE if sparsity is None else DENSE_AUTO
    return Contender(name, f"Winnow {title}", lambda: attend, ours=True, dense_steps_on=dense_steps_on)


def preset(name: str) -> Sparsity:
    density, error_limit = PRESETS[name]
    return Sparsity(method="clustered", density=density, error_limit=error_limit)


def _keeping_plans(name: str) -> Contender:
    return Contender(
        name, f"Winnow {name}", lambda: KeptPlan(preset(name)), CALLS_PER_PLAN, ours=True, dense_steps_on=DENSE_AUTO
    )


def _load(module: str, function: str, cure: str) -> Callable[..., Any]:
    try:
        return getattr(importlib.import_module(module), function)
    except ModuleNotFoundError as error:
        raise Unavailable(f"{error.name} is not installed; {cure}") from error
    except AttributeError as error:
        raise Unavailable(f"this {module} has no {function}; {cure}") from error


def _kitchen_sparse(**options: Any) -> Attend:
    sol_attn, has_kernel = (
        _load("comfy_kitchen", name, KITCHEN_CURE) for name in ("sol_attn", "sol_attn_is_available")
    )

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not has_kernel(q.device, q.shape[-1]):  # sol_attn would quietly run its slow definition
            raise Unavailable("it has no kernel for this device and head size")
        return sol_attn(q, k, v, **options)

    return attend


def _on_gpu(attend: Attend) -> Attend:
    def checked(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if not q.is_cuda:
            raise Unavailable("it needs a GPU")
        return attend(q, k, v)

    return checked


def _kitchen_int8() -> Attend:
    return _on_gpu(_heads_first(_load("comfy_kitchen", "int8_attention", KITCHEN_CURE)))


def _sage() -> Attend:
    return _on_gpu(_heads_first(_load("sageattention", "sageattn", "pip install sageattention==1.0.6")))


CONTENDERS = {
    contender.name: contender
    for contender in (
        Contender(BASELINE, "PyTorch SDPA", lambda: _heads_first(F.scaled_dot_product_attention)),
        _winnow("16-bit", "dense 16-bit", precision="16-bit"),
        _winnow("int8", "dense int8", precision="int8"),
        _winnow("fp8", "dense fp8", precision="fp8"),
        _winnow("sla", "sla 10%", sparsity=Sparsity(method="sla", density=0.1, error_limit=0)),
        *map(_keeping_plans, PRESET_NAMES),
        _winnow("balanced-replan", "balanced, planning every call", sparsity=preset("balanced")),
        Contender("core", "ComfyUI's sparse node", lambda: _kitchen_sparse(tau=1.3, token_aug=256)),
        Contender("kitchen-top10", "comfy-kitchen top 10%", lambda: _kitchen_sparse(topk_ratio=0.1, tail=False)),
        Contender("kitchen-int8", "comfy-kitchen INT8", _kitchen_int8),
        Contender("sage", "SageAttention", _sage, overwrites_k=True),  # version 1 centres k in place
    )
}
