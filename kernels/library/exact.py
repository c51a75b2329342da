"""Float32 attention on chosen rows, and an output's error against it as the audit defines that."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.call import Call
from ..spec.constants import FLAT, TINY
from ..spec.spans import Spans
from .fallback import masked_logits

ROWS_AT_ONCE = 2048


class Exact(NamedTuple):
    rows: Tensor  # the queries' indices
    out: Tensor  # (batch, heads, rows, head_dim)
    counted: Tensor  # float (rows, 1): 0 for a protected row, which could only make an error look small
    variation: Tensor  # (batch, heads): the mean square of `out` about the mean of the unprotected v

    def error_of(self, out: Tensor) -> Tensor:
        """Each head's relative error, (batch, heads). Rounding to the output's type does not count."""
        squares = (out[:, :, self.rows] - self.out).square() - (self.out.to(out.dtype) - self.out).square()
        return (_mean(squares, self.counted).mean((2, 3)).clamp_min(0) / self.variation.clamp_min(TINY)).sqrt()


def exact_rows(call: Call, rows: Tensor, protected: Spans = ()) -> Exact:
    """It takes one head at a time, so it needs little memory."""
    q, k = (call.q, call.k) if call.quantized is None else (x.dequantize() for x in call.quantized)
    counted_rows, counted_keys = (_unprotected(x, protected) for x in (rows, torch.arange(k.shape[2], device=k.device)))
    outs, variations = [], []
    for head in range(q.shape[1]):
        keys, v = (x[:, head * k.shape[1] // q.shape[1], None].float() for x in (k, call.v))
        mask = None if call.mask is None else call.mask.expand(*q.shape[:3], k.shape[2])[:, head, None]
        parts = []
        with torch.autocast(q.device.type, enabled=False):
            for part in rows.split(ROWS_AT_ONCE):
                logits = masked_logits(q[:, head, None, part].float() * call.softmax_scale @ keys.mT, call, mask, part)
                parts.append((logits.softmax(3) @ v).nan_to_num())  # a query that sees no key gives zeros
        outs.append(torch.cat(parts, 2))
        centre = _mean(v, counted_keys)
        floor = FLAT**2 * _mean((v - centre).square(), counted_keys).mean((2, 3))
        variations.append(_mean((outs[-1] - centre).square(), counted_rows).mean((2, 3)).maximum(floor))
    return Exact(rows, torch.cat(outs, 1), counted_rows, torch.cat(variations, 1))


def _unprotected(tokens: Tensor, protected: Spans) -> Tensor:
    """(tokens, 1): 1 for each of these indices that no span covers, or for all if the spans leave none."""
    free = torch.ones_like(tokens, dtype=torch.bool)
    for start, stop in protected:
        free &= (tokens < start) | (tokens >= stop)
    return (free | ~free.any()).float()[:, None]


def _mean(x: Tensor, counted: Tensor) -> Tensor:
    return (x * counted).sum(2, keepdim=True) / counted.sum()
