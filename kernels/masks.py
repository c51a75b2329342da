"""Turns a mask that is the same for every query into a bias on each key."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .operands import LOG2_E

HIDDEN = -5000.0  # models hide keys with -10000 or with their type's lowest number as often as with -inf


class KeyBias(NamedTuple):
    values: Tensor  # float32 (batch, heads or 1, kv_len) in log2 units: at most 0, and -inf for a hidden key
    offset: Tensor  # (batch, heads or 1, 1), natural log: what was taken off, which only the LSE notices


def key_bias(mask: Tensor, batch: int, kv_len: int, causal: bool) -> KeyBias:
    mask = mask[(None,) * (4 - mask.ndim)][:, :, 0]
    if not mask.stride(1):
        mask = mask[:, :1]
    bias = torch.where(mask, 0.0, -math.inf).float() if mask.dtype == torch.bool else mask.float()
    bias = bias.expand(batch, -1, kv_len)
    offset = bias.amax(2, keepdim=True).nan_to_num(neginf=0.0)
    bias = bias - offset
    if not causal:  # or else an early query may see none but the lowest keys, as under ALiBi
        bias = bias.masked_fill(bias < HIDDEN, -math.inf)
    return KeyBias(bias * LOG2_E, offset)


def in_key_order(bias: Tensor, kv_heads: int, order: Tensor | None, block: int) -> Tensor:
    """The bias as a key source carries it: (batch, kv_heads, 1, tokens), padded to whole blocks with hidden keys."""
    bias = bias.expand(-1, kv_heads, -1)
    if order is not None:
        bias = bias.gather(2, order.long())
    return F.pad(bias, (0, -bias.shape[2] % block), value=-math.inf).contiguous()[:, :, None]
