"""Reads a caller's own lookup table."""

import torch
from torch import Tensor

from .call import Pattern
from .operands import blocks_in

INTEGERS = (torch.int32, torch.int64)


def read_pattern(q: Tensor, k: Tensor, lut: Tensor, counts: Tensor | None, block_size: tuple[int, int]) -> Pattern:
    """Entries may come in any order, and a repeated one counts once. Checking their range waits for the GPU."""
    rows = (*q.shape[:2], blocks_in(q.shape[2], block_size[0]))
    key_blocks = blocks_in(k.shape[2], block_size[1])
    if not (isinstance(lut, Tensor) and lut.dtype in INTEGERS and lut.ndim == 4 and lut.shape[:3] == rows):
        raise ValueError(f"lut must be int32 of shape (batch, heads, query blocks, kept), which here starts {rows}.")
    lut = lut.to(q.device)
    used = torch.ones_like(lut, dtype=torch.bool)
    if counts is not None:
        if not (isinstance(counts, Tensor) and counts.dtype in INTEGERS and counts.shape == rows):
            raise ValueError(f"counts must be int32 of shape (batch, heads, query blocks), which here is {rows}.")
        if ((counts < 0) | (counts > lut.shape[3])).any():
            raise ValueError(f"counts must lie from 0 to {lut.shape[3]}, the number of entries in a row of lut.")
        used = torch.arange(lut.shape[3], device=q.device) < counts.to(q.device)[..., None]
    if (used & ((lut < 0) | (lut >= key_blocks))).any():
        raise ValueError(f"lut must name key blocks from 0 to {key_blocks - 1}. Use counts for rows that keep fewer.")
    kept = torch.zeros(*rows, key_blocks + 1, dtype=torch.bool, device=q.device)  # unused entries go to the last column
    return Pattern(kept.scatter_(3, lut.where(used, key_blocks).long(), True)[..., :-1], block_size)
