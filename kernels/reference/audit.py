"""The audit, the guard and the correction, one head at a time."""

import itertools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.constants import AUDIT_CEILING, AUDIT_STEP, CORRECTION_GROUP, LOG2_E, SHIFT_MARGIN, TAIL_SHIFT, TINY
from ..spec.layout import for_heads, in_blocks, take_rows, unpacked
from ..spec.operands import AuditResult, Operands, Ranking, audit_rows_per_block, cdiv, guard_counts
from .attend import CHUNK_SCORES, FloatKV
from .select import kept_blocks


class _Part(NamedTuple):
    """The sample attended to some keys."""

    out: Tensor
    lse: Tensor  # (rows, 1), natural log


def audit(exact: Operands, operands: Operands, ranking: Ranking, limit: float) -> AuditResult:
    """Compare sparse `operands` with dense `exact` on a sample of rows. A `limit` of 0 raises none."""
    (batch, heads, _, head_dim), block = exact.q.values.shape, operands.block_size[0]
    per_block = audit_rows_per_block(operands.q.length, block)
    slots = _sample(operands.q.length, block, per_block).to(ranking.scores.device)
    rows = slots.expand(batch, heads, -1) if exact.q_order is None else exact.q_order[:, :, slots]
    exact_q = exact.q.values if exact.q.scale is None else unpacked(exact.q)
    exact_q, q = take_rows(exact_q, rows).float() * exact.scale, unpacked(operands.q)[:, :, slots] * exact.scale
    all_keys, keys = FloatKV(exact.keys, exact, heads), FloatKV(operands.keys, operands, heads)
    tail = operands.extra_kv and FloatKV(operands.extra_kv, operands, heads)
    v_scale = q.new_ones(batch, heads, 1) if operands.v_scale is None else for_heads(operands.v_scale, heads)

    guard_level, (error, shift) = q.new_zeros(batch, heads, dtype=torch.int32), q.new_zeros(2, batch, heads)
    residuals = q.new_zeros(batch, heads, len(slots), head_dim)
    for where in itertools.product(range(batch), range(heads)):
        exact_out = _attend(exact_q[where], all_keys, where, slots // block).out
        for place, count in enumerate(guard_counts(ranking.kept, ranking.scores.shape[3])):
            kept = kept_blocks(ranking.scores[where], count)
            parts = [_attend(q[where], keys, where, slots // block, kept, operands.block_size[1])]
            parts += [_attend(q[where], tail, where, slots // block, ~kept)] if tail else []
            residuals[where], shift[where] = _residual(
                exact_out, [p._replace(out=p.out * v_scale[where]) for p in parts]
            )
            guard_level[where], error[where] = place, _norm(residuals[where]) / _norm(exact_out).clamp_min(TINY**0.5)
            if not limit or error[where] <= limit:
                break
    return AuditResult(
        guard_level, error, shift, _correction(residuals, CORRECTION_GROUP * per_block) if tail else None
    )


def _sample(q_len: int, block: int, per_block: int) -> Tensor:
    """Middle rows would flatter the audit, so the place in the block varies."""
    index = torch.arange(cdiv(q_len, block) * per_block)
    first = index // per_block * block
    return first + index * AUDIT_STEP % (q_len - first).clamp_max(block)


def _attend(
    q: Tensor, source: FloatKV, where: tuple[int, ...], blocks: Tensor, seen: Tensor | None = None, span: int = 1
) -> _Part:
    """Row i is of query block blocks[i]. `seen` is (query blocks, runs of `span` keys)."""
    k, v, bias = source.at(where[0], where[1], slice(None))
    outs, lses = [], []
    for rows in torch.arange(len(q), device=q.device).split(max(1, CHUNK_SCORES // len(k))):
        logits = (q[rows] @ k.mT).add_(bias[blocks[rows]])
        if seen is not None:
            hidden = ~seen[blocks[rows]].repeat_interleave(span, 1)
            logits[:, : hidden.shape[1]].masked_fill_(hidden, -math.inf)
        row_max = logits.amax(1, keepdim=True).nan_to_num(math.nan, math.inf, 0)
        weights = logits.sub_(row_max).exp2_()
        row_sum = weights.sum(1, keepdim=True)
        lses.append((row_max + row_sum.log2()) / LOG2_E)
        outs.append((weights.div_(row_sum) @ v).where(row_sum != 0, 0))
    return _Part(torch.cat(outs), torch.cat(lses))


def _residual(exact_out: Tensor, parts: list[_Part]) -> tuple[Tensor, float]:
    """What the kept keys and the tail miss of the exact output, and the shift of the tail that was taken."""
    if len(parts) == 1:
        return exact_out - parts[0].out, 0.0
    kept, tail = parts

    def at(shift: float) -> tuple[Tensor, float]:
        share = (tail.lse + shift / LOG2_E - kept.lse).sigmoid().where(tail.lse != -math.inf, 0)
        return exact_out - kept.out.lerp(tail.out, share), shift

    best = at(0.0)
    for lower in (at(TAIL_SHIFT), at(2 * TAIL_SHIFT)):
        best = lower if _norm(lower[0]) < SHIFT_MARGIN * _norm(best[0]) else best
    return best


def _norm(x: Tensor) -> Tensor:
    return x.clamp(-AUDIT_CEILING, AUDIT_CEILING).norm()


def _correction(residuals: Tensor, group_rows: int) -> Tensor:
    """Each group's mean residual, shrunk by how much of it is the noise of its few rows."""
    members = in_blocks(residuals.new_ones(residuals.shape[2], 1), group_rows).sum(1)
    residuals = in_blocks(residuals, group_rows)
    mean = residuals.sum(3) / members
    signal = mean.square().sum(3, keepdim=True)
    noise = (residuals.square().sum((3, 4))[..., None] / members - signal) / (members - 1).clamp_min(1)
    shrinkage = 1 - noise / signal.clamp_min(TINY)
    return (mean * shrinkage.clamp_max(1)).where((shrinkage > 0) & (members > 1), 0)
