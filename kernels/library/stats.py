"""What `return_stats` gives."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.call import Call, Result
from ..spec.constants import AUDIT_ROWS
from ..spec.layout import spread_rows
from .exact import exact_rows


class Stats(NamedTuple):
    """Both are float32 (batch, heads), on the inputs' device."""

    density: Tensor  # the share of the logits that were computed
    error: Tensor  # on the audit's rows, relative to the exact output less the mean of the unprotected v


@torch.no_grad()
def stats_of(call: Call, result: Result) -> Stats:
    if result.stats is not None and result.stats.error is not None:
        return Stats(result.stats.density, result.stats.error)
    density = call.q.new_ones(call.q.shape[:2], dtype=torch.float32)
    if not (call.q.numel() and call.k.numel()):
        return Stats(density, 0 * density)
    rows = spread_rows(AUDIT_ROWS, call.q.shape[2], call.q.device)  # a dense call has no audit of its own
    return Stats(density, exact_rows(call, rows).error_of(result.out))
