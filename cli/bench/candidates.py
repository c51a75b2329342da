"""What the bench measures. To add a candidate, add a line to the table at the end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torch import Tensor

from ...kernels.library.api import Sparsity, attention
from ...kernels.spec.precision import MODES
from ...kernels.spec.sparsity import PRESETS, Plan
from . import baselines
from .call_options import Attend, CallOptions, Unavailable, heads_first

PYTORCH = "sdpa"
QUALITIES = ("draft", "balanced", "high")  # fastest first
CALLS_PER_PLAN = 4
SLA = Sparsity(method="sla", density=0.1, error_limit=0)


@dataclass(frozen=True)
class Candidate:
    name: str  # for --only and the JSON
    title: str
    start: Callable[[CallOptions], Attend]  # makes a function for one layer's calls, which may keep a plan
    period: int = 1  # Its work repeats after this many calls, so it is timed over a multiple of them.
    ours: bool = False
    overwrites_k: bool = False


class KeptPlan:
    """Clustered attention that plans in its first call and in every fourth, so its time includes the planning."""

    def __init__(self, sparsity: Sparsity, options: CallOptions) -> None:
        self._sparsity, self._options, self._calls = for_call(sparsity, options), options, 0

    def plan(self, q: Tensor, k: Tensor, v: Tensor) -> None:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        plan = self._sparsity.plan(q, k, v, mask=self._options.mask, scale=self._options.scale)
        self.attend = _winnow(self._options.sparse_precision, plan, self._options)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if self._calls % CALLS_PER_PLAN == 0:
            self.plan(q, k, v)
        self._calls += 1
        return self.attend(q, k, v)


def preset(quality: str) -> Sparsity:
    density, error_limit = PRESETS[quality]
    return Sparsity(density=density, error_limit=error_limit)


def for_call(sparsity: Sparsity, options: CallOptions) -> Sparsity:
    return replace(sparsity, protected=options.protected, grid=options.grid)


def _winnow(precision: str, sparsity: Sparsity | Plan | None, options: CallOptions) -> Attend:
    # Without strict, a call that the kernels refuse would run in PyTorch and be timed under their name.
    mask, causal, scale = options.mask, options.causal, options.scale
    return heads_first(
        attention, mask=mask, causal=causal, scale=scale, precision=precision, sparsity=sparsity, strict=True
    )


def _sparse(sparsity: Sparsity, options: CallOptions) -> Attend:
    if sparsity.method == "window" and options.grid is None:
        raise Unavailable("it needs a capture that knows the picture's grid")
    return _winnow(options.sparse_precision, for_call(sparsity, options), options)


def _ours(name: str, title: str, start: Callable[[CallOptions], Attend], period: int = 1) -> Candidate:
    return Candidate(name, f"Winnow {title}", start, period, ours=True)


def _kitchen(name: str, title: str, **settings: Any) -> Candidate:
    return Candidate(name, title, partial(baselines.kitchen_sparse, **settings))


CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        Candidate(PYTORCH, "PyTorch SDPA", baselines.sdpa),
        *(_ours(name, f"dense {name}", partial(_winnow, name, None)) for name in MODES),
        _ours("sla", "sla 10%", partial(_sparse, SLA)),
        _ours("window", "window, balanced", partial(_sparse, replace(preset("balanced"), method="window"))),
        *(_ours(name, name, partial(KeptPlan, preset(name)), CALLS_PER_PLAN) for name in QUALITIES),
        _ours("balanced-replan", "balanced, planning every call", partial(_sparse, preset("balanced"))),
        _kitchen("spark-20", "ComfyUI's sparse node, Spark 20%", topk_ratio=0.2, reorder=True),
        _kitchen("core", "ComfyUI's sparse node, Sol", tau=1.3, token_aug=256),
        _kitchen("kitchen-top20", "comfy-kitchen top 20%", topk_ratio=0.2),
        _kitchen("kitchen-top10", "comfy-kitchen top 10%", topk_ratio=0.1, tail=False),
        Candidate("kitchen-int8", "comfy-kitchen INT8", baselines.kitchen_int8),
        Candidate("sage", "SageAttention", baselines.sage, overwrites_k=True),  # Version 1 centres k in place.
    )
}
