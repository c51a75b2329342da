"""The main loop, a few query blocks at a time."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from ..spec.constants import LEAST_SHARE, LOG2_E, NO_TOKEN
from ..spec.layout import for_heads
from ..spec.operands import Operands, Outputs, cdiv
from .quantize import finite
from .queries import as_operand, gathered, tokens_in_blocks
from .softmax import CHUNK_SCORES, FloatKV, Head, Part, heads_of, joined, joined_parts


def attend(operands: Operands, outputs: Outputs, this_round: int = 0) -> None:
    """Writes `outputs`. A later round takes only the heads that the guard has given it, and not their dense blocks."""
    guard, (block_q, block_k), head_dim = operands.guard, operands.block_size, operands.q.values.shape[3]
    pending = [head for head in heads_of(operands.q.values) if not guard or head.of(guard.next_round) == this_round]
    if not pending:
        return
    tokens = tokens_in_blocks(operands.q, block_q)
    x = gathered(operands.q, tokens)
    q = as_operand(x, operands.q, operands.keys.k.dtype)  # (batch, heads, blocks, block, width)
    order = operands.tables.launch_order.long() if operands.tables else torch.arange(q.shape[2], device=q.device)
    dense_blocks = 0 if outputs.dense is None else outputs.dense.shape[3] // block_q
    for head in pending:
        keys = FloatKV(operands.keys, head, block_k)
        for places, sparse in _jobs(operands, head, dense_blocks, q.shape[2], this_round):
            blocks = order[places]
            part = _attend_blocks(operands, head, head.of(q)[blocks], keys, blocks, sparse)
            rows, sums = part.out[..., :head_dim], (part.lse - part.row_max).exp2().where(part.lse != -math.inf, 1)
            lse = part.lse[..., 0]
            if operands.v_scale is not None:
                rows = rows * head.of(operands.v_scale)
            if operands.v_mean is not None:
                rows = rows + head.of(operands.v_mean) * (part.lse != -math.inf)
            if operands.tail is not None and operands.v_amax is not None:
                rows = rows.clamp(-head.of(operands.v_amax), head.of(operands.v_amax))
            if operands.k_mean is not None:  # what centring the keys took off each logit
                lse = lse + head.of(x)[blocks] @ head.of(operands.k_mean) * operands.q.logit_scale
            if places.start < dense_blocks and outputs.dense is not None and outputs.dense_lse is not None:
                slots = slice(places.start * block_q, places.stop * block_q)  # each part holds an equal share
                head.of(outputs.dense)[:, slots, :head_dim] = rows.flatten(0, 1)
                head.of(outputs.dense_lse)[:, slots] = lse.flatten() - math.log2(outputs.dense.shape[2])
            else:
                _store(outputs, head, head.of(tokens)[blocks], rows, lse, sums)


def _jobs(
    operands: Operands, head: Head, dense: int, count: int, this_round: int
) -> Iterator[tuple[slice, slice | None]]:
    """A few places of the launch order at a time, and their indices among the sparse blocks if they skip any keys."""
    tables, guard, (block_q, block_k) = operands.tables, operands.guard, operands.block_size
    choice, length = operands.lookup or operands.marks, operands.keys.k.length
    if tables and guard and head.of(guard.keeps) >= tables.candidates:
        choice = None
    kept = length if choice is None else 2 * block_k * int(head.of(choice.counts).max())
    for start, stop, keys in ((0, 0 if this_round else dense, length), (dense, count, kept)):
        for first in range(start, stop, step := max(1, CHUNK_SCORES // (block_q * max(1, keys)))):
            last = min(stop, first + step)
            yield slice(first, last), slice(first - dense, last - dense) if choice and first >= dense else None


def _attend_blocks(
    operands: Operands, head: Head, q: Tensor, keys: FloatKV, blocks: Tensor, sparse: slice | None
) -> Part:
    """q is (blocks, block, width)."""
    k, v, bias = keys.k, keys.v, keys.bias[None]
    if sparse is not None:
        kept, used = _kept_keys(operands, head, sparse)
        k, v = (x.index_select(0, kept.flatten()).unflatten(0, kept.shape) for x in (k, v))
        bias = keys.bias[kept].where(used, -math.inf)
    logits = (q @ k.mT).add_(bias[:, None])
    if operands.causal:
        rows = blocks[:, None, None] * q.shape[1] + torch.arange(q.shape[1], device=q.device)[:, None]
        logits.masked_fill_(torch.arange(len(k), device=q.device) > rows, -math.inf)
    part = keys.attended(logits, v)
    if operands.prefix is not None:
        prefix = FloatKV(operands.prefix, head)
        part, _ = joined(part, prefix.attended(q @ prefix.k.T + prefix.bias))
    if sparse is not None and (tail := operands.tail) is not None and (marks := operands.marks) is not None:
        pooled = FloatKV(tail.pooled, head)
        part, share = joined(part, pooled.attended(q @ pooled.k.T + head.of(marks.tail_bias)[sparse, None]))
        head.of(tail.risk)[sparse] *= share[..., 0].nan_to_num().clamp_min(LEAST_SHARE) ** (1 / 3)
        offset = joined_parts(head.of(marks.offset)[sparse], head.of(marks.offset_lse)[sparse], 1)
        within = q @ head.unpacked(tail.slope).T - head.of(tail.intercept)[sparse, None]
        part = part._replace(out=part.out + finite(share * (offset[:, None] + within)))
    return part


def _kept_keys(operands: Operands, head: Head, sparse: slice) -> tuple[Tensor, Tensor]:
    """Each block's keys, padded to the longest list, and which places are used."""
    choice, block_k = operands.lookup or operands.marks, operands.block_size[1]
    assert choice is not None
    counts = head.of(choice.counts)[sparse]
    used = torch.arange(max(1, int(counts.max())), device=counts.device) < counts[:, None]
    if operands.marks is not None:
        marked = head.of(operands.marks.kept)[sparse].nonzero()[:, 1]
        return marked.new_zeros(used.shape).masked_scatter_(used, marked), used
    blocks = head.of(choice[0])[sparse, : used.shape[1]].long()
    blocks = blocks.where(used, blocks[:, :1]).clamp(0, cdiv(operands.keys.k.length, block_k) - 1)
    keys = blocks[..., None] * block_k + torch.arange(block_k, device=counts.device)
    return keys.flatten(1), used.repeat_interleave(block_k, 1)


def _store(outputs: Outputs, head: Head, tokens: Tensor, rows: Tensor, lse: Tensor, sums: Tensor) -> None:
    if outputs.out is None:
        return
    present, largest = tokens >= 0, torch.finfo(outputs.out.dtype).max
    if outputs.row_sum is not None:
        rows, head.of(outputs.row_sum)[tokens[present]] = rows * sums, sums[present][:, 0]
    rows = rows.clamp(-largest, largest).where(rows.isfinite(), rows)
    head.of(outputs.out)[tokens[present]] = rows[present].to(outputs.out.dtype)
    if outputs.lse is not None:
        head.of(outputs.lse)[tokens[present]] = lse[present] * math.log(2)


def join_dense(operands: Operands, outputs: Outputs) -> None:
    """Writes the dense blocks' rows into the output."""
    dense, lse, tables, (block_q, _) = outputs.dense, outputs.dense_lse, operands.tables, operands.block_size
    assert dense is not None and lse is not None and tables is not None
    tokens = tokens_in_blocks(operands.q, block_q)[:, :, tables.launch_order[: tables.dense_blocks].long()].flatten(2)
    rows = joined_parts(dense[..., : operands.q.values.shape[3]], lse, 2)
    lse = (lse / LOG2_E).logsumexp(2) * LOG2_E
    for head in heads_of(dense):
        _store(outputs, head, head.of(tokens), head.of(rows), head.of(lse), lse)


def restore_non_finite(operands: Operands, non_finite: Tensor, outputs: Outputs) -> None:
    """Packing turns infinities and NaN into zeros. This writes NaN wherever they would have spoiled the output."""
    if (out := outputs.out) is None or (non_finite == NO_TOKEN).all():
        return
    last_seen = torch.arange(out.shape[2], device=out.device)[:, None] if operands.causal else NO_TOKEN - 1
    bad_v, high_k, low_k = (first[:, :, None] <= last_seen for first in for_heads(non_finite, out.shape[1]).unbind(2))
    q = operands.q.values.float()  # an infinite key spoils the rows whose logit it does not send to -inf
    bad_rows = ((high_k & (q >= 0)) | (low_k & (q <= 0))).any(3)
    out.masked_fill_(bad_rows[..., None] | bad_v, math.nan)
    if outputs.lse is not None:
        outputs.lse.masked_fill_(bad_rows, math.nan)
