"""What to change after a pass. All advice comes from `advise`, and points one way: faster, or closer."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..kernels.spec.sparsity import PRESETS
from ..sampling.causes import Cause
from ..sampling.record import Route
from ..sampling.settings import NodeInputs
from .closeness import Grade
from .speed import Speed
from .usage import Usage

NOTABLE_OFFLOAD = 0.05  # of the model's weights
CACHED_STEPS = 20  # from this many steps, a step cache finds some to skip
# Above this density, skipping is no faster than dense attention: on a GeForce card a gathered key costs about 1.4
# times a dense one, and the rest of a sparse call a tenth of a dense call.
DENSEST = (1 - 0.1) / 1.4
RTX_30 = (8, 6)  # its compute capability. It multiplies INT8 faster than 16 bits, and has no FP8
FROM_FASTEST = sorted(PRESETS, key=lambda quality: PRESETS[quality][0])


@dataclass(frozen=True)
class Advice:
    text: str
    changes: Mapping[str, Any] = field(default_factory=dict)  # the inputs that it asks for
    is_warning: bool = False  # something went wrong, as against something that could be better


# For a pass that skipped nothing. The first of these that kept a call dense is the one to change.
FIXES = {
    Cause.IN_DENSE_LAYERS: Advice("Name fewer layers in dense_layers.", {"dense_layers": ""}),
    Cause.UNKNOWN_LAYER: Advice("Clear dense_layers: this model's layers cannot be told apart.", {"dense_layers": ""}),
    Cause.IN_DENSE_STEPS: Advice("Name fewer steps in dense_steps.", {"dense_steps": ""}),
    Cause.BEFORE_START: Advice("Lower start_percent: this pass ends before it.", {"start_percent": 0.0}),
    Cause.AFTER_END: Advice("Raise end_percent: this pass starts after it.", {"end_percent": 1.0}),
    Cause.SPARSITY_OFF: Advice("Turn sparsity on.", {"sparsity": True}),
}


def advise(usage: Usage, speed: Speed, grade: Grade | None, tried: Collection[str] = ()) -> list[Advice]:
    """`grade` is the clip's, measured or estimated. `tried` are the qualities that were measured on it already."""
    warnings = [Advice(text, is_warning=True) for text in (*usage.mistakes, *usage.fallbacks)]
    if usage.stopped:
        return warnings
    if not usage.calls and not usage.taken_over:
        return [_unseen(usage), *warnings]
    if usage.inputs is None or not usage.for_speed:
        return warnings
    if not speed.used_kernels:
        return warnings if usage.taken_over else [_idle(usage, usage.inputs), *warnings]
    return warnings + _suggestions(usage, usage.inputs, speed, grade, tried)


def _suggestions(
    usage: Usage, inputs: NodeInputs, speed: Speed, grade: Grade | None, tried: Collection[str]
) -> list[Advice]:
    if speed.slower and not speed.on_cpu:
        return _for_slowness(usage, inputs, grade)
    limits = [*_too_short(usage, inputs), *_time_goes_elsewhere(usage, speed, grade)]
    if grade is None:
        return limits
    if grade.tone != "good":
        return _for_closeness(usage, inputs, grade) + limits
    quality = _next_quality(usage, inputs, -1)
    if limits or not (speed.faster or speed.on_cpu) or quality is None or quality in tried:
        return limits
    return [Advice(f"For more speed, try quality {quality}.", {"quality": quality})]


def _unseen(usage: Usage) -> Advice:
    causes = (
        " Either this model does not use ComfyUI's attention hook, or another node has replaced its attention: bypass "
        "such nodes one by one to find it."
    )
    return Advice("Winnow saw no attention call." + causes * usage.facts.in_comfyui, is_warning=True)


def _idle(usage: Usage, inputs: NodeInputs) -> Advice:
    fixes = [fix for cause, fix in FIXES.items() if cause in usage.causes and usage.tokens]
    unsuited = Advice("It saw no self-attention that it can take.")
    fix = Advice("") if None in usage.causes else (*_too_short(usage, inputs), *fixes, unsuited)[0]  # None: a fallback
    return Advice(f"Winnow did nothing in this pass. {fix.text}".rstrip(), fix.changes, is_warning=True)


def _too_short(usage: Usage, inputs: NodeInputs) -> list[Advice]:
    if usage.calls[Route.SPARSE]:
        return []
    if Cause.MOSTLY_REFERENCES in usage.causes:
        return [Advice("The references are all kept, which leaves too few tokens to gain by skipping.")]
    if Cause.TOO_LITTLE_WORK in usage.causes:
        return [Advice("At this size, this model's attention is too quick to gain by skipping. A longer clip would.")]
    if not 0 < usage.tokens < inputs.min_tokens:
        return []
    windows = usage.facts.has_context_windows
    what = "Each context window" if windows else "This clip or picture"
    text = f"{what} has {usage.tokens:,} tokens, too few for min_tokens, so nothing was skipped."
    if usage.tokens >= NodeInputs.min_tokens:
        return [Advice(f"{text} That is {inputs.min_tokens:,} here, and {NodeInputs.min_tokens:,} by default.")]
    return [Advice(f"{text} Skipping gains only with {'longer windows' if windows else 'a longer or larger clip'}.")]


def _next_quality(usage: Usage, inputs: NodeInputs, direction: int) -> str | None:
    """The preset above (1) or below (-1) this one. There is none under sla, whose LoRAs are trained at one density."""
    if inputs.quality not in PRESETS or inputs.method == "sla" or not usage.calls[Route.SPARSE]:
        return None
    return dict(enumerate(FROM_FASTEST)).get(FROM_FASTEST.index(inputs.quality) + direction)


def _for_slowness(usage: Usage, inputs: NodeInputs, grade: Grade | None) -> list[Advice]:
    culprits = usage.slower or {Route.SPARSE if usage.calls[Route.SPARSE] else Route.DENSE}
    found = []
    if Route.DENSE in culprits and inputs.precision != "16-bit":
        text = "Set precision to 16-bit, which leaves dense calls to your own attention backend."
        found.append(Advice(text, {"precision": "16-bit"}))
    if Route.SPARSE in culprits:
        quality = _next_quality(usage, inputs, -1)
        if quality and not found and usage.tokens >= NodeInputs.min_tokens and grade and grade.tone == "good":
            found.append(Advice(f"Too little was skipped to gain: try quality {quality}.", {"quality": quality}))
        else:
            found.append(Advice("Skipping gains nothing on this clip: turn sparsity off.", {"sparsity": False}))
    return found


def _for_closeness(usage: Usage, inputs: NodeInputs, grade: Grade) -> list[Advice]:
    opening = "For a closer result" if grade.tone == "warning" else "If details look worse"
    if not usage.skipped:
        rounded = inputs.precision != "16-bit" and set(usage.precisions) != {"16-bit"}
        return [Advice(f"{opening}, set precision to 16-bit.", {"precision": "16-bit"})] * rounded
    if inputs.method == "sla":
        text = "sla is for a model or LoRA that was distilled for it. If yours was not, set method to clustered."
        return [Advice(text, {"method": "clustered"})]
    closer = _closer(usage, inputs)
    found = [Advice(f"{opening}, {closer.text}.", closer.changes)]
    first = usage.steps // 5  # the steps that settle the composition
    early_and_late = {0, usage.steps - 1} <= usage.sparse_steps and not (inputs.start_percent or inputs.dense_steps)
    if grade.tone == "warning" and first and early_and_late and "sparsity" not in closer.changes:
        steps = f"0-{first - 1}" if first > 1 else "0"
        text = f"If the composition or the motion changed, set dense_steps to {steps}."
        found.append(Advice(text, {"dense_steps": steps}))
    return found


def _closer(usage: Usage, inputs: NodeInputs) -> Advice:
    if inputs.method == "window" and usage.has_grid:
        return Advice("set method to clustered", {"method": "clustered"})
    if quality := _next_quality(usage, inputs, 1):
        return Advice(f"set quality to {quality}", {"quality": quality})
    least, limit = inputs.density_and_limit
    density = round(2 * max(least, usage.density or 0, 0.005), 2)
    if density > DENSEST:
        return Advice("turn sparsity off", {"sparsity": False})
    if inputs.quality not in PRESETS:
        return Advice(f"raise density to {density:g}", {"density": density})
    changes = {"quality": "custom", "density": density, "error_limit": limit}
    return Advice(f"set quality to custom, with density {density:g} and error_limit {limit:g}", changes)


def _time_goes_elsewhere(usage: Usage, speed: Speed, grade: Grade | None) -> list[Advice]:
    facts, share = usage.facts, speed.attention_share
    if share is None or share >= 0.5 or speed.on_cpu:
        return []
    if facts.offloaded >= NOTABLE_OFFLOAD:
        texts = [
            f"Most of the time goes to the model's other layers, and to offloading: {facts.offloaded:.0%} of the model "
            "did not fit in VRAM, and is copied in at every step. A smaller model file would help."
        ]
    else:
        texts = ["Most of the time goes to the model's other layers, which Winnow does not speed up."]
    if facts.capability == RTX_30 and facts.has_float_weights:
        texts.append("An RTX 30 runs those layers faster from an INT8 checkpoint, if this model has one.")
    if facts.can_add_step_cache and usage.steps >= CACHED_STEPS and not (grade and grade.tone == "warning"):
        texts.append(f"At {usage.steps} steps, ComfyUI's EasyCache node can skip some, at a cost in closeness.")
    return list(map(Advice, texts))
