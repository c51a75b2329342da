"""The main loop, a few query blocks at a time."""

import itertools
import math

import torch
from torch import Tensor

from ..spec.constants import CORRECTION_GROUP, TINY
from ..spec.layout import in_blocks, unpacked
from ..spec.operands import AttendAux, Keys, Operands, cdiv
from ..spec.precision import FP8, FP8_HEADROOM

CHUNK_SCORES = 2**22  # logits held at once


def attend(operands: Operands, out: Tensor, return_lse: bool) -> AttendAux:
    """Write the output into `out`, (batch, heads, q_len, head_dim)."""
    lse, row_sum = (out.new_empty(out.shape[:3], dtype=torch.float32) for _ in range(2))
    q = in_blocks(unpacked(operands.q), operands.block_size[0]) * operands.scale
    sources = [FloatKV(keys, operands, out.shape[1]) for keys in (operands.keys, operands.extra_kv) if keys is not None]
    step = max(1, CHUNK_SCORES // (operands.block_size[0] * sum(source.k.shape[2] for source in sources)))
    for item, head, first in itertools.product(*map(range, out.shape[:2]), range(0, q.shape[2], step)):
        blocks = slice(first, min(first + step, q.shape[2]))
        rows, row_lse, row_sums = _attend_blocks(operands, q[item, head, blocks], sources, (item, head, blocks))
        place = torch.arange(first * q.shape[3], min(blocks.stop * q.shape[3], out.shape[2]), device=out.device)
        if operands.q_order is not None:
            place = operands.q_order[item, head, place]
        largest = torch.finfo(out.dtype).max
        out[item, head, place] = rows.flatten(0, 1)[: len(place)].clamp(-largest, largest).to(out.dtype)
        lse[item, head, place] = row_lse.flatten()[: len(place)]
        row_sum[item, head, place] = row_sums.flatten()[: len(place)]
    return AttendAux(lse if return_lse else None, None if operands.normalize else row_sum)


class FloatKV:
    """Keys in float32, with a bias for every query block that also hides the padding."""

    def __init__(self, keys: Keys, operands: Operands, heads: int) -> None:
        self.k, self.v, self._heads = unpacked(keys.k), unpacked(keys.v), heads
        bias = self.k.new_zeros(self.k.shape[0], 1, 1, self.k.shape[2]) if keys.bias is None else keys.bias
        padding = torch.arange(self.k.shape[2], device=self.k.device) >= keys.k.length
        q_blocks = cdiv(operands.q.length, operands.block_size[0])
        self.bias = bias.masked_fill(padding, -math.inf).expand(-1, -1, q_blocks, -1)

    def at(self, item: int, head: int, blocks: slice) -> tuple[Tensor, Tensor, Tensor]:
        k, v, bias = (x[item, head * x.shape[1] // self._heads] for x in (self.k, self.v, self.bias))
        return k, v, bias[blocks]


def _attend_blocks(
    operands: Operands, q: Tensor, sources: list[FloatKV], where: tuple[int, int, slice]
) -> tuple[Tensor, Tensor, Tensor]:
    """q is (blocks, block, head_dim), already scaled."""
    (block_q, block_k), (item, head, blocks) = operands.block_size, where
    k, v, bias = sources[0].at(*where)
    if operands.lookup is not None:
        counts = operands.lookup.counts[where]
        kept = operands.lookup.blocks[where][:, : max(1, int(counts.max()))].long()
        used = torch.arange(kept.shape[1], device=q.device) < counts[:, None]
        tokens = (kept.where(used, 0)[..., None] * block_k + torch.arange(block_k, device=q.device)).flatten(1)
        k, v, bias = k[tokens], v[tokens], bias.gather(1, tokens).where(used.repeat_interleave(block_k, 1), -math.inf)
    logits, values = [q @ k.mT + bias[:, None]], [v]
    if operands.causal:
        rows = torch.arange(blocks.start * block_q, blocks.stop * block_q, device=q.device).view(-1, block_q, 1)
        logits[0].masked_fill_(torch.arange(len(k), device=q.device) > rows, -math.inf)
    for k, v, bias in (source.at(*where) for source in sources[1:]):
        logits.append(q @ k.mT + bias[:, None])
        values.append(v)

    row_max = torch.stack([x.amax(2, keepdim=True) for x in logits]).amax(0).nan_to_num(math.nan, math.inf, 0)
    weights = [(x - row_max).exp2() for x in logits]
    row_sum = torch.stack([p.sum(2, keepdim=True) for p in weights]).sum(0)
    if operands.keys.v.values.dtype == FP8:
        weights = [_through_fp8(p, block_k) for p in weights]
    divisor = row_sum.clamp_min(1)
    out = torch.stack([p / divisor @ v for p, v in zip(weights, values, strict=True)]).sum(0)
    if operands.v_scale is not None:
        out = out * operands.v_scale[item, head * operands.v_scale.shape[1] // operands.q.values.shape[1]]
    if operands.correction is not None:
        assert operands.lookup is not None
        skips = operands.lookup.counts[where] < cdiv(operands.keys.k.length, block_k)
        correction = operands.correction[item, head].repeat_interleave(CORRECTION_GROUP, 0)[blocks]
        out = out + correction.where(skips[:, None], 0)[:, None]
    return out if operands.normalize else out * divisor, (row_max + row_sum.log2()) * math.log(2), divisor


def _through_fp8(weights: Tensor, block: int) -> Tensor:
    """Rounded with a scale for each row of each key block."""
    weights = weights.unflatten(-1, (-1, block))
    scale = weights.amax(-1, keepdim=True).clamp_min(TINY) / 2**FP8_HEADROOM
    return ((weights / scale).to(FP8).float() * scale).flatten(-2)
