"""Which path a call takes. A pure function of the call, the settings and the device, so a seed's result repeats."""

import functools
import math
from dataclasses import replace
from typing import NamedTuple

from ..kernels.device.ladder import mode_for
from ..kernels.spec.spans import merged, total
from ..kernels.spec.sparsity import SparsityConfig
from .call import AttentionCall, CallSite
from .causes import Cause, Reason
from .int8_speed import CPU, GEFORCE, HOPPER, UNMEASURED, int8_is_faster
from .record import Route
from .settings import NodeInputs, Settings
from .tokens import TokenLayout

# What a key that every query keeps costs a sparse call, over its cost in a dense call in 8 bits. The keys of long
# references cannot be skipped, so this many times their number is taken off before a call is held against min_tokens.
KEPT_KEY_COST = 1.25
# A short sparse call takes a slow CPU 3 ms to launch, and Hopper up to 3.5 ms in all. A dense call of less work than
# this (heads * queries * keys * head_dim) is over by then. GeForce's is an RTX 4090's.
SPARSE_GAINS_FROM = {GEFORCE: 3.4e11, UNMEASURED: 3.4e11, HOPPER: 5.3e11, CPU: 0}

NOTHING_PROTECTED = (
    "Winnow does not know the order of this model's tokens, so nothing could be protected: check that the prompt "
    "still acts."
)
NO_GRID = "window needs the picture's grid, which is not known here, so clustered ran in its place."


class Decision(NamedTuple):
    path: Route
    why_dense: Cause | None = None
    reason: Reason | None = None  # why it is passed through
    precision: str | None = None  # None when passed through
    sparsity: SparsityConfig | None = None
    notes: tuple[str, ...] = ()  # for the user


def route(settings: Settings, layers: int, call: AttentionCall, site: CallSite, gpu: str) -> Decision:
    """`layers` is the model's number of layers, and `gpu` is one of the architectures in `int8_speed`."""
    cause = _why_dense(settings, layers, call, site, gpu)
    if call.unknown_keyword:
        return Decision(Route.PASSED_THROUGH, cause, Reason.UNKNOWN_KEYWORD)
    if call.needs_float32:
        return Decision(Route.PASSED_THROUGH, cause, Reason.NEEDS_FLOAT32)
    if cause is None:
        assert settings.sparsity is not None and isinstance(site.tokens, TokenLayout)
        sparsity, notes = _fit_sparsity(settings.sparsity, settings.protect, site.tokens, call.q_len, call.kv_len)
        precision = mode_for(settings.precisions[0], call.q.device) if call.may_quantize else "16-bit"
        return Decision(Route.SPARSE, precision=precision, sparsity=sparsity, notes=notes)
    if not settings.precisions and settings.captures and not any(settings.emphasis):
        return Decision(Route.PASSED_THROUGH, cause, Reason.ONLY_CAPTURING)
    if gpu == CPU:
        return Decision(Route.PASSED_THROUGH, cause, Reason.ON_CPU)
    chosen = _dense_precision(settings, call, site, gpu) if call.may_quantize else Reason.FORBIDS_8_BIT
    if not isinstance(chosen, Reason):
        return Decision(Route.DENSE, cause, precision=chosen)
    if site.emphasised:  # a mask slows PyTorch down, and some backends ignore it
        return Decision(Route.DENSE, cause, precision="16-bit")
    return Decision(Route.PASSED_THROUGH, cause, chosen)


def _why_dense(settings: Settings, layers: int, call: AttentionCall, site: CallSite, gpu: str) -> Cause | None:
    if settings.sparsity is None:
        return Cause.SPARSITY_OFF
    if not isinstance(site.tokens, TokenLayout):
        return site.tokens
    if min(call.q_len, call.kv_len) < settings.min_tokens:
        return Cause.UNDER_MIN_TOKENS
    if "reference" in settings.protect and (references := site.tokens.long_references(call.kv_len)):
        cost = KEPT_KEY_COST if call.may_quantize else 1
        if max(0, call.kv_len - cost * references) < settings.min_tokens:
            return Cause.MOSTLY_REFERENCES
    work = call.heads * call.q_len * call.kv_len * call.head_dim  # ComfyUI batches by free memory, so of one item
    # Whoever lowers min_tokens asks for sparse calls where they may not pay.
    if work < SPARSE_GAINS_FROM[gpu] and settings.min_tokens >= NodeInputs.min_tokens:
        return Cause.TOO_LITTLE_WORK
    if site.forward.why_dense is not None:
        return site.forward.why_dense
    if site.layer is None:
        return Cause.UNKNOWN_LAYER if settings.dense_layers.ranges else None
    return Cause.IN_DENSE_LAYERS if settings.dense_layers.includes(site.layer, layers) else None


@functools.lru_cache(maxsize=256)
def _fit_sparsity(
    sparsity: SparsityConfig, protect: tuple[str, ...], tokens: TokenLayout, q_len: int, kv_len: int
) -> tuple[SparsityConfig, tuple[str, ...]]:
    """Adds the call's protected spans and its grid. Also returns a note for each thing that cannot be done as asked."""
    notes = [NOTHING_PROTECTED] if protect and not tokens.spans and tokens.grid is None else []
    off_grid = merged(span[:2] for span in tokens.spans)
    has_grid = tokens.grid is not None and math.prod(tokens.grid) + total(off_grid) == q_len == kv_len
    if sparsity.method == "window":
        if has_grid:  # a window has no place for the other tokens, so it keeps them whatever `protect` says
            return replace(sparsity, grid=tokens.grid, protected=off_grid), ()
        sparsity, notes = replace(sparsity, method="clustered"), [*notes, NO_GRID]
    # Every query keeps the keys of long references, but the references' own queries are as sparse as the picture's.
    as_keys = protect if tokens.keys_only else ["reference"] if tokens.long_references(kv_len) else []
    protected = tokens.spans_of([kind for kind in protect if kind not in as_keys])
    protected_keys = tokens.spans_of([kind for kind in protect if kind in as_keys])
    return replace(sparsity, grid=tokens.grid, protected=protected, protected_keys=protected_keys), tuple(notes)


def _dense_precision(settings: Settings, call: AttentionCall, site: CallSite, gpu: str) -> str | Reason:
    """The first precision that takes a dense call, from the last node to the first, or why none does."""
    reason, heads = Reason.NO_EMPHASIS, len(call.q) * call.heads
    for precision in settings.precisions:
        if precision == "16-bit":
            reason = Reason.IN_16_BIT
        elif precision == "auto" and site.other_backend:
            reason = Reason.OTHER_BACKEND
        elif precision == "auto" and not int8_is_faster(gpu, heads, call.q_len, call.kv_len, call.head_dim):
            reason = Reason.NO_GAIN
        else:
            return mode_for(precision, call.q.device)
    return reason
