"""What the bench measures. To add a contender, add a line to the table at the end."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from ...kernels.library.api import Sparsity, attention
from ...kernels.spec.precision import MODES
from ...kernels.spec.sparsity import PRESETS
from .conditions import PLAIN, Conditions
from .kept_plan import CALLS_PER_PLAN, KeptPlan
from .rivals import Attend, Unavailable, heads_first, kitchen_int8, kitchen_sparse, sage, sdpa

BASELINE = "sdpa"
DENSE_AUTO = MODES["auto"].name  # what the node runs its dense steps on
PRESET_NAMES, DEFAULT_PRESET = ("draft", "balanced", "high"), "balanced"
SLA = Sparsity(method="sla", density=0.1, error_limit=0)


@dataclass(frozen=True)
class Contender:
    name: str  # for --only, the JSON and the targets
    title: str
    start: Callable[[], Attend]  # a fresh function for one layer's calls, which may keep a plan between them
    period: int = 1  # its work repeats after so many calls, so it is timed over a multiple of them
    ours: bool = False
    overwrites_k: bool = False
    dense_steps_on: str = BASELINE  # the contender that runs a clip's dense steps
    attends: bool = True  # False for a step on the way to attention, which has a time and no error


def _winnow(
    name: str, title: str, conditions: Conditions, precision: str, sparsity: Sparsity | None = None
) -> Contender:
    options = {"mask": conditions.mask, "causal": conditions.causal, "scale": conditions.scale}
    # Without strict, a call that the kernels refuse would run in PyTorch and be timed under their name.
    attend = heads_first(attention, **options, precision=precision, sparsity=sparsity, strict=True)
    dense_steps_on = BASELINE if sparsity is None else DENSE_AUTO
    return Contender(name, f"Winnow {title}", lambda: attend, ours=True, dense_steps_on=dense_steps_on)


def _sparse(name: str, title: str, conditions: Conditions, sparsity: Sparsity) -> Contender:
    sparsity = replace(sparsity, protected=conditions.protected)
    return _winnow(name, title, conditions, conditions.sparse_precision, sparsity)


def _window(conditions: Conditions) -> Contender:
    def refuse() -> Attend:
        raise Unavailable("it needs a capture that knows the picture's grid")

    sparsity = replace(preset(DEFAULT_PRESET), method="window", grid=conditions.grid)
    contender = _sparse("window", f"window, {DEFAULT_PRESET}", conditions, sparsity)
    return contender if conditions.grid else replace(contender, start=refuse)


def preset(name: str) -> Sparsity:
    density, error_limit = PRESETS[name]
    return Sparsity(method="clustered", density=density, error_limit=error_limit)


def _keeping_plans(name: str, conditions: Conditions) -> Contender:
    def start() -> Attend:
        return KeptPlan(replace(preset(name), protected=conditions.protected), conditions=conditions)

    return Contender(name, f"Winnow {name}", start, CALLS_PER_PLAN, ours=True, dense_steps_on=DENSE_AUTO)


def contenders_for(conditions: Conditions) -> dict[str, Contender]:
    table = (
        Contender(BASELINE, "PyTorch SDPA", partial(sdpa, conditions)),
        *(_winnow(mode, f"dense {mode}", conditions, mode) for mode in ("16-bit", "int8", "fp8", "fp8-qk")),
        _sparse("sla", "sla 10%", conditions, SLA),
        _window(conditions),
        *(_keeping_plans(name, conditions) for name in PRESET_NAMES),
        _sparse("balanced-replan", "balanced, planning every call", conditions, preset("balanced")),
        Contender("core", "ComfyUI's sparse node", partial(kitchen_sparse, conditions, tau=1.3, token_aug=256)),
        Contender(
            "kitchen-top10", "comfy-kitchen top 10%", partial(kitchen_sparse, conditions, topk_ratio=0.1, tail=False)
        ),
        Contender("kitchen-int8", "comfy-kitchen INT8", partial(kitchen_int8, conditions)),
        # Its version 1 centres k in place.
        Contender("sage", "SageAttention", partial(sage, conditions), overwrites_k=True),
    )
    return {contender.name: contender for contender in table}


CONTENDERS = contenders_for(PLAIN)
