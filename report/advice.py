"""What to change after a pass: its problems, which the log repeats, and suggestions."""

import math
from collections import Counter
from statistics import fmean

from ..sampling.causes import Cause, Reason
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.settings import NodeInputs
from .answer import counted
from .closeness import grade_of_error
from .speed import AttentionTimes, SamplerFacts, Speed

SMALL_SHARE = 0.3  # of the sampling time; with less in attention, no setting of Winnow's gains much
NOTABLE_OFFLOAD = 0.05
UNSEEN = (
    "Winnow saw no attention call. Either this model does not use ComfyUI's attention hook, or another node has "
    "replaced its attention: bypass such nodes one by one to find it."
)
# For a pass that skipped nothing. The first of these that kept a call dense is the one to change.
FIXES = {
    Cause.IN_DENSE_LAYERS: "Name fewer layers in dense_layers.",
    Cause.UNKNOWN_LAYER: "Clear dense_layers: Winnow cannot tell this model's layers apart.",
    Cause.IN_DENSE_STEPS: "Name fewer steps in dense_steps.",
    Cause.BEFORE_START: "Lower start_percent: this pass ends before it.",
    Cause.AFTER_END: "Raise end_percent: this pass starts after it.",
    Cause.SPARSITY_OFF: "Turn sparsity on.",
}
FASTER_QUALITY = {"high": "balanced", "balanced": "draft"}
CLOSER_QUALITY = {"draft": "balanced", "balanced": "high"}


def problems(record: RunRecord, facts: SamplerFacts) -> list[str]:
    return [*filter(None, [_lack_of_gain(record, facts)]), *_fallbacks(record), *record.notes]


def suggestions(record: RunRecord, facts: SamplerFacts, speed: Speed, error: float | None) -> list[str]:
    if record.stopped or not record.for_speed or not speed.used_kernels:
        return []
    found = [_too_short(record, facts), _time_goes_elsewhere(facts, speed)]
    if error is not None and math.isfinite(error) and record.inputs is not None and record.inputs.method != "sla":
        quality, tone = record.inputs.quality, grade_of_error(error).tone
        closer = f"set quality to {CLOSER_QUALITY[quality]}" if quality in CLOSER_QUALITY else "raise density"
        if quality == "high":
            closer = "set quality to custom, with a higher density than 0.2"
        if tone == "warning":
            found.append(f"For a closer result, {closer}, or set start_percent to 0.2.")
        elif tone == "plain":
            found.append(f"If details look worse, {closer}.")
        elif quality in FASTER_QUALITY and speed.attention.faster and not any(found):
            found.append(f"For more speed, try quality {FASTER_QUALITY[quality]}.")
    return list(filter(None, found))


def _lack_of_gain(record: RunRecord, facts: SamplerFacts) -> str | None:
    if record.stopped or record.winner is not None:  # the winner's note says what to do
        return None
    if not record.entries:
        return UNSEEN
    if not record.for_speed:
        return None
    sparse, dense = record.on(Route.SPARSE), record.on(Route.DENSE)
    if not sparse and not dense:
        return f"Winnow did nothing in this pass. {_fix_for_idling(record, facts)}".rstrip()
    if AttentionTimes.of(sparse + dense).slower:
        return f"Winnow was slower than the attention it replaced. {_fix_for_slowness(sparse, dense)}".rstrip()
    return None


def _fallbacks(record: RunRecord) -> list[str]:
    """For calls that were due to be sparse, and for any that a kernel failed on. Running out of memory has a note."""
    reasons = Counter(
        " ".join(str(entry.detail or entry.reason).split()).rstrip(".")
        for entry in record.on(Route.PASSED_THROUGH)
        if (entry.why_dense is None or entry.reason is Reason.KERNEL_FAILED) and entry.reason is not Reason.CANCELLED
    )
    return [f"{counted(count, 'attention call')} ran without Winnow: {why}." for why, count in reasons.items()]


def _fix_for_idling(record: RunRecord, facts: SamplerFacts) -> str:
    causes = {entry.why_dense for entry in record.entries}
    if None in causes:
        return ""  # `_fallbacks` gives the reason
    fix = next((fix for cause, fix in FIXES.items() if cause in causes), None)
    return fix or _too_short(record, facts) or "It saw no self-attention that it can take: remove the node."


def _too_short(record: RunRecord, facts: SamplerFacts) -> str | None:
    tokens = max((entry.tokens for entry in record.entries if entry.why_dense is Cause.UNDER_MIN_TOKENS), default=0)
    if not tokens or record.on(Route.SPARSE):
        return None
    what = "Each context window" if facts.has_context_windows else "This clip or picture"
    fact = f"{what} has {tokens:,} tokens, too few for min_tokens, so nothing was skipped."
    if tokens >= NodeInputs.min_tokens:
        return f"{fact} Its default is {NodeInputs.min_tokens}."
    larger = "longer windows" if facts.has_context_windows else "a longer or larger clip"
    return f"{fact} Skipping gains only from about {NodeInputs.min_tokens:,} tokens, with {larger}."


def _time_goes_elsewhere(facts: SamplerFacts, speed: Speed) -> str | None:
    share = speed.share_without_winnow
    if share is None or not speed.sampling or speed.attention.slower:
        return None
    if facts.offloaded >= NOTABLE_OFFLOAD and speed.attention.seconds < SMALL_SHARE * speed.sampling:
        return (
            f"Most of the time goes to the model's other layers, and to offloading: {facts.offloaded:.0%} of the model "
            "did not fit in VRAM, and is copied in at every step. A smaller model file, such as FP8 or GGUF, may help."
        )
    if share < SMALL_SHARE:
        return "Most of the time goes to the model's other layers. Winnow gains more on a longer or larger clip."
    return None


def _fix_for_slowness(sparse: list[CallRecord], dense: list[CallRecord]) -> str:
    if not any(entry.triton for entry in sparse + dense):
        return "On a CPU it shows the result, but not the speed: use an NVIDIA or AMD GPU."
    fixes = []
    if AttentionTimes.of(dense).slower:
        fixes.append("Set precision to 16-bit, which leaves dense calls to your own attention backend.")
    if AttentionTimes.of(sparse).slower:
        longest = max(entry.tokens for entry in sparse if AttentionTimes.of([entry]).slower)
        if longest < NodeInputs.min_tokens:
            fixes.append(
                f"At {longest:,} tokens this clip is too short: min_tokens is {NodeInputs.min_tokens} by default."
            )
        elif fmean(entry.raised_heads / max(1, entry.heads) for entry in sparse) > 0.5:
            fixes.append("Little could be skipped at this quality: choose a lower one, or a higher error_limit.")
        else:
            fixes.append(f"Choose a lower quality, or set min_tokens above {longest} to leave this size alone.")
    return " ".join(fixes)
