"""The main loop, a few query blocks at a time."""

import itertools
import math

import torch
from torch import Tensor

from ..spec.layout import for_heads
from ..spec.operands import AttendAux, Operands
from .queries import as_operand, gathered, tokens_in_blocks
from .softmax import CHUNK_SCORES, FloatKV, Part, joined


def attend(operands: Operands, out: Tensor, return_lse: bool) -> AttendAux:
    """Writes the output into `out`, (batch, heads, q_len, head_dim)."""
    lse, row_sum = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    tokens, terms = tokens_in_blocks(operands.q, operands.block_size[0]), operands.tail_terms
    x, heads, largest = gathered(operands.q, tokens), out.shape[1], torch.finfo(out.dtype).max
    q = as_operand(x, operands)  # (batch, heads, blocks, block, width)
    for item, head in itertools.product(*map(range, out.shape[:2])):
        keys = FloatKV(operands.keys, operands, item, head)
        extra = operands.extra_kv and FloatKV(operands.extra_kv, operands, item, head)
        step = max(1, CHUNK_SCORES // (operands.block_size[0] * (len(keys.k) + (len(extra.k) if extra else 0))))
        for first in range(0, q.shape[2], step):
            at = item, head, slice(first, min(first + step, q.shape[2]))
            part = _attend_blocks(operands, q[at], keys, at)
            if extra:
                part, share = joined(part, extra.attended(q[at] @ extra.k.T + extra.bias[at[2], None]))
            rows, sums = part.out, (part.lse - part.row_max).exp2().where(part.lse != -math.inf, 1)
            if terms is not None and terms.v_amax is not None:
                apart = (x[at] - terms.q_mean[at][:, None]) * share * terms.gain[item, head]
                rows = rows + share * terms.offset[at][:, None] + apart @ terms.slope[item, head]
                v_amax = for_heads(terms.v_amax, heads)[item, head]
                rows = rows.nan_to_num().clamp(-v_amax, v_amax).masked_fill(part.lse.isnan(), math.nan)
            rows = rows if operands.normalize else rows * sums
            rows = rows.clamp(-largest, largest).where(rows.isfinite(), rows)
            present = tokens[at] >= 0
            places = item, head, tokens[at][present]
            out[places], row_sum[places] = rows[present].to(out.dtype), sums[present][:, 0]
            lse[places] = part.lse[present][:, 0] * math.log(2)
    if return_lse and operands.k_mean is not None:  # what centring the keys took off each logit
        lse += (
            (operands.q.values.float() @ for_heads(operands.k_mean, heads)[..., None])[..., 0]
            * operands.scale
            * math.log(2)
        )
    return AttendAux(lse if return_lse else None, None if operands.normalize else row_sum)


def _attend_blocks(operands: Operands, q: Tensor, keys: FloatKV, at: tuple[int, int, slice]) -> Part:
    """q is (blocks, block, width)."""
    (block_q, block_k), blocks = operands.block_size, at[2]
    k, v, bias = keys.k, keys.v, keys.bias[blocks]
    if operands.lookup is not None:
        counts = operands.lookup.counts[at]
        kept = operands.lookup.blocks[at][:, : max(1, int(counts.max()))].long()
        used = torch.arange(kept.shape[1], device=q.device) < counts[:, None]
        tokens = (kept.where(used, kept[:, :1])[..., None] * block_k + torch.arange(block_k, device=q.device)).flatten(
            1
        )
        k, v, bias = k[tokens], v[tokens], bias.gather(1, tokens).where(used.repeat_interleave(block_k, 1), -math.inf)
    logits = (q @ k.mT).add_(bias[:, None])
    if operands.causal:
        rows = torch.arange(blocks.start * block_q, blocks.stop * block_q, device=q.device).view(-1, block_q, 1)
        logits.masked_fill_(torch.arange(len(k), device=q.device) > rows, -math.inf)
    return keys.attended(logits, v)
