"""Rounds a q or k to FP8 for a caller to keep, with the kernels that pack them for the main loop."""

import torch
from torch import Tensor

from .backend import Backend
from .operands import TINY, Recipe
from .precision import FP8, LARGEST
from .quantized import Quantized

GRANULARITIES = ("token", "head")
BLOCK = 64


def check_quantizable(x: Tensor, granularity: str) -> None:
    if not (isinstance(x, Tensor) and x.ndim == 4 and x.is_floating_point() and x.element_size() > 1):
        raise ValueError("x must be a float tensor of 16 bits or more, of shape (batch, heads, tokens, head_dim).")
    if granularity not in GRANULARITIES:
        raise ValueError(f"granularity cannot be {granularity!r}. Choose one of: {', '.join(GRANULARITIES)}.")


def empty_quantized(x: Tensor, granularity: str) -> Quantized:
    scale_shape = x.shape[:3] if granularity == "token" else x.shape[:2]
    return Quantized(x.new_empty(x.shape, dtype=FP8), x.new_ones(scale_shape, dtype=torch.float32))


def quantize(backend: Backend, x: Tensor, granularity: str) -> Quantized:
    """The largest magnitude of each token, or of each head, becomes FP8's largest."""
    _, _, tokens, head_dim = x.shape
    if not x.numel():
        return empty_quantized(x, granularity)
    if granularity == "token":
        packed = backend.pack(x, Recipe(BLOCK, FP8, scale_by="row"))
        scale = packed.scale[:, :, :tokens].contiguous()
    else:
        scale = backend.channel_peaks(x, None).amax(2).clamp_min(TINY) / LARGEST[FP8]
        packed = backend.pack(x, Recipe(BLOCK, FP8, gain=scale.reciprocal()[..., None].repeat(1, 1, head_dim)))
    return Quantized(packed.values[:, :, :tokens, :head_dim].to(FP8).contiguous(), scale)
