"""Joins attentions of the same queries over different keys."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """The (out, lse) of one softmax over all the parts' keys: each part counts for exp(its lse - the joint lse).

    A row that saw no key in a part has an lse of minus infinity there, and that part's output for it is not read.
    """
    outs, lses = list(outs), list(lses)
    _check_parts(outs, lses)
    dtype = functools.reduce(torch.promote_types, (out.dtype for out in outs))
    wide = torch.promote_types(dtype, torch.float32)
    parts = torch.stack([lse.to(wide) for lse in lses])
    blind = (parts == -math.inf).all(0)
    parts_or_zeros = parts.masked_fill(blind, 0)  # or the softmax and its gradient would be NaN
    batch, heads, tokens, head_dim = outs[0].shape
    total = outs[0].new_zeros(batch, tokens, heads, head_dim, dtype=wide).transpose(1, 2)
    for out, lse, share in zip(outs, parts, parts_or_zeros.softmax(0), strict=True):
        total.addcmul_(out.masked_fill((lse == -math.inf)[..., None], 0), share[..., None])
    return total.to(dtype), parts_or_zeros.logsumexp(0).masked_fill(blind, -math.inf).float()


def _check_parts(outs: list[Tensor], lses: list[Tensor]) -> None:
    if not outs or len(outs) != len(lses):
        raise ValueError(f"There are {len(outs)} outs and {len(lses)} lses. Give one of each for each part.")
    if not all(isinstance(x, Tensor) and x.is_floating_point() for x in (*outs, *lses)):
        raise ValueError("outs and lses must hold float tensors, as attention(..., return_lse=True) gives them.")
    for part, (out, lse) in enumerate(zip(outs, lses, strict=True)):
        if out.ndim != 4 or out.shape != outs[0].shape or lse.shape != out.shape[:3]:
            raise ValueError(
                f"Part {part} has an out of {tuple(out.shape)} and an lse of {tuple(lse.shape)}. Every out must be "
                "the same (batch, heads, tokens, head_dim), and its lse (batch, heads, tokens)."
            )
        if not out.device == lse.device == outs[0].device:
            raise ValueError(f"Part {part} is not all on {outs[0].device}. Move the parts to one device.")
