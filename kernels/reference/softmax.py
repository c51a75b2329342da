"""Attention to one source of keys, and the joining of two."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import Keys, Packed, cdiv
from ..spec.precision import P_MAX
from .quantize import rounded

CHUNK_SCORES = 2**22  # logits held at once


class Part(NamedTuple):
    """Rows attended to some keys. With none, `out` is zero and the others are -inf."""

    out: Tensor
    lse: Tensor  # (..., rows, 1), in log2 units
    row_max: Tensor


class Head(NamedTuple):
    item: int
    head: int
    heads: int

    def of(self, x: Tensor) -> Tensor:
        """From a tensor that starts (batch, heads) or (batch, kv_heads)."""
        return x[self.item, self.head * x.shape[1] // self.heads]

    def unpacked(self, packed: Packed) -> Tensor:
        x = self.of(packed.values)[: packed.length].float()
        return x if packed.scale is None else x * self.of(packed.scale).repeat_interleave(packed.block)[: len(x), None]


def heads_of(x: Tensor) -> list[Head]:
    return [Head(item, head, x.shape[1]) for item in range(x.shape[0]) for head in range(x.shape[1])]


class FloatKV:
    """One head's packed keys and values in float32, and their bias. Hidden keys pad them to whole blocks."""

    def __init__(self, keys: Keys, head: Head, block: int = 1) -> None:
        length, self._v = keys.k.length, keys.v
        padding = max(1, cdiv(length, block := max(block, keys.v.block))) * block - length
        self.k, self.v = (F.pad(head.unpacked(x), (0, 0, 0, padding)) for x in keys[:2])
        bias = self.k.new_zeros(length) if keys.bias is None else head.of(keys.bias)[:length]
        self.bias = F.pad(bias, (0, padding), value=-math.inf)

    def attended(self, logits: Tensor, v: Tensor | None = None) -> Part:
        """`v`, if given, is some of this source's values. 8-bit weights are rounded against each block's highest."""
        row_max = logits.amax(-1, keepdim=True)
        shift = row_max.nan_to_num(math.nan, math.inf, 0)
        p = (logits - shift).exp2_()
        total = p.sum(-1, keepdim=True)
        if self._v.dtype in P_MAX:
            p = p.unflatten(-1, (-1, self._v.block))
            step = p.amax(-1, keepdim=True).clamp_min(TINY) / P_MAX[self._v.dtype]
            p = (rounded(p / step, self._v.dtype).float() * step).flatten(-2)
        return Part(p.div_(total.where(total != 0, 1)) @ (self.v if v is None else v), shift + total.log2(), row_max)


def joined(first: Part, second: Part) -> tuple[Part, Tensor]:
    """One softmax over both parts' keys, and the second's share of it."""
    share = ((second.lse - first.lse) * math.log(2)).sigmoid().where(second.lse != -math.inf, 0)
    out = (1 - share) * first.out + share * second.out
    return Part(out, torch.logaddexp2(first.lse, second.lse), first.row_max.maximum(second.row_max)), share


def joined_parts(outs: Tensor, lses: Tensor, dim: int) -> Tensor:
    """One softmax's output from its parts, which lie along `dim`. With no key, zeros."""
    return (outs * (lses * math.log(2)).softmax(dim).nan_to_num()[..., None]).sum(dim)
