"""All that decides a call's launches, apart from its tensors. Above all, how k and v are packed for its precision.

Centring the keys and smoothing the channels are from SageAttention (Zhang et al., 2024) and SmoothQuant, and
the rotation from FlashAttention-3.
"""

from typing import NamedTuple

import torch

from ..device.ladder import hardware_of
from ..spec.call import Call
from ..spec.constants import KEY_TILE, LOG2_E
from ..spec.operands import PackSpec
from ..spec.precision import FP8, Mode
from ..spec.sparsity import SparsityConfig

MOMENTS = {"clustered": {"k_mean", "v_mean", "variance"}, "sla": {"k_mean"}, "window": set()}  # of `KeyMoments`


class Options(NamedTuple):
    mode: Mode
    logit_scale: float  # as in `Queries`
    block_size: tuple[int, int]  # as in `Operands`
    causal: bool
    sparsity: SparsityConfig | None
    is_audited: bool
    checks_rounding: bool  # the audit's rows are attended in 16 bits too
    smooths: bool  # q and k are centred, smoothed and quantised here
    fp8_sums: str
    spec: PackSpec


def options_of(call: Call) -> Options:
    """`call.precision` is not auto."""
    mode, sparsity, hardware = call.mode, call.sparsity, hardware_of(call.q.device)
    block_size = call.block_size or (128, 64 if mode.pv == torch.int8 else 128)
    # q.(k - k_mean) shifts a row's logits equally, which softmax ignores: all 8 bits go to what tells keys apart.
    smooths = mode.qk is not None and call.scales is None
    # FP8's error is relative, so a few outlier channels would set it. Rotating spreads them over all channels.
    rotate = smooths and mode.qk == FP8
    moments = frozenset(MOMENTS[sparsity.method] | ({"v_mean"} if call.is_audited else set()) if sparsity else ())
    # A constant in v would use up 8 bits, and magnify the rounding of p. In float16 the difference could overflow.
    if sparsity is not None and sparsity.needs_plan:
        # Gathered 8-bit values cannot be transposed as they load, so they stay in 16 bits. On GeForce cards float16
        # sums give their product twice the rate.
        half_sums = mode.pv == torch.int8 or (mode.pv == FP8 and hardware.auto == "int8-full")
        v_dtype = torch.float16 if half_sums else torch.bfloat16 if smooths else call.v.dtype
        centre_v = half_sums or v_dtype != torch.float16
        spec = PackSpec(KEY_TILE, mode.qk or call.v.dtype, v_dtype, rotate, centre_v, half_sums, True, moments)
    else:
        # Dense FP8 does better without centring: a sink's value is often zero, which it then holds exactly.
        centre_v = mode.pv == torch.int8 or (mode.pv == FP8 and sparsity is not None)
        k_dtype = mode.qk if smooths else None
        spec = PackSpec(
            block_size[1], k_dtype, None if mode.pv == call.v.dtype else mode.pv, rotate, centre_v, moments=moments
        )
    checks_rounding = call.is_audited and not (call.reuse_rounding and call.history is not None)
    # The caller's own FP8 values use that type's whole range, so their sums need float32.
    fp8_sums = hardware.fp8_sums if rotate else "float32"
    return Options(
        mode, call.softmax_scale * LOG2_E, block_size, call.causal, sparsity, call.is_audited, checks_rounding,
        smooths, fp8_sums, spec,
    )  # fmt: skip
