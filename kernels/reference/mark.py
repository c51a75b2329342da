"""Choosing each query block's keys, and the tail's terms for the keys that it skips."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import KEY_TILE, LOG2_E, POOL_GROUP, SKIPPED_VARIANCE, WIDEN
from ..spec.layout import spread_rows
from ..spec.operands import Marks, Operands, QueryMoments, cdiv
from .quantize import finite
from .softmax import FloatKV, heads_of


def mark_keys(operands: Operands, queries: QueryMoments, this_round: int) -> Marks:
    """For the heads of this round. `kept` is bool (batch, heads, sparse blocks, keys).

    A key's score is its logit for the block's mean, widened by the better half of the block and by the block's spread.
    With the tail's bias, the mean gives each pooled key the true weight of its skipped keys, lifted by half the
    variance that the queries' spread gives their logits.
    """
    tables, tail, guard = operands.tables, operands.tail, operands.guard
    probes, spread = queries.probes, operands.keys.spread
    assert tables and tail and guard and probes is not None and spread is not None
    assert queries.deviation is not None
    blocks, groups, candidates = probes.shape[:3], tables.pools // POOL_GROUP, tables.candidates
    marks = operands.marks or Marks(
        probes.new_ones(*blocks, operands.keys.k.length - 1, dtype=torch.bool),
        probes.new_zeros(blocks, dtype=torch.int32),
        *(probes.new_zeros(*blocks, *shape) for shape in ([tables.pools], [groups, probes.shape[4]], [groups], [])),
    )
    for head in heads_of(probes):
        count = int(head.of(guard.keeps))
        if head.of(guard.next_round) != this_round or count >= candidates:
            continue
        keys, pooled, (mean, half) = FloatKV(operands.keys, head), FloatKV(tail.pooled, head), head.of(probes).unbind(1)
        logits = torch.addmm(keys.bias[:candidates], mean, keys.k[:candidates].T)
        scores = (half @ keys.k[:candidates].T).abs_().add_(logits)
        scores.addr_(head.of(queries.deviation), head.of(spread)[:candidates], alpha=WIDEN)
        cut = head.of(marks.cut).copy_(_threshold(scores, count))
        kept = head.of(marks.kept)[:, :candidates].copy_(scores > cut[:, None])
        head.of(marks.counts).copy_(head.of(marks.kept).sum(1))

        hidden = tables.pools * tables.pool - candidates
        logits = F.pad(logits.masked_fill_(kept, -math.inf), (0, hidden), value=-math.inf).unflatten(1, (groups, -1))
        shift = logits.amax(2, keepdim=True).nan_to_num(neginf=0)
        p = (logits - shift).exp2_()  # (blocks, groups, keys)
        sums = p.unflatten(2, (POOL_GROUP, -1)).sum(3)
        by_keys = p.transpose(0, 1) @ F.pad(keys.v[:candidates], (0, 0, 0, hidden)).unflatten(0, (groups, -1))
        by_pools = sums.transpose(0, 1) @ pooled.v.unflatten(0, (groups, -1))
        head.of(marks.offset).copy_(finite((by_keys - by_pools).transpose(0, 1) / sums.sum(2, keepdim=True)))

        lift = head.of(queries.deviation)[:, None].square() * head.of(tail.variance) * (SKIPPED_VARIANCE / (2 * LOG2_E))
        lift = lift.nan_to_num_(math.inf).clamp_max_(math.log2(tables.pool))  # huge inputs give NaN
        weight = (sums.log2() + shift).flatten(1) + lift
        head.of(marks.tail_bias).copy_((weight - mean @ pooled.k.T).nan_to_num(-math.inf, -math.inf, -math.inf))
        head.of(marks.offset_lse).copy_((weight.unflatten(1, (groups, -1)) / LOG2_E).logsumexp(2) * LOG2_E)
    return marks


def _threshold(scores: Tensor, count: int) -> Tensor:
    """A score that about `count` of each row exceed, from the three highest in each column of a sample."""
    candidates = scores.shape[1]
    tiles = min(max(cdiv(candidates, count), 3), candidates // KEY_TILE)
    sample = scores[:, spread_rows(tiles * KEY_TILE, candidates, scores.device)].unflatten(1, (tiles, KEY_TILE))
    rank = count * tiles * KEY_TILE // candidates
    return sample.topk(min(3, tiles), 1).values.flatten(1).topk(rank + 1).values[:, -1]
