"""Gathering, centring, quantising and pooling."""

import math

import torch
from torch import Tensor

from ..spec.constants import TINY
from ..spec.layout import for_heads, in_blocks, take_rows
from ..spec.operands import Packed, PackSpec, padded_width
from ..spec.precision import LARGEST


def pack(x: Tensor, spec: PackSpec) -> Packed:
    x = x.float() if spec.order is None else take_rows(x.float(), spec.order)
    heads, length = x.shape[1:3]
    lse_correction = None if spec.lse_k_mean is None else (x * for_heads(spec.lse_k_mean, heads)[:, :, None]).sum(3)
    if spec.k_mean is not None:
        x = x - for_heads(spec.k_mean, heads)[:, :, None]
    if spec.channel_scale is not None:
        x = x * for_heads(spec.channel_scale, heads)[:, :, None]
    bias = torch.zeros_like(x[..., :1]) if spec.bias is None else spec.bias[:, :, 0, :length, None]
    bias = in_blocks(bias, spec.block).where(in_blocks(torch.ones_like(bias), spec.block) > 0, -math.inf)
    x = in_blocks(x, spec.block).where(bias > -math.inf, 0)  # (batch, heads, blocks, block, head_dim)

    mean = mean_sq = log_weight = None
    if spec.moments:
        weights = (bias * math.log(2)).softmax(3).nan_to_num()
        log_weight = (bias[..., 0] * math.log(2)).logsumexp(3) / math.log(2)
        mean, mean_sq = ((weights * x**moment).sum(3) if moment in spec.moments else None for moment in (1, 2))

    if spec.rotate:
        x = _rotated(x)
    scale = None
    if spec.scale_by is not None:
        amax = x.abs().amax(4 if spec.scale_by == "row" else (3, 4), keepdim=True)
        scale = amax.clamp_min(TINY) / LARGEST[spec.dtype]
        x, scale = x / scale, scale.flatten(2)
    values = (x.round() if spec.dtype == torch.int8 else x).to(spec.dtype).flatten(2, 3)
    return Packed(
        values,
        length,
        spec.dtype,
        scale,
        mean,
        mean_sq,
        log_weight,
        lse_correction,
        spec.rotate,
        spec.scale_by == "row",
    )


def _rotated(x: Tensor) -> Tensor:
    width = padded_width(x.shape[-1])
    hadamard = x.new_full((1, 1), width**-0.5)
    while len(hadamard) < width:
        hadamard = torch.kron(x.new_tensor([[1, 1], [1, -1]]), hadamard)
    return x @ hadamard[: x.shape[-1]]


pack_values = pack  # only the kernels lay v out differently
