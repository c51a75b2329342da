"""Fits the node's sparsity to one call's tokens: which are never skipped, and where the picture's grid lies."""

import math
from dataclasses import replace

from ..kernels.spec.spans import merged, total
from ..kernels.spec.sparsity import SparsityConfig
from ..sampling.record import CallRecord, RunRecord
from ..sampling.settings import Settings
from .call import ComfyCall


def sparsity_for(settings: Settings, call: ComfyCall, entry: CallRecord, record: RunRecord) -> SparsityConfig:
    """Also notes the protected spans in `entry`, and in `record` what could not be done as asked."""
    sparsity, tokens = settings.sparsity, entry.known
    assert sparsity is not None and tokens is not None
    if settings.protect and not tokens.spans and tokens.grid is None:
        what = "this model" if record.family is None else f"the order of these {record.family} tokens"
        record.note(f"Winnow does not know {what}, so nothing could be protected: check that the prompt still acts.")
    if sparsity.method == "window":
        off_grid = merged(span[:2] for span in tokens.spans)
        if tokens.grid and math.prod(tokens.grid) + total(off_grid) == call.q_len == call.kv_len:
            entry.protected = off_grid  # a window has no place for these, so it keeps them whatever `protect` says
            return replace(sparsity, grid=tokens.grid, protected=off_grid)
        record.note("window needs the picture's grid, which is not known here, so clustered ran in its place.")
        sparsity = replace(sparsity, method="clustered")
    entry.protected = tokens.spans_of(settings.protect)
    return replace(sparsity, protected=entry.protected)
