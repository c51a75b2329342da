"""The precision modes: the type in which each of attention's two products is taken."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
FP8_MAX = 448.0
# The largest magnitude of each quantised operand. FP8's are small, which costs a float no precision, so that no sum
# can overflow float16: 256 channels of q and k give 50,176 at most, and 128 keys of p and v 57,344.
QK_MAX = {torch.int8: 127.0, FP8: 14.0}
P_MAX = {torch.int8: 127.0, FP8: 16.0}
V_MAX = {torch.int8: 127.0, FP8: 28.0}


@dataclass(frozen=True)
class Mode:
    name: str
    qk: torch.dtype | None  # None keeps the input's
    pv: torch.dtype | None

    @property
    def needs_fp8(self) -> bool:
        return FP8 in (self.qk, self.pv)


# After 8-bit Q.K, a 16-bit P.V is in bfloat16 even for float16 inputs: only its exponent has the range for a fixed
# softmax shift, and its rounding is a fifth of INT8's.
MODES = {
    mode.name: mode
    for mode in (
        Mode("16-bit", None, None),
        Mode("int8", torch.int8, torch.bfloat16),
        Mode("int8-full", torch.int8, torch.int8),
        Mode("fp8", FP8, FP8),
        Mode("fp8-qk", FP8, torch.bfloat16),
    )
}
MODES["auto"] = MODES["int8"]  # until `ladder.resolve_auto` has asked the device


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
