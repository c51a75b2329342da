"""A q or k that is already in FP8."""

from typing import NamedTuple

import torch
from torch import Tensor

from .precision import FP8


class Quantized(NamedTuple):
    """Stands for values * scale. Nothing is centred or rotated, so any quantiser's e4m3 will do."""

    values: Tensor  # float8_e4m3fn (batch, heads, tokens, head_dim)
    scale: Tensor  # float32 (batch, heads) or (batch, heads, tokens), not negative

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        scale = self.scale[..., None] if self.scale.ndim == 3 else self.scale[..., None, None]
        return self.values.to(dtype).mul_(scale)


def check_quantized(name: str, x: Quantized) -> None:
    values, scale = x
    if values.dtype != FP8:
        raise ValueError(f"{name}'s values are {values.dtype}. Quantize them to {FP8}, as quantize_fp8 does.")
    shapes = tuple(values.shape[:2]), tuple(values.shape[:3])
    if not (isinstance(scale, Tensor) and scale.dtype == torch.float32 and tuple(scale.shape) in shapes):
        raise ValueError(f"{name}'s scale must be a float32 tensor, {shapes[0]} by head or {shapes[1]} by token.")
    if scale.device != values.device:
        raise ValueError(f"{name}'s values are on {values.device} and its scale on {scale.device}. Move them together.")
