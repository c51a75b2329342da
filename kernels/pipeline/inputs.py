"""Cuts a call's tensors, its mask and its orders into chunks of heads."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.call import Call
from ..spec.constants import LOG2_E
from ..spec.operands import cdiv
from ..spec.precision import Quantized
from .chunking import HeadChunk, head_chunks

HIDDEN = -5000.0  # models hide keys with -10000 or with their type's lowest number as often as with -inf


class HeadChunkInputs(NamedTuple):
    """The part of a call that belongs to one chunk of heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    scale: float
    bias: Tensor | None = None  # (batch, kv_heads or 1, kv_len), as `KeyBias.values`
    bias_offset: Tensor | None = None
    q_order: Tensor | None = None  # as in `Queries`
    k_order: Tensor | None = None
    quantized: tuple[Quantized, Quantized] | None = None  # the caller's; a sparse call has them widened in q and k


def inputs_by_chunk(
    call: Call, fitting: int, orders: tuple[Tensor, Tensor] | None = None
) -> Iterator[tuple[HeadChunk, HeadChunkInputs]]:
    q, k, v = call.q, call.k, call.v
    bias = None if call.mask is None else key_bias(call.mask, q.shape[0], k.shape[2], call.causal)
    unshared = bias is not None and bias.values.shape[1] > 1
    for chunk in head_chunks(q, k, fitting, unshared=unshared):
        inputs = HeadChunkInputs(_with_aligned_rows(chunk.of_q(q)), chunk.of_kv(k), chunk.of_kv(v), call.softmax_scale)
        if call.scales is not None:
            q_scale, k_scale = chunk.of_q(call.scales[0]), chunk.of_kv(call.scales[1])
            given = Quantized(inputs.q, q_scale), Quantized(inputs.k, k_scale)
            inputs = inputs._replace(quantized=given)
            if call.sparsity is not None:
                inputs = inputs._replace(q=given[0].dequantize(v.dtype), k=given[1].dequantize(v.dtype))
        if bias is not None:
            inputs = inputs._replace(bias=chunk.of_q(bias.values), bias_offset=chunk.of_q(bias.offset))
        if orders is not None:
            q_order, k_order = chunk.of_q(orders[0]).contiguous(), chunk.of_kv(orders[1]).contiguous()
            inputs = inputs._replace(q_order=q_order, k_order=k_order)
        yield chunk, inputs


def _with_aligned_rows(q: Tensor) -> Tensor:
    """On Hopper, Triton 3.6 miscompiles an INT8 operand that it has loaded one element at a time."""
    if q.stride(3) == 1 and not any(step % 16 for step in (*q.stride()[:3], q.data_ptr())):
        return q
    return q.new_empty(*q.shape[:3], cdiv(q.shape[3], 16) * 16)[..., : q.shape[3]].copy_(q)


class KeyBias(NamedTuple):
    values: Tensor  # float32 (batch, heads or 1, kv_len) in log2 units: at most 0, and -inf for a hidden key
    offset: Tensor  # (batch, heads or 1, 1), natural log: what was subtracted, which changes only the LSE


def key_bias(mask: Tensor, batch: int, kv_len: int, causal: bool) -> KeyBias:
    mask = mask[(None,) * (4 - mask.ndim)][:, :, 0]
    if not mask.stride(1):
        mask = mask[:, :1]
    bias = torch.where(mask, 0.0, -math.inf).float() if mask.dtype == torch.bool else mask.float()
    bias = bias.expand(batch, -1, kv_len)
    offset = bias.amax(2, keepdim=True).nan_to_num(neginf=0.0)
    bias = bias - offset
    if not causal:  # under a causal ALiBi bias, the lowest keys are all that an early query sees
        bias = bias.masked_fill(bias < HIDDEN, -math.inf)
    return KeyBias(bias * LOG2_E, offset)


def in_key_order(bias: Tensor, kv_heads: int, order: Tensor | None, block: int) -> Tensor:
    """The bias as a key source carries it: (batch, kv_heads, 1, tokens), padded to whole blocks with hidden keys."""
    bias = bias.expand(-1, kv_heads, -1)
    if order is not None:
        bias = bias.gather(2, order.long())
    return F.pad(bias, (0, -bias.shape[2] % block), value=-math.inf).contiguous()[:, :, None]
