"""Ranks the key blocks for each query block, by the call's method."""

import math

from ..spec.operands import Operands, Ranking, cdiv
from ..spec.spans import Spans, clipped, total, touched_blocks
from ..spec.sparsity import SparsityConfig
from .backend import KernelSet
from .methods import clustered, sla, window
from .prepare import Moments

METHODS = {"clustered": clustered, "sla": sla, "window": window}


def moments_for(sparsity: SparsityConfig | None) -> Moments:
    return Moments() if sparsity is None else METHODS[sparsity.method].MOMENTS


def rank(backend: KernelSet, operands: Operands, sparsity: SparsityConfig) -> tuple[Operands, Ranking]:
    """Protected keys are kept on top of the method's count. The method may add a pooled tail to the operands."""
    operands, scores, count = METHODS[sparsity.method].rank(backend, operands, sparsity)
    forced = _protected_blocks(sparsity, operands.keys.k.length, sparsity.block_size[1])
    for start, stop in forced:
        scores[..., start:stop] = math.inf
    key_blocks = cdiv(operands.keys.k.length, sparsity.block_size[1])
    return operands, Ranking(scores, min(key_blocks, count + total(forced)))


def protect_queries(ranking: Ranking, sparsity: SparsityConfig, q_len: int) -> None:
    for start, stop in _protected_blocks(sparsity, q_len, sparsity.block_size[0]):
        ranking.scores[:, :, start:stop] = math.inf


def _protected_blocks(sparsity: SparsityConfig, length: int, block: int) -> Spans:
    """A plan moves the protected tokens to the front. In their natural order, any block that holds one counts."""
    spans = clipped(sparsity.protected, length)
    return touched_blocks(((0, total(spans)),) if sparsity.needs_plan else spans, block)
