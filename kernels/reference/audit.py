"""The audit and the guard: which rows a head attends densely, its error on them, and whether it runs again."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec import constants
from ..spec.call import SparseStats
from ..spec.constants import AUDIT_CEILING, EXACT_ROWS, FLAT, GOLDEN, SILVER, TINY
from ..spec.operands import Audit, Guard, Operands, Outputs, Queries, QueryMoments, Start, Tables, cdiv
from .queries import tokens_in_blocks
from .softmax import Head, heads_of, joined_parts


def start_heads(q: Queries, moments: QueryMoments, tables: Tables, history: Tensor | None) -> Start:
    """The riskiest rows are exact, and their risk becomes zero. The guard starts from the last step's level."""
    assert moments.risk is not None
    risk, order = moments.risk.flatten(2), tokens_in_blocks(q, moments.risk.shape[3]).flatten(2)
    order = F.pad(order, (0, tables.slots - order.shape[2]), value=-1)
    if tables.exact_rows:
        top, riskiest = risk.topk(tables.exact_rows + 1)
        slots = _sparse_slots(tables, moments.risk.shape[3])[riskiest]
        is_exact, tokens = top > top[..., -1:], order.gather(2, slots)
        order[..., -EXACT_ROWS:][..., : tables.exact_rows] = tokens.where(is_exact, -1)[..., :-1]
        order.scatter_(2, slots, tokens.where(~is_exact, -1))
        risk.scatter_(2, riskiest, top.where(~is_exact, 0))
    level = risk.new_zeros(risk.shape[:2]) if history is None else history[..., 0]
    count = (tables.keeps * level.exp2() + 0.5).clamp_max(tables.candidates).int()
    return Start(order.int(), Guard(count, torch.zeros_like(count)))


def draw_rows(q: Queries, moments: QueryMoments, tables: Tables, history: Tensor | None) -> tuple[Tensor, Tensor]:
    """`Audit.tokens` and `Audit.weights`: a stratified sample, half of it drawn by risk, which moves with the step."""
    assert moments.risk is not None and q.order is not None
    risk, slots = moments.risk.flatten(2), _sparse_slots(tables, moments.risk.shape[3])
    step = risk.new_zeros(*risk.shape[:2], 1) if history is None else history[..., 2:]
    risk = (risk / risk.amax(2, keepdim=True).clamp_min(TINY)) ** 3
    chance = 1 + risk / risk.mean(2, keepdim=True).clamp_min(TINY)
    strata = torch.arange(tables.audit_rows, device=risk.device)
    draws = (strata + (strata * GOLDEN + step * SILVER + 0.5) % 1) / len(strata) * chance.sum(2, keepdim=True)
    drawn = torch.searchsorted(chance.cumsum(2), draws, right=True).clamp_max(len(slots) - 1)
    tokens = q.order.gather(2, slots[drawn])
    return tokens, (tokens >= 0) / chance.gather(2, drawn)


def _sparse_slots(tables: Tables, block: int) -> Tensor:
    return (tables.sparse_order[:, None] * block + torch.arange(block, device=tables.launch_order.device)).flatten()


def judge(
    operands: Operands, outputs: Outputs, audit: Audit | None, limit: float, stats: SparseStats, this_round: int
) -> None:
    """Fills in `stats` for the heads of this round, and gives the next round those that are over the limit.

    Such a head gets the keys that its error suggests, and after TRIES tries it is dense. A limit of 0 raises none.
    """
    tables, guard, choice = operands.tables, operands.guard, operands.lookup or operands.marks
    assert tables is not None and choice is not None
    dense_count = cdiv(operands.keys.k.length - bool(operands.marks), operands.block_size[1])
    for head in heads_of(stats.density):
        at, count = head[:2], int(head.of(guard.keeps)) if guard else tables.keeps
        if guard and guard.next_round[at] != this_round:
            continue
        kept = choice.counts[at].sum() / dense_count + tables.protected_blocks
        stats.density[at] = kept / (tables.protected_blocks + tables.sparse_blocks) if count < tables.candidates else 1
        stats.guard_level[at] = level = math.log2(count / tables.keeps) if count > tables.keeps else 0.0
        if audit is None or guard is None or stats.error is None or stats.history is None:
            continue
        squared, rounding = _squared_errors(head, operands, outputs, audit)
        _, earlier_rounding, calls = (0.0, 0.0, 0.0) if audit.history is None else audit.history[at].tolist()
        if audit.exact is None:
            squared, rounding = squared + earlier_rounding, earlier_rounding
        stats.error[at] = error = math.sqrt(squared)

        rise = constants.KEYS_PER_ERROR * math.log2(max(error, TINY) / (constants.AIM * limit)) if limit else 0.0
        guard.next_round[at] = -1
        if limit and not error <= limit and count < tables.candidates:
            wanted = count * max(2**rise, constants.LEAST_RISE ** (1 + 2 * this_round))
            has_try = this_round + 1 < constants.TRIES and wanted < tables.candidates
            guard.keeps[at], guard.next_round[at] = math.ceil(wanted) if has_try else tables.candidates, this_round + 1
        # A head that has just needed another try keeps what it got, or it would need one at every step.
        change = 0.0 if math.isnan(error) else max(rise, 0.0 if this_round else math.log2(constants.MOST_FALL))
        stats.history[at] = torch.tensor([max(0.0, level + change), rounding, calls + 1]).nan_to_num(0, 0)


def _squared_errors(head: Head, operands: Operands, outputs: Outputs, audit: Audit) -> tuple[float, float]:
    """Of the output, and of dense attention in the call's precision. Both are NaN if no exact value is finite.

    They are relative to what varies in the exact output: that output less the mean of the unprotected v.
    """
    assert outputs.out is not None and audit.log_weight is not None and audit.v_block_mean is not None
    assert operands.tables is not None and operands.v_amax is not None
    tokens, kept_keys = head.of(audit.tokens).long(), operands.tables.kept_keys
    out = head.of(outputs.out)[tokens]
    exact = dense = joined_parts(head.of(audit.dense)[..., : out.shape[1]], head.of(audit.dense_lse), 0)
    if audit.exact is not None and audit.exact_lse is not None:
        exact = joined_parts(head.of(audit.exact)[..., : out.shape[1]], head.of(audit.exact_lse), 0)
    blocks = head.of(audit.log_weight).exp2()
    blocks *= torch.where(kept_keys[: len(blocks)] == 1, 1e-20, 1.0)  # kept blocks count only if all are kept
    centre = blocks / blocks.sum().clamp_min(1e-37) @ head.of(audit.v_block_mean)
    spread = (head.of(audit.v_scale).double().square().mean() * math.pi / 2).sqrt().float()
    unit = spread.maximum(head.of(operands.v_amax) / AUDIT_CEILING)
    valid, weights = exact.isfinite() & (tokens >= 0)[:, None], head.of(audit.weights)[:, None]

    def squares(x: Tensor) -> Tensor:
        return (weights * ((exact - x) / unit).where(valid, 0).square()).sum()

    size = squares(centre).maximum((FLAT * spread / unit) ** 2 * (weights * valid).sum())
    # Any attention rounds its output, and more so beside a large constant. That is not counted.
    return float((squares(out) - squares(exact.to(out.dtype))).clamp_min(0) / size), float(squares(dense) / size)
