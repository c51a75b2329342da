"""Scores each pair of a query block and a key block, and selects the highest."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.layout import for_heads
from ..spec.operands import AuditResult, Lookup, Ranking, guard_counts, index_mask


def block_products(a: Tensor, b: Tensor) -> Tensor:
    """(batch, heads, query blocks, head_dim) times (batch, kv_heads, key blocks, head_dim), transposed."""
    return a @ for_heads(b, a.shape[1]).mT


def tail_bias(mean_sq: Tensor, variance: Tensor, log_weight: Tensor, factor: float, block: int) -> Tensor:
    """log_weight + factor * power.variance, the last at most log2(block). Hidden keys pad it to whole blocks."""
    # Huge inputs overflow these products to NaN. A NaN in the inputs themselves still reaches the logits.
    lift = block_products(mean_sq, variance * factor).nan_to_num_(math.inf).clamp_(0, math.log2(block))
    bias = lift + for_heads(log_weight, mean_sq.shape[1])[:, :, None]
    return F.pad(bias, (0, -bias.shape[3] % block), value=-math.inf)


def select_and_mask_tail(ranking: Ranking, audited: AuditResult | None, tail_bias: Tensor | None) -> Lookup:
    """The table at each head's level. In `tail_bias`, hide the kept blocks and shift the others."""
    key_blocks = ranking.scores.shape[3]
    counts = torch.tensor(guard_counts(ranking.kept, key_blocks) if audited else [ranking.kept])
    kept = kept_blocks(ranking.scores, counts[audited.guard_level.cpu()][..., None, None] if audited else counts)
    if tail_bias is not None and audited is not None:
        tail_bias[..., :key_blocks].add_(audited.tail_shift[..., None, None]).masked_fill_(kept, -math.inf)
    kept_first = kept.to(torch.uint8).argsort(dim=3, descending=True, stable=True)
    return Lookup(kept_first.int(), kept.sum(3, dtype=torch.int32))


def kept_blocks(scores: Tensor, count: Tensor | int) -> Tensor:
    bits = scores.contiguous().view(torch.int32)
    ordered = bits ^ (bits >> 31 & 0x7FFFFFFF)  # integers in the order of the floats
    best_first = (ordered | index_mask(scores.shape[-1])).argsort(dim=-1, descending=True, stable=True)
    return (best_first.argsort(-1) < torch.as_tensor(count, device=scores.device)) | (scores == math.inf)
