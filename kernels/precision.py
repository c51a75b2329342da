"""The precision modes: the type in which each of attention's two products is taken. Sums are float32 in all."""

from dataclasses import dataclass

import torch

FP8 = torch.float8_e4m3fn
LARGEST = {torch.int8: 127.0, FP8: 448.0}
FP8_HEADROOM = 8  # probabilities are scaled by 2**8 before they are rounded to FP8, to use its whole range


@dataclass(frozen=True)
class Mode:
    name: str
    qk: torch.dtype | None  # None keeps the input's
    pv: torch.dtype | None

    @property
    def needs_fp8(self) -> bool:
        return FP8 in (self.qk, self.pv)


# After 8-bit Q.K, a 16-bit P.V is in bfloat16 even for float16 inputs: only its exponent has the range for a fixed
# softmax reference, and its rounding is a fifth of INT8's.
MODES = {
    mode.name: mode
    for mode in (
        Mode("16-bit", None, None),
        Mode("int8", torch.int8, torch.bfloat16),
        Mode("fp8", FP8, FP8),
        Mode("fp8-qk", FP8, torch.bfloat16),
    )
}
MODES["auto"] = MODES["int8"]
