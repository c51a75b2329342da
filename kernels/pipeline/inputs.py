"""Cuts a call into chunks of heads, and does PyTorch's share of the work, so that only kernels remain."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.call import Call, Sink
from ..spec.constants import LOG2_E
from ..spec.operands import BIAS_PADDING, Keys, Packed, Queries, Tables, cdiv, is_aligned, padded_width
from ..spec.precision import FP8, Quantized
from .chunking import HeadChunk, head_chunks
from .options import Options

HIDDEN = -5000.0  # models hide keys with -10000 or with their type's lowest number as often as with -inf


class ChunkInputs(NamedTuple):
    """All the tensors that the kernels read for one chunk of heads."""

    q: Tensor  # a sparse call has `Quantized` q and k widened here
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # as in `Keys`, in the tokens' own order
    q_order: Tensor | None = None  # as in `Queries`
    k_order: Tensor | None = None
    tables: Tables | None = None
    history: Tensor | None = None
    unpacked_k: Packed | None = None  # these two are here only where a kernel reads them without packing
    unpacked_v: Packed | None = None
    given_q: Queries | None = None  # these two hold the caller's own FP8 values
    given_k: Packed | None = None
    prefix: Keys | None = None
    scores: Tensor | None = None  # as `select` takes them, where they do not depend on q and k


def chunks_of(
    call: Call, fitting: int, orders: tuple[Tensor, Tensor] | None = None
) -> Iterator[tuple[HeadChunk, ChunkInputs, Tensor | None]]:
    """Each chunk, its inputs as far as their orders, and what its bias takes off the LSE."""
    q, k, v = call.q, call.k, call.v
    bias = None if call.mask is None else key_bias(call.mask, q.shape[0], k.shape[2], call.causal)
    for chunk in head_chunks(q, k, fitting, unshared=bias is not None and bias.values.shape[1] > 1):
        own = [with_aligned_rows(chunk.of_q(q)), chunk.of_kv(k), chunk.of_kv(v)]
        if call.scales is not None and call.sparsity is not None:
            own[:2] = (x.dequantize(v.dtype) for x in _quantized(call, chunk))
        inputs = ChunkInputs(own[0], own[1], own[2])
        if bias is not None:
            inputs = inputs._replace(bias=chunk.of_q(bias.values).expand(-1, inputs.k.shape[1], -1).contiguous())
        if orders is not None:
            q_order, k_order = chunk.of_q(orders[0]).contiguous(), chunk.of_kv(orders[1]).contiguous()
            inputs = inputs._replace(q_order=q_order, k_order=k_order)
        yield chunk, inputs, None if bias is None else chunk.of_q(bias.offset)


def with_unpacked(inputs: ChunkInputs, call: Call, options: Options, chunk: HeadChunk) -> ChunkInputs:
    """Adds whatever the main loop reads as the caller gave it."""
    if call.sink is not None:
        return _with_prefix(inputs, call.sink, chunk)
    if call.scales is not None and options.mode.qk == FP8:  # rounding them again would add as much error
        q, k = _quantized(call, chunk)
        scale = q.scale if q.scale.ndim == 3 else q.scale[..., None].expand(q.values.shape[:3])
        given_q = Queries(q.values, options.logit_scale, scale=scale.contiguous())
        inputs = inputs._replace(given_q=given_q, given_k=_as_given(k, inputs.bias, options.spec.block))
    reads_k = options.checks_rounding or (options.spec.k_dtype is None and inputs.given_k is None)
    reads_v = options.checks_rounding or options.spec.v_dtype is None
    return inputs._replace(
        unpacked_k=in_place(inputs.k) if reads_k else None, unpacked_v=in_place(inputs.v) if reads_v else None
    )


def in_place(x: Tensor) -> Packed:
    """x itself, or a copy where the kernels cannot read that."""
    values = x if is_aligned(x) else F.pad(x, (0, padded_width(x.shape[3]) - x.shape[3])).contiguous()
    return Packed(values, x.shape[2], x.dtype)


def _quantized(call: Call, chunk: HeadChunk) -> tuple[Quantized, Quantized]:
    assert call.scales is not None
    return (
        Quantized(with_aligned_rows(chunk.of_q(call.q)), chunk.of_q(call.scales[0])),
        Quantized(chunk.of_kv(call.k), chunk.of_kv(call.scales[1])),
    )


def with_aligned_rows(q: Tensor) -> Tensor:
    """On Hopper, Triton 3.6 miscompiles an INT8 operand that it has loaded one element at a time."""
    if q.stride(3) == 1 and not any(step % 16 for step in (*q.stride()[:3], q.data_ptr())):
        return q
    return q.new_empty(*q.shape[:3], cdiv(q.shape[3], 16) * 16)[..., : q.shape[3]].copy_(q)


def _as_given(k: Quantized, bias: Tensor | None, block: int) -> Packed:
    data, length, by_key = k.values.view(torch.uint8), k.values.shape[2], k.scale.ndim == 3
    if by_key:
        scale = F.pad(k.scale, (0, -length % BIAS_PADDING)).contiguous()
    else:
        scale = k.scale[..., None].repeat(1, 1, cdiv(length, block))
    if bias is not None:  # a cache's unwritten bytes often read as NaN
        visible = bias > -math.inf
        data, scale = data * visible[..., :length, None], scale.where(visible, 0) if by_key else scale
    return Packed(in_place(data).values.view(FP8), length, FP8, scale, 1 if by_key else block)


def _with_prefix(inputs: ChunkInputs, sink: Sink, chunk: HeadChunk) -> ChunkInputs:
    window, prefix, bias = (inputs.k, inputs.v), (chunk.of_kv(sink.k), chunk.of_kv(sink.v)), None
    if sink.bias is not None:
        padded = max(1, cdiv(inputs.k.shape[2], BIAS_PADDING)) * BIAS_PADDING
        bias = (chunk.of_q(sink.bias) * LOG2_E)[:, :, None].repeat(1, 1, padded)
    k, v, *_ = _source(window, prefix)
    return inputs._replace(bias=bias, unpacked_k=k, unpacked_v=v, prefix=_source(prefix, window))


def _source(own: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor]) -> Keys:
    """An empty source points at the other's first key and reads none of it, so that it needs no kernel of its own."""
    length = own[0].shape[2]
    k, v = (in_place(x)._replace(length=length) for x in (own if length else (x[:, :, :1] for x in other)))
    return Keys(k, v)


class KeyBias(NamedTuple):
    values: Tensor  # float32 (batch, heads or 1, padded keys) in log2 units: at most 0, and -inf for a hidden key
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
    return KeyBias(F.pad(bias * LOG2_E, (0, -kv_len % BIAS_PADDING), value=-math.inf), offset)
