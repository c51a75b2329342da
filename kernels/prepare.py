"""Decides how q, k and v are packed for a precision mode, in one read of each.

Centring the keys and balancing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .backend import Backend
from .masks import in_key_order
from .operands import LOG2_E, TINY, Keys, Operands, Recipe
from .precision import FP8, LARGEST, Mode


class Inputs(NamedTuple):
    """One group of heads."""

    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None  # (batch, kv_heads or 1, kv_len), as `KeyBias.values`
    scale: float


class Moments(NamedTuple):
    """How many moments of each block a method wants, as in `Recipe.moments`."""

    q: int = 0
    k: int = 0
    v: int = 0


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
    bias = None if inputs.bias is None else in_key_order(inputs.bias, k.shape[1], None, block_k)
    q_recipe = Recipe(block_q, mode.qk or q.dtype, moments=moments.q)
    k_recipe = Recipe(block_k, mode.qk or k.dtype, bias=bias, moments=moments.k)
    v_recipe = Recipe(block_k, mode.pv or v.dtype, bias=bias, moments=moments.v)
    if mode.qk is not None:
        # q.(k - centre) shifts a row's logits equally, which softmax ignores: all 8 bits go to what tells keys apart.
        centre, balance = backend.survey(q, k, inputs.bias)
        q_recipe = q_recipe._replace(scale_by="row", probe=centre if for_lse else None)
        k_recipe = k_recipe._replace(scale_by="block", centre=centre)
        if mode.qk == torch.int8:  # FP8's error is relative, so it has nothing to gain
            q_recipe, k_recipe = q_recipe._replace(gain=balance), k_recipe._replace(gain=balance.reciprocal())
    v_scale = None
    if mode.pv == FP8:
        v_scale = backend.channel_peaks(v, inputs.bias).clamp_min(TINY) / LARGEST[FP8]
        v_recipe = v_recipe._replace(gain=v_scale.reciprocal())
    keys = Keys(backend.pack(k, k_recipe), backend.pack_values(v, v_recipe), bias)
    return Operands(backend.pack(q, q_recipe), keys, inputs.scale * LOG2_E, block_size, v_scale=v_scale)
