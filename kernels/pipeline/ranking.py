"""Packs a group of heads for a sparse call, and ranks its key blocks by the call's method."""

import math

from ..spec.operands import Operands, Ranking, blocks_in
from ..spec.precision import Mode
from ..spec.spans import Spans, clipped, total, touched_blocks
from ..spec.sparsity import SparsityConfig
from .backend import Backend
from .methods import clustered, sla, window
from .prepare import Inputs, prepare

METHODS = {"clustered": clustered, "sla": sla, "window": window}


def rank(
    backend: Backend, inputs: Inputs, mode: Mode, sparsity: SparsityConfig, *, for_lse: bool = False
) -> tuple[Operands, Ranking]:
    method = METHODS[sparsity.method]
    operands = prepare(backend, inputs, mode, sparsity.block_size, method.MOMENTS, for_lse=for_lse)
    operands, scores, count = method.rank(backend, operands, sparsity)
    forced = _protected_blocks(sparsity, operands.keys.k.length, sparsity.block_size[1])
    for start, stop in forced:
        scores[..., start:stop] = math.inf
    key_blocks = blocks_in(operands.keys.k.length, sparsity.block_size[1])
    return operands, Ranking(scores, min(key_blocks, count + total(forced)))


def protect_queries(ranking: Ranking, sparsity: SparsityConfig, q_len: int) -> None:
    for start, stop in _protected_blocks(sparsity, q_len, sparsity.block_size[0]):
        ranking.scores[:, :, start:stop] = math.inf


def _protected_blocks(sparsity: SparsityConfig, length: int, block: int) -> Spans:
    """A plan moves the protected tokens to the front. In their natural order, any block that holds one counts."""
    spans = clipped(sparsity.protected, length)
    return touched_blocks(((0, total(spans)),) if sparsity.needs_plan else spans, block)
