"""Decides how q, k and v are packed for a precision mode, in one read of each.

Centring the keys and balancing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant, and
the rotation from FlashAttention-3.
"""

from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from .backend import Backend
from .call import Call
from .groups import Group, head_groups
from .masks import in_key_order, key_bias
from .operands import LOG2_E, TINY, Keys, Operands, Recipe
from .precision import FP8, LARGEST, Mode
from .sparsity import Plan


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
    if mode.qk is not None:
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
    keys = Keys(backend.pack(k, k_recipe), backend.pack_values(v, v_recipe), bias)
    queries = backend.pack(q, q_recipe)
    return Operands(queries, keys, inputs.scale * LOG2_E, block_size, v_scale=v_scale, q_order=inputs.q_order)
