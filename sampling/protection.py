"""Fits the chosen sparsity to one call's tokens: which are never skipped, and where the picture's grid lies."""

import functools
import math
from dataclasses import replace

from ..kernels.spec.spans import merged, total
from ..kernels.spec.sparsity import SparsityConfig
from .tokens import TokenLayout

NOTHING_PROTECTED = (
    "Winnow does not know the order of this model's tokens, so nothing could be protected: check that the prompt "
    "still acts."
)
NO_GRID = "window needs the picture's grid, which is not known here, so clustered ran in its place."


@functools.lru_cache(maxsize=256)
def fit_sparsity(
    sparsity: SparsityConfig, protect: tuple[str, ...], tokens: TokenLayout, q_len: int, kv_len: int
) -> tuple[SparsityConfig, tuple[str, ...]]:
    """Also returns a note for each thing that could not be done as asked."""
    notes = [NOTHING_PROTECTED] if protect and not tokens.spans and tokens.grid is None else []
    off_grid = merged(span[:2] for span in tokens.spans)
    has_grid = tokens.grid is not None and math.prod(tokens.grid) + total(off_grid) == q_len == kv_len
    if sparsity.method == "window":
        if has_grid:  # a window has no place for the other tokens, so it keeps them whatever `protect` says
            return replace(sparsity, grid=tokens.grid, protected=off_grid), ()
        sparsity, notes = replace(sparsity, method="clustered"), [*notes, NO_GRID]
    return replace(sparsity, protected=tokens.spans_of(protect)), tuple(notes)
