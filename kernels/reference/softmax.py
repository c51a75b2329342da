"""Attention to one source of keys, and the joining of two."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import Keys, Operands, Packed, cdiv
from ..spec.precision import P_MAX
from .quantize import rounded

CHUNK_SCORES = 2**22  # logits held at once


class Part(NamedTuple):
    """Rows attended to some keys. With none, `out` is zero and the others are -inf."""

    out: Tensor
    lse: Tensor  # (..., rows, 1), in log2 units
    row_max: Tensor


class FloatKV:
    """One head's keys in float32, its values in the inputs' units, and a bias for each query block."""

    def __init__(self, keys: Keys, operands: Operands, item: int, head: int) -> None:
        (heads, head_dim), self._block = operands.q.values.shape[1::2], operands.block_size[1]

        def own(x: Tensor) -> Tensor:
            return x[item, head * x.shape[1] // heads]

        def unpacked(packed: Packed) -> Tensor:
            x = own(packed.values).float()[: packed.length]
            x = F.pad(x, (0, 0, 0, max(1, cdiv(len(x), self._block)) * self._block - len(x)))
            if packed.scale is None:
                return x
            return x * own(packed.scale).repeat_interleave(1 if packed.scaled_by_row else self._block)[:, None]

        self.k, self.v, self._v_dtype = unpacked(keys.k), unpacked(keys.v)[:, :head_dim], keys.v.dtype
        self._v_scale = 1.0 if operands.v_scale is None else own(operands.v_scale)
        self._v_mean = 0.0 if operands.v_mean is None else own(operands.v_mean)
        bias = self.k.new_zeros(1, len(self.k)) if keys.bias is None else own(keys.bias)
        bias = bias.masked_fill(torch.arange(len(self.k), device=bias.device) >= keys.k.length, -math.inf)
        self.bias = bias.expand(cdiv(operands.q.length, operands.block_size[0]), -1)

    def attended(self, logits: Tensor, v: Tensor | None = None) -> Part:
        """`v`, if given, is some of this source's blocks. 8-bit weights are rounded against each block's highest."""
        row_max = logits.amax(-1, keepdim=True)
        shift = row_max.nan_to_num(math.nan, math.inf, 0)
        p = (logits - shift).exp2_()
        total = p.sum(-1, keepdim=True)
        if self._v_dtype in P_MAX:
            p = p.unflatten(-1, (-1, self._block))
            step = p.amax(-1, keepdim=True).clamp_min(TINY) / P_MAX[self._v_dtype]
            p = (rounded(p / step, self._v_dtype).float() * step).flatten(-2)
        out = p.div_(total.where(total != 0, 1)) @ (self.v if v is None else v) * self._v_scale
        return Part(out + self._v_mean * (total != 0), shift + total.log2(), row_max)

    def attend_rows(self, q: Tensor, blocks: Tensor, block_bias: Tensor | None = None) -> Part:
        """Row i is of query block blocks[i]. `block_bias`, (rows, key blocks), is added to whole blocks."""
        parts = []
        for rows in torch.arange(len(q), device=q.device).split(max(1, CHUNK_SCORES // len(self.k))):
            logits = (q[rows] @ self.k.T).add_(self.bias[blocks[rows]])
            if block_bias is not None:
                logits.unflatten(1, (block_bias.shape[1], -1)).add_(block_bias[rows, :, None])
            parts.append(self.attended(logits))
        return Part._make(torch.cat(pieces) for pieces in zip(*parts, strict=True))


def joined(first: Part, second: Part) -> tuple[Part, Tensor]:
    """One softmax over both parts' keys, and the second's share of it."""
    share = ((second.lse - first.lse) * math.log(2)).sigmoid().where(second.lse != -math.inf, 0)
    out = (1 - share) * first.out + share * second.out
    return Part(out, torch.logaddexp2(first.lse, second.lse), first.row_max.maximum(second.row_max)), share
