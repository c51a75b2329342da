"""Gathering, centring, quantising and pooling."""

import math

import torch
from torch import Tensor

from ..spec.constants import TINY
from ..spec.layout import for_heads, in_blocks, take_rows
from ..spec.operands import Packed, Recipe, padded_width
from ..spec.precision import LARGEST


def pack(x: Tensor, recipe: Recipe) -> Packed:
    x = x.float() if recipe.order is None else take_rows(x.float(), recipe.order)
    heads, length = x.shape[1:3]
    products = None if recipe.probe is None else (x * for_heads(recipe.probe, heads)[:, :, None]).sum(3)
    if recipe.centre is not None:
        x = x - for_heads(recipe.centre, heads)[:, :, None]
    if recipe.gain is not None:
        x = x * for_heads(recipe.gain, heads)[:, :, None]
    bias = torch.zeros_like(x[..., :1]) if recipe.bias is None else recipe.bias[:, :, 0, :length, None]
    bias = in_blocks(bias, recipe.block).where(in_blocks(torch.ones_like(bias), recipe.block) > 0, -math.inf)
    x = in_blocks(x, recipe.block).where(bias > -math.inf, 0)  # (batch, heads, blocks, block, head_dim)

    mean = power = log_weight = None
    if recipe.moments:
        weights = (bias * math.log(2)).softmax(3).nan_to_num()
        log_weight = (bias[..., 0] * math.log(2)).logsumexp(3) / math.log(2)
        mean, power = ((weights * x**moment).sum(3) if moment in recipe.moments else None for moment in (1, 2))

    if recipe.rotate:
        x = _rotated(x)
    scale = None
    if recipe.scale_by is not None:
        peak = x.abs().amax(4 if recipe.scale_by == "row" else (3, 4), keepdim=True)
        scale = peak.clamp_min(TINY) / LARGEST[recipe.dtype]
        x, scale = x / scale, scale.flatten(2)
    values = (x.round() if recipe.dtype == torch.int8 else x).to(recipe.dtype).flatten(2, 3)
    return Packed(
        values, length, recipe.dtype, scale, mean, power, log_weight, products, recipe.rotate, recipe.scale_by == "row"
    )


def _rotated(x: Tensor) -> Tensor:
    width = padded_width(x.shape[-1])
    hadamard = x.new_full((1, 1), width**-0.5)
    while len(hadamard) < width:
        hadamard = torch.kron(x.new_tensor([[1, 1], [1, -1]]), hadamard)
    return x @ hadamard[: x.shape[-1]]


pack_values = pack  # only the kernels lay v out differently
