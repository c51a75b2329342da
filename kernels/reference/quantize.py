"""Rounding to 8 bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import TINY
from ..spec.operands import padded_width
from ..spec.precision import FP8, FP8_MAX, Quantized


def quantize(x: Tensor, head_scale: Tensor | None) -> Quantized:
    """In e4m3, by `head_scale`, (batch, heads), or else by each token's largest magnitude."""
    scale = amax(x.float(), 3) / FP8_MAX if head_scale is None else head_scale[..., None, None]
    return Quantized((x / scale).to(FP8).contiguous(), scale[..., 0] if head_scale is None else head_scale)


def amax(x: Tensor, dims: int | tuple[int, ...]) -> Tensor:
    """Never zero, and NaN where x is not finite."""
    largest = x.abs().amax(dims, keepdim=True)
    return largest.clamp_min(TINY) + 0 * largest


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    return (x.round() if dtype == torch.int8 else x).to(dtype)


def finite(x: Tensor) -> Tensor:
    return x.float().nan_to_num(0, 0, 0)


def widened(x: Tensor, rotate: bool = False) -> Tensor:
    """To the padded head dim, with zeros or by the orthonormal Hadamard matrix."""
    width = padded_width(x.shape[-1])
    if not rotate:
        return F.pad(x, (0, width - x.shape[-1]))
    hadamard = x.new_full((1, 1), width**-0.5)
    while len(hadamard) < width:
        hadamard = torch.kron(x.new_tensor([[1, 1], [1, -1]]), hadamard)
    return x @ hadamard[: x.shape[-1]]
