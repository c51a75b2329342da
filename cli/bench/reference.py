"""Float32 attention on a sample of queries: what each error is measured against."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .call_options import CallOptions

SAMPLED_QUERIES = 512  # for each head
FLAT = 0.01  # An output that varies by less than this share of v's spread is judged against that share.
TINY = 1e-30


class Reference(NamedTuple):
    queries: Tensor  # their indices among the tokens
    exact: Tensor  # float32 (batch, queries, heads, head_dim)
    in_picture: Tensor  # bool (queries,): those that are not protected
    detail: Tensor  # (batch, heads): the norm of what varies in those rows of `exact`

    def error_of(self, out: Tensor) -> float:
        return float((out[:, self.queries] - self.exact).norm() / self.exact.norm().clamp_min(TINY))

    def detail_error_of(self, out: Tensor) -> float:
        """As the node's audit defines error: neither a constant in v nor the protected rows can make it look small."""
        difference = (out[:, self.queries] - self.exact)[:, self.in_picture]
        return float((difference.norm(dim=(1, 3)) / self.detail).mean())


def attention_reference(q: Tensor, k: Tensor, v: Tensor, options: CallOptions) -> Reference:
    """q, k and v are (batch, tokens, heads, head_dim); k and v may have fewer heads."""
    _, q_len, heads, head_dim = q.shape
    queries = torch.randperm(q_len, generator=torch.Generator().manual_seed(0))[:SAMPLED_QUERIES].to(q.device)
    in_picture = _unprotected(queries, options)
    picture_keys = _unprotected(torch.arange(k.shape[1], device=k.device), options)
    scale = head_dim**-0.5 if options.scale is None else options.scale
    outs, details = [], []
    for head in range(heads):
        k_head, v_head = (x[:, :, head * k.shape[2] // heads].float() for x in (k, v))
        logits = q[:, queries, head].float() @ k_head.mT * scale
        if options.mask is not None:
            mask = options.mask.expand(-1, heads, q_len, -1)[:, head, queries]
            logits = logits.where(mask, -math.inf) if mask.dtype == torch.bool else logits + mask
        if options.causal:
            logits = logits.where(torch.arange(k.shape[1], device=q.device) <= queries[:, None], -math.inf)
        outs.append(logits.softmax(-1).nan_to_num_() @ v_head)  # A query that sees no key gives zeros.
        details.append(detail_of(outs[-1][:, in_picture], v_head[:, picture_keys]))
    return Reference(queries, torch.stack(outs, dim=2), in_picture, torch.stack(details, dim=1))


def detail_of(out: Tensor, v: Tensor) -> Tensor:
    """The norm of `out` about the mean of `v`, with a floor. Both are float32 (..., tokens, head_dim)."""
    mean = v.mean(-2, keepdim=True)
    floor = FLAT * (v - mean).norm(dim=(-2, -1)) * math.sqrt(out.shape[-2] / v.shape[-2])
    return (out - mean).norm(dim=(-2, -1)).maximum(floor).clamp_min(TINY)


def _unprotected(tokens: Tensor, options: CallOptions) -> Tensor:
    """Which of these token indices no span covers; all of them, if the spans leave none."""
    free = torch.ones_like(tokens, dtype=torch.bool)
    for start, stop in options.protected:
        free &= (tokens < start) | (tokens >= stop)
    return free | ~free.any()
