"""Exact attention for the audit's rows, the error against it, and the infinities that packing took out."""

import itertools
import math

import torch
from torch import Tensor

from ..spec.call import SparseStats
from ..spec.constants import AUDIT_CEILING, FLAT, NO_TOKEN
from ..spec.layout import for_heads, take_rows
from ..spec.operands import Audit, Guarded, Operands, cdiv
from .queries import as_operand, gathered, tokens_in_blocks
from .softmax import FloatKV


def attend_audit_rows(operands: Operands) -> tuple[Tensor, Tensor]:
    """`Audit.out` and `Audit.lse`, over every key."""
    tokens, blocks = audit_rows(operands)
    q = as_operand(gathered(operands.q, tokens), operands)
    heads = itertools.product(*map(range, q.shape[:2]))
    parts = [FloatKV(operands.keys, operands, *at).attend_rows(q[at], blocks) for at in heads]
    out, lse, _ = (torch.stack(pieces).unflatten(0, (*q.shape[:2], 1)) for pieces in zip(*parts, strict=True))
    return out, lse[..., 0]


def audit_rows(operands: Operands) -> tuple[Tensor, Tensor]:
    """Their tokens, (batch, heads, rows), and their query blocks, (rows,)."""
    assert operands.tables is not None
    slots, block = operands.tables.audit_slots.long(), operands.block_size[0]
    return tokens_in_blocks(operands.q, block).flatten(2)[:, :, slots], slots // block


class Yardstick:
    """Measures against what varies in a head's exact output: that output less the mean of the unprotected v."""

    def __init__(self, audit: Audit, operands: Operands, item: int, head: int) -> None:
        assert audit.v_block_mean is not None and audit.log_weight is not None and operands.tables is not None
        kv = item, head * audit.v_scale.shape[1] // audit.out.shape[1]
        weights = audit.log_weight[kv].exp2()
        weights *= torch.where(operands.tables.kept_keys[: len(weights)] == 1, 1e-20, 1.0)  # they count if all are kept
        centre = weights / weights.sum().clamp_min(1e-37) @ audit.v_block_mean[kv]
        self.exact = audit.out[item, head, 0]
        self._spread = (audit.v_scale[kv].double().square().mean() * math.pi / 2).sqrt().float()
        self._size = self.in_units(self.exact - centre).square().sum().maximum(FLAT**2 * self.exact.isfinite().sum())

    def in_units(self, x: Tensor) -> Tensor:
        """Of v's spread, and zero wherever the exact output is not finite."""
        return (x / self._spread).clamp(-AUDIT_CEILING, AUDIT_CEILING).where(self.exact.isfinite(), 0)

    def error(self, squares: Tensor) -> Tensor:
        return (squares.clamp_min(0) / self._size).sqrt()


def finish(
    operands: Operands,
    non_finite: Tensor | None,
    audit: Audit | None,
    guarded: Guarded | None,
    out: Tensor,
    lse: Tensor | None,
    stats: SparseStats | None,
) -> None:
    """Fills in `stats`, and writes NaN wherever an infinity or a NaN in k or v would have spoiled the output."""
    if stats is not None:
        assert operands.lookup is not None
        counts = operands.lookup.counts
        stats.density[:] = counts.sum(2) / (counts.shape[2] * cdiv(operands.keys.k.length, operands.block_size[1]))
        stats.guard_level[:] = guarded.level if guarded else 0
        if guarded is not None and stats.expected_error is not None:
            stats.expected_error[:] = guarded.error
        if audit is not None and stats.error is not None:
            rows = take_rows(out, audit_rows(operands)[0])
            for at in itertools.product(*map(range, out.shape[:2])):
                # Any attention rounds its output, and more so beside a large constant. That is not counted.
                scale = Yardstick(audit, operands, *at)
                residual, rounding = (scale.in_units(scale.exact - x) for x in (rows[at], scale.exact.to(out.dtype)))
                stats.error[at] = scale.error(residual.square().sum() - rounding.square().sum())

    if non_finite is not None and (non_finite < NO_TOKEN).any():
        last_seen = torch.arange(out.shape[2], device=out.device)[:, None] if operands.causal else NO_TOKEN - 1
        bad_v, high_k, low_k = (
            first[:, :, None] <= last_seen for first in for_heads(non_finite, out.shape[1]).unbind(2)
        )
        q = operands.q.values.float()  # an infinite key spoils the rows whose logit it does not send to -inf
        bad_rows = ((high_k & (q >= 0)) | (low_k & (q <= 0))).any(3)
        out.masked_fill_(bad_rows[..., None] | bad_v, math.nan)
        if lse is not None:
            lse.masked_fill_(bad_rows, math.nan)
