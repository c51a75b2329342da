"""What the bench measures. To add a candidate, add a line to the table at the end."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ...kernels.library.api import attention
from ...kernels.spec.precision import MODES
from ...serving.sampling_run import SamplingRun
from . import baselines
from .call_options import Attend, CallOptions, Unavailable, heads_first

PYTORCH = "sdpa"
QUALITIES = ("draft", "balanced", "high")  # fastest first
CALLS_PER_PLAN = 4  # A sparse method is timed over a run's first calls, of which one plans and checks its rounding.
USUAL_STEPS = 20
SLA = {"method": "sla", "quality": "custom", "density": 0.1}


@dataclass(frozen=True)
class Candidate:
    name: str  # for --only and the JSON
    title: str
    start: Callable[[CallOptions], Attend]  # makes a function for one layer's calls in one run
    period: int = 1  # It is timed over runs of this many calls.
    ours: bool = False
    overwrites_k: bool = False
    inputs: dict[str, Any] | None = None  # the node's, if this is one of its sparse methods
    dense_start: float = 0.0  # the share of a clip's steps that a rival's node runs dense before it uses this


class SparseRun:
    """The node's sparse attention with these inputs. Called directly, it is one layer, and each call the next step."""

    def __init__(self, inputs: dict[str, Any], options: CallOptions, steps: int = USUAL_STEPS, layers: int = 1) -> None:
        if inputs.get("method") == "window" and options.grid is None:
            raise Unavailable("it needs a capture that knows the picture's grid")
        self.run = SamplingRun(steps, layers, **inputs, precision=options.sparse_precision, min_tokens=0)
        self._options, self._steps, self._latent = options, iter(range(steps)), torch.zeros(1, 1)

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        self.run.begin_forward(next(self._steps), self._latent)
        return self.attend(q, k, v, layer=0)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        """A call that falls back to PyTorch raises, so that it is never measured under the kernels' name."""
        given = {name: getattr(self._options, name) for name in ("protected", "grid", "mask", "scale")}
        out = heads_first(self.run.attention, layer=layer, **given)(q, k, v)
        if (call := self.run.record.entries[-1]).reason is not None:
            raise Unavailable(call.detail or call.reason)
        return out


def sparse_candidate(name: str, title: str, period: int, **inputs: Any) -> Candidate:
    return Candidate(name, f"Winnow {title}", partial(SparseRun, inputs), period, ours=True, inputs=inputs)


def _dense(precision: str, options: CallOptions) -> Attend:
    # Without strict, a call that the kernels refuse would run in PyTorch and be timed under their name.
    return heads_first(attention, mask=options.mask, scale=options.scale, precision=precision, strict=True)


def _kitchen(name: str, title: str, dense_start: float = 0.0, **settings: Any) -> Candidate:
    return Candidate(name, title, partial(baselines.kitchen_sparse, **settings), dense_start=dense_start)


CANDIDATES = {
    candidate.name: candidate
    for candidate in (
        Candidate(PYTORCH, "PyTorch SDPA", baselines.sdpa),
        *(Candidate(name, f"Winnow dense {name}", partial(_dense, name), ours=True) for name in MODES),
        sparse_candidate("sla", "sla 10%", CALLS_PER_PLAN, **SLA),
        sparse_candidate("window", "window, balanced", CALLS_PER_PLAN, method="window"),
        *(sparse_candidate(name, name, CALLS_PER_PLAN, quality=name) for name in QUALITIES),
        sparse_candidate("balanced-replan", "balanced, planning every call", 1),
        _kitchen("spark-20", "ComfyUI's sparse node, Spark 20%", topk_ratio=0.2, reorder=True),
        _kitchen("core", "ComfyUI's sparse node, Sol", dense_start=0.2, tau=1.3, token_aug=256),
        _kitchen("kitchen-top20", "comfy-kitchen top 20%", topk_ratio=0.2),
        _kitchen("kitchen-top10", "comfy-kitchen top 10%", topk_ratio=0.1, tail=False),
        Candidate("kitchen-int8", "comfy-kitchen INT8", baselines.kitchen_int8),
        Candidate("sage", "SageAttention", baselines.sage, overwrites_k=True),  # Version 1 centres k in place.
    )
}
