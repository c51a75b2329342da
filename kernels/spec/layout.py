"""Reshaping that the planner and the PyTorch reference share."""

import torch
import torch.nn.functional as F
from torch import Tensor


def for_heads(x: Tensor, heads: int) -> Tensor:
    """(batch, kv_heads, ...) with each k/v head repeated for the heads that it serves."""
    return x if x.shape[1] == heads else x.repeat_interleave(heads // x.shape[1], 1)


def take_rows(x: Tensor, rows: Tensor) -> Tensor:
    """x is (batch, heads, tokens, channels) and `rows` (batch, heads, any)."""
    return x.gather(2, rows.long()[..., None].expand(-1, -1, -1, x.shape[3]))


def in_blocks(x: Tensor, block: int) -> Tensor:
    """(..., tokens, channels) as (..., blocks, block, channels), padded with zeros."""
    return F.pad(x, (0, 0, 0, -x.shape[-2] % block)).unflatten(-2, (-1, block))


def spread_rows(count: int, length: int, device: torch.device) -> Tensor:
    """One row from each of `count` equal stretches, at a place that varies, so that no period of a grid is favoured."""
    index = torch.arange(count, device=device)
    return (index * 64 + index * 37 % 64) * length // (count * 64)


def token_major(out: Tensor) -> Tensor:
    """(batch, heads, tokens, head_dim) with each token's heads together, as the kernels write and the ops promise."""
    return out.transpose(1, 2).contiguous().transpose(1, 2)
