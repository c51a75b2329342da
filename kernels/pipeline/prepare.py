"""Decides how q, k and v are packed for a precision mode, in one read of each.

Centring the keys and balancing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant, and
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
from ..spec.operands import Keys, Operands, Packed, Recipe, blocks_in
from ..spec.precision import FP8, LARGEST, Mode, Quantized
from ..spec.sparsity import Plan
from .backend import Backend
from .chunking import Group, head_groups


class Inputs(NamedTuple):
    """One group of heads."""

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
    """The moments of each block that a method wants, as in `Recipe.moments`."""

    q: tuple[int, ...] = ()
    k: tuple[int, ...] = ()
    v: tuple[int, ...] = ()


def inputs_by_group(call: Call, fitting: int, plan: Plan | None = None) -> Iterator[tuple[Group, Inputs]]:
    q, k, v = call.q, call.k, call.v
    bias = None if call.mask is None else key_bias(call.mask, q.shape[0], k.shape[2], call.causal)
    unshared = bias is not None and bias.values.shape[1] > 1
    for group in head_groups(q, k, fitting, unshared=unshared):
        inputs = Inputs(group.of_q(q), group.of_kv(k), group.of_kv(v), call.softmax_scale)
        if call.scales is not None:
            q_scale, k_scale = group.of_q(call.scales[0]), group.of_kv(call.scales[1])
            given = Quantized(inputs.q, q_scale), Quantized(inputs.k, k_scale)
            inputs = inputs._replace(quantized=given)
            if call.request is not None:
                inputs = inputs._replace(q=given[0].dequantize(v.dtype), k=given[1].dequantize(v.dtype))
        if bias is not None:
            inputs = inputs._replace(bias=group.of_q(bias.values), bias_offset=group.of_q(bias.offset))
        if plan is not None and plan.q_order is not None and plan.k_order is not None:
            orders = group.of_q(plan.q_order), group.of_kv(plan.k_order)
            q_order, k_order = (order.to(q.device, non_blocking=True).contiguous() for order in orders)
            inputs = inputs._replace(q_order=q_order, k_order=k_order)
        yield group, inputs


def prepare(
    backend: Backend,
    inputs: Inputs,
    mode: Mode,
    block_size: tuple[int, int],
    moments: Moments,
    *,
    for_lse: bool = False,
) -> Operands:
    """With `for_lse`, `q.products` is each row's product with the centre that the keys lost, if they lost one."""
    q, k, v = inputs.q, inputs.k, inputs.v
    block_q, block_k = block_size
    bias = None if inputs.bias is None else in_key_order(inputs.bias, k.shape[1], inputs.k_order, block_k)
    q_recipe = Recipe(block_q, mode.qk or q.dtype, inputs.q_order, moments=moments.q)
    k_recipe = Recipe(block_k, mode.qk or k.dtype, inputs.k_order, bias=bias, moments=moments.k)
    v_recipe = Recipe(block_k, mode.pv or v.dtype, inputs.k_order, bias=bias, moments=moments.v)
    given = inputs.quantized if mode.qk == FP8 else None
    centred = mode.qk is not None and given is None
    if centred:
        # q.(k - centre) shifts a row's logits equally, which softmax ignores: all 8 bits go to what tells keys apart.
        centre, balance = backend.survey(q, k, inputs.bias)
        # FP8's error is relative, so a few loud channels would set it. Rotated, they are spread over all the channels.
        rotate = mode.qk == FP8
        q_recipe = q_recipe._replace(scale_by="row", gain=balance, probe=centre if for_lse else None, rotate=rotate)
        k_recipe = k_recipe._replace(scale_by="block", centre=centre, gain=balance.reciprocal(), rotate=rotate)
    v_scale = None
    if mode.pv == FP8:
        v_scale = backend.channel_peaks(v, inputs.bias).clamp_min(TINY) / LARGEST[FP8]
        v_recipe = v_recipe._replace(gain=v_scale.reciprocal())
    if given is None:
        packed_k, packed_q = backend.pack(k, k_recipe), backend.pack(q, q_recipe)
    else:
        packed_k = _as_given(backend, given[1], k, k_recipe, by_block=given[1].scale.ndim == 2)
        packed_q = _as_given(backend, given[0], q, q_recipe, by_block=False)
    keys = Keys(packed_k, backend.pack_values(v, v_recipe), bias)
    scale = inputs.scale * LOG2_E
    return Operands(packed_q, keys, scale, block_size, v_scale=v_scale, q_order=inputs.q_order, centred=centred)


def _as_given(backend: Backend, x: Quantized, plain: Tensor, recipe: Recipe, *, by_block: bool) -> Packed:
    """The caller's own bytes and scales, as rounding them again would add as much error. `plain` gives the moments."""
    packed = backend.pack(x.values, recipe._replace(moments=()))
    if recipe.moments:
        packed = backend.pack(plain, recipe)._replace(values=packed.values)
    blocks = blocks_in(packed.length, recipe.block)
    packed = packed._replace(scaled_by_row=not by_block)
    if x.scale.ndim == 2:
        return packed._replace(scale=x.scale[..., None].repeat(1, 1, blocks if by_block else blocks * recipe.block))
    scale = x.scale if recipe.order is None else x.scale.gather(2, recipe.order.long())
    scale = F.pad(scale, (0, blocks * recipe.block - packed.length)).contiguous()
    return packed._replace(scale=scale if recipe.bias is None else scale.where(recipe.bias[:, :, 0] > -math.inf, 0))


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


def prepare_sink(backend: Backend, inputs: Inputs, sink: Sink, group: Group, block_size: tuple[int, int]) -> Operands:
    q, (block_q, block_k) = inputs.q, block_size
    window, prefix = (inputs.k, inputs.v), (group.of_kv(sink.k), group.of_kv(sink.v))
    keys, extra = _source(backend, window, prefix, block_k), _source(backend, prefix, window, block_k)
    if sink.bias is not None:
        padded = max(1, blocks_in(keys.k.length, block_k)) * block_k
        keys = keys._replace(bias=(group.of_q(sink.bias) * LOG2_E)[:, :, None, None].repeat(1, 1, 1, padded))
    return Operands(backend.pack(q, Recipe(block_q, q.dtype)), keys, inputs.scale * LOG2_E, block_size, extra=extra)


def _source(backend: Backend, own: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor], block: int) -> Keys:
    """An empty source points at the other's first key and reads none of it, so that it needs no kernel of its own."""
    length = own[0].shape[2]
    tensors = own if length else (x[:, :, :1] for x in other)
    k, v = (backend.pack(x, Recipe(block, x.dtype))._replace(length=length) for x in tensors)
    return Keys(k, v)
