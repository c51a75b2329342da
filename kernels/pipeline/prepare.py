"""Decides how q, k and v are packed for a precision mode, in one read of each.

Centring the keys and smoothing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant, and
the rotation from FlashAttention-3.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.call import Call, Sink
from ..spec.constants import LOG2_E, TINY
from ..spec.operands import Keys, Operands, Packed, PackSpec, cdiv
from ..spec.precision import FP8, LARGEST, Mode, Quantized
from .backend import KernelSet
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
    q_order: Tensor | None = None
    k_order: Tensor | None = None
    quantized: tuple[Quantized, Quantized] | None = None  # the caller's; a sparse call has them widened in q and k


class Moments(NamedTuple):
    """The moments of each block that a method wants, as in `PackSpec.moments`."""

    q: tuple[int, ...] = ()
    k: tuple[int, ...] = ()
    v: tuple[int, ...] = ()


def inputs_by_chunk(call: Call, fitting: int) -> Iterator[tuple[HeadChunk, HeadChunkInputs]]:
    q, k, v, plan = call.q, call.k, call.v, call.plan
    bias = None if call.mask is None else key_bias(call.mask, q.shape[0], k.shape[2], call.causal)
    unshared = bias is not None and bias.values.shape[1] > 1
    for chunk in head_chunks(q, k, fitting, unshared=unshared):
        inputs = HeadChunkInputs(chunk.of_q(q), chunk.of_kv(k), chunk.of_kv(v), call.softmax_scale)
        if call.scales is not None:
            q_scale, k_scale = chunk.of_q(call.scales[0]), chunk.of_kv(call.scales[1])
            given = Quantized(inputs.q, q_scale), Quantized(inputs.k, k_scale)
            inputs = inputs._replace(quantized=given)
            if call.sparsity is not None:
                inputs = inputs._replace(q=given[0].dequantize(v.dtype), k=given[1].dequantize(v.dtype))
        if bias is not None:
            inputs = inputs._replace(bias=chunk.of_q(bias.values), bias_offset=chunk.of_q(bias.offset))
        if plan is not None and plan.q_order is not None and plan.k_order is not None:
            orders = chunk.of_q(plan.q_order), chunk.of_kv(plan.k_order)
            q_order, k_order = (order.to(q.device, non_blocking=True).contiguous() for order in orders)
            inputs = inputs._replace(q_order=q_order, k_order=k_order)
        yield chunk, inputs


def prepare(
    backend: KernelSet,
    inputs: HeadChunkInputs,
    mode: Mode,
    block_size: tuple[int, int],
    moments: Moments,
    *,
    for_lse: bool = False,
) -> Operands:
    """With `for_lse`, `q.lse_correction` is each row's product with the mean key, if the keys were centred."""
    q, k, v = inputs.q, inputs.k, inputs.v
    block_q, block_k = block_size
    bias = None if inputs.bias is None else in_key_order(inputs.bias, k.shape[1], inputs.k_order, block_k)
    q_spec = PackSpec(block_q, mode.qk or q.dtype, inputs.q_order, moments=moments.q)
    k_spec = PackSpec(block_k, mode.qk or k.dtype, inputs.k_order, bias=bias, moments=moments.k)
    v_spec = PackSpec(block_k, mode.pv or v.dtype, inputs.k_order, bias=bias, moments=moments.v)
    given = inputs.quantized if mode.qk == FP8 else None
    centred = mode.qk is not None and given is None
    if centred:
        # q.(k - k_mean) shifts a row's logits equally, which softmax ignores: all 8 bits go to what tells keys apart.
        k_mean, smooth_scale = backend.smoothing_stats(q, k, inputs.bias)
        # FP8's error is relative, so a few outlier channels would set it. Rotating spreads them over all channels.
        rotate = mode.qk == FP8
        q_spec = q_spec._replace(
            scale_by="row", channel_scale=smooth_scale, lse_k_mean=k_mean if for_lse else None, rotate=rotate
        )
        k_spec = k_spec._replace(
            scale_by="block", k_mean=k_mean, channel_scale=smooth_scale.reciprocal(), rotate=rotate
        )
    v_scale = None
    if mode.pv == FP8:
        v_scale = backend.channel_amax(v, inputs.bias).clamp_min(TINY) / LARGEST[FP8]
        v_spec = v_spec._replace(channel_scale=v_scale.reciprocal())
    if given is None:
        packed_k, packed_q = backend.pack(k, k_spec), backend.pack(q, q_spec)
    else:
        packed_k = _as_given(backend, given[1], k, k_spec, by_block=given[1].scale.ndim == 2)
        packed_q = _as_given(backend, given[0], q, q_spec, by_block=False)
    keys = Keys(packed_k, backend.pack_values(v, v_spec), bias)
    scale = inputs.scale * LOG2_E
    return Operands(packed_q, keys, scale, block_size, v_scale=v_scale, q_order=inputs.q_order, centred=centred)


def _as_given(backend: KernelSet, x: Quantized, plain: Tensor, spec: PackSpec, *, by_block: bool) -> Packed:
    """The caller's own bytes and scales, as rounding them again would add as much error. `plain` gives the moments."""
    packed = backend.pack(x.values, spec._replace(moments=()))
    if spec.moments:
        packed = backend.pack(plain, spec)._replace(values=packed.values)
    blocks = cdiv(packed.length, spec.block)
    packed = packed._replace(scaled_by_row=not by_block)
    if x.scale.ndim == 2:
        return packed._replace(scale=x.scale[..., None].repeat(1, 1, blocks if by_block else blocks * spec.block))
    scale = x.scale if spec.order is None else x.scale.gather(2, spec.order.long())
    scale = F.pad(scale, (0, blocks * spec.block - packed.length)).contiguous()
    return packed._replace(scale=scale if spec.bias is None else scale.where(spec.bias[:, :, 0] > -math.inf, 0))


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


def prepare_sink(
    backend: KernelSet, inputs: HeadChunkInputs, sink: Sink, chunk: HeadChunk, block_size: tuple[int, int]
) -> Operands:
    """The window is the main loop's first source of keys, which `causal` masks, and the prefix is its second."""
    q, (block_q, block_k) = inputs.q, block_size
    window, prefix = (inputs.k, inputs.v), (chunk.of_kv(sink.k), chunk.of_kv(sink.v))
    keys, extra_kv = _source(backend, window, prefix, block_k), _source(backend, prefix, window, block_k)
    if sink.bias is not None:
        padded = max(1, cdiv(keys.k.length, block_k)) * block_k
        keys = keys._replace(bias=(chunk.of_q(sink.bias) * LOG2_E)[:, :, None, None].repeat(1, 1, 1, padded))
    return Operands(
        backend.pack(q, PackSpec(block_q, q.dtype)), keys, inputs.scale * LOG2_E, block_size, extra_kv=extra_kv
    )


def _source(backend: KernelSet, own: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor], block: int) -> Keys:
    """An empty source points at the other's first key and reads none of it, so that it needs no kernel of its own."""
    length = own[0].shape[2]
    tensors = own if length else (x[:, :, :1] for x in other)
    k, v = (backend.pack(x, PackSpec(block, x.dtype))._replace(length=length) for x in tensors)
    return Keys(k, v)
