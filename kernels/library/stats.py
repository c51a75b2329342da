"""What `return_stats` gives."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..spec.call import Call, Result
from ..spec.constants import AUDIT_ROWS, FLAT, TINY
from ..spec.layout import spread_rows
from .fallback import masked_logits


class Stats(NamedTuple):
    """Both are float32 (batch, heads), on the inputs' device."""

    density: Tensor  # the share of blocks computed
    error: Tensor  # on the audit's rows, relative to the exact output less the mean of the unprotected v


@torch.no_grad()
def stats_of(call: Call, result: Result) -> Stats:
    if result.stats is not None and result.stats.error is not None:
        return Stats(result.stats.density, result.stats.error)
    density = call.q.new_ones(call.q.shape[:2], dtype=torch.float32)
    return Stats(density, _dense_error(call, result.out) if call.q.numel() and call.k.numel() else 0 * density)


def _dense_error(call: Call, out: Tensor) -> Tensor:
    """A dense call has no audit of its own, so PyTorch attends its rows, one head at a time."""
    q, k = (call.q, call.k) if call.quantized is None else (x.dequantize() for x in call.quantized)
    rows, errors = spread_rows(AUDIT_ROWS, q.shape[2], q.device), []
    for head in range(q.shape[1]):
        kv_head = head * k.shape[1] // q.shape[1]
        keys, v = k[:, kv_head, None].float(), call.v[:, kv_head, None].float()
        mask = None if call.mask is None else call.mask.expand(*q.shape[:3], k.shape[2])[:, head, None]
        with torch.autocast(q.device.type, enabled=False):
            logits = masked_logits(q[:, head, None, rows].float() @ keys.mT * call.softmax_scale, call, mask, rows)
            exact = logits.softmax(3).nan_to_num() @ v
        squares = (out[:, head, None, rows] - exact).square() - (exact.to(out.dtype) - exact).square()
        centre = v.mean(2, keepdim=True)
        size = torch.maximum(*(x.square().mean((1, 2, 3)) for x in (exact - centre, FLAT * (v - centre))))
        errors.append((squares.mean((1, 2, 3)).clamp_min(0) / size.clamp_min(TINY)).sqrt())
    return torch.stack(errors, 1)
