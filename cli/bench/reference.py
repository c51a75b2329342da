"""Float32 attention on a sample of queries: what each error is taken against."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .conditions import PLAIN, Conditions

SAMPLED_QUERIES = 512  # for each head


class Reference(NamedTuple):
    queries: Tensor  # their places among the tokens
    exact: Tensor  # float32 (batch, queries, ...)

    def error_of(self, out: Tensor) -> float:
        return float((out[:, self.queries].float() - self.exact).norm() / self.exact.norm())


def attention_reference(q: Tensor, k: Tensor, v: Tensor, conditions: Conditions = PLAIN) -> Reference:
    """q, k and v are (batch, tokens, heads, head_dim); k and v may have fewer heads."""
    _, q_len, heads, head_dim = q.shape
    queries = torch.randperm(q_len, generator=torch.Generator().manual_seed(0))[:SAMPLED_QUERIES].to(q.device)
    scale = head_dim**-0.5 if conditions.scale is None else conditions.scale
    outs = []
    for head in range(heads):
        k_head, v_head = (x[:, :, head * k.shape[2] // heads].float() for x in (k, v))
        logits = q[:, queries, head].float() @ k_head.mT * scale
        if conditions.mask is not None:
            mask = conditions.mask.expand(-1, heads, q_len, -1)[:, head, queries]
            logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        if conditions.causal:
            logits = logits.where(torch.arange(k.shape[1], device=q.device) <= queries[:, None], -math.inf)
        outs.append(logits.softmax(-1).nan_to_num_() @ v_head)  # a query that sees no key gives zeros
    return Reference(queries, torch.stack(outs, dim=2))
