"""The guard, one head at a time."""

import itertools
import math

import torch
from torch import Tensor

from ..spec.constants import GUARD_ROUNDS, LEVELS_PER_OCTAVE, LOG2_E, MAX_GAIN, TINY
from ..spec.layout import for_heads
from ..spec.operands import Audit, Guarded, Operands, Tail, TailTerms, guard_counts
from .audit import Yardstick, audit_rows
from .quantize import finite
from .queries import as_operand, gathered
from .select import as_lookup, kept_blocks
from .softmax import FloatKV, joined


def guard(operands: Operands, scores: Tensor, tail: Tail | None, audit: Audit, limit: float) -> Guarded:
    """Selects each head's blocks, hides them in the tail's bias, and fits the tail to the audit's rows.

    A head over `limit` jumps to the level that its error suggests, and after GUARD_ROUNDS tries it is dense.
    A limit of 0 raises none.
    """
    assert operands.tables is not None
    counts, kept = guard_counts(operands.tables.kept, scores.shape[3]), torch.empty_like(scores, dtype=torch.bool)
    levels, errors = scores.new_zeros(scores.shape[:2], dtype=torch.int32), scores.new_zeros(scores.shape[:2])
    trial = _Trial(operands, tail)
    for at in itertools.product(*map(range, scores.shape[:2])):
        level, yardstick = 0, Yardstick(audit, operands, *at)
        for this_round in range(GUARD_ROUNDS + 1):
            kept[at] = kept_blocks(scores[at], operands.tables, counts[level])
            if tail is not None and tail.keys.bias is not None:
                tail.keys.bias[at][:, : scores.shape[3]].masked_fill_(kept[at], -math.inf)
            is_dense = level == len(counts) - 1
            error = math.nan if this_round and is_dense else trial.error(at, kept[at], yardstick)
            if not limit or error <= limit or is_dense:
                break
            jump = math.inf
            if math.isfinite(error) and this_round + 1 < GUARD_ROUNDS:
                jump = max(this_round + 1, math.ceil(LEVELS_PER_OCTAVE * math.log2(error / limit)))
            level = int(min(len(counts) - 1, level + jump))
        levels[at], errors[at] = level, error
    return Guarded(as_lookup(kept), levels, errors, trial.terms)


class _Trial:
    """Attends the audit's rows as the main loop would."""

    def __init__(self, operands: Operands, tail: Tail | None) -> None:
        tokens, self._blocks = audit_rows(operands)
        self._operands, self._tail, self._x, self.terms = operands, tail, gathered(operands.q, tokens), None
        self._q = as_operand(self._x, operands)
        if tail is not None:
            self._means = as_operand(tail.q_mean, operands)
            slope = finite(for_heads(tail.covariance.sum(2), tokens.shape[1]) * (operands.scale / LOG2_E))
            gain = slope.new_zeros(slope.shape[:2])
            self.terms = TailTerms(tail.q_mean, torch.zeros_like(tail.q_mean), slope, gain, tail.v_amax)

    def error(self, at: tuple[int, ...], kept: Tensor, yardstick: Yardstick) -> float:
        """Also sets this head's offsets and gain."""
        keys, blocks = FloatKV(self._operands.keys, self._operands, *at), self._blocks
        part = keys.attend_rows(self._q[at], blocks, torch.where(kept[blocks], 0.0, -math.inf))
        if self._tail is None or self.terms is None:
            return float(yardstick.error(yardstick.in_units(yardstick.exact - part.out).square().sum()))

        pooled, each = FloatKV(self._tail.keys, self._operands, *at), torch.arange(len(kept), device=kept.device)
        skipped = keys.attend_rows(self._means[at], each, self._tail.lift[at].T.masked_fill(kept, -math.inf))
        self.terms.offset[at] = finite(skipped.out - pooled.attend_rows(self._means[at], each).out)
        part, share = joined(part, pooled.attend_rows(self._q[at], blocks))
        residual = yardstick.in_units(yardstick.exact - part.out - share * self.terms.offset[at][blocks])
        term = yardstick.in_units(finite(share * (self._x[at] - self.terms.q_mean[at][blocks]) @ self.terms.slope[at]))
        gain = ((residual * term).sum() / term.square().sum().clamp_min(TINY)).nan_to_num(0).clamp(0, MAX_GAIN)
        self.terms.gain[at] = gain
        return float(yardstick.error((residual - gain * term).square().sum()))
