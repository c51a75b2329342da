"""The FP8 modes beside SDPA, also on q and k that the caller has quantised."""

from collections.abc import Collection, Sequence
from typing import Any

from torch import Tensor

from ...kernels.library.api import attention, quantize_fp8
from ...kernels.library.eager import GRANULARITIES
from .calls import measure_calls
from .conditions import Conditions
from .contenders import BASELINE, Contender, contenders_for
from .inputs import Input, Shape
from .results import CallRow
from .rivals import Attend

INPUTS = [Input("fp8", Shape(16, 8192, 16, head_dim)) for head_dim in (64, 128, 256)]
TITLES = {
    **{f"fp8-qk-by-{unit}": f"Winnow fp8-qk, given q and k quantised by {unit}" for unit in GRANULARITIES},
    **{f"quantize-by-{unit}": f"quantize_fp8 of q and k, by {unit}" for unit in GRANULARITIES},
}


def measure_fp8(chosen: Collection[str], qkv: Sequence[Tensor], causal: bool, rounds: int) -> list[CallRow]:
    conditions = Conditions(causal=causal)
    whole_calls = contenders_for(conditions)
    contenders = [whole_calls[name] for name in (BASELINE, "fp8", "fp8-qk") if name in chosen]
    if "fp8-qk" in chosen:
        contenders += [part for unit in GRANULARITIES for part in _in_two_parts(qkv, unit, causal)]
    return measure_calls(contenders, qkv, rounds, conditions)


def _in_two_parts(qkv: Sequence[Tensor], granularity: str, causal: bool) -> list[Contender]:
    """Attention on quantised q and k, and the quantising that its time leaves out."""

    def quantize(q: Tensor, k: Tensor, v: Tensor) -> Any:
        return quantize_fp8(q.transpose(1, 2), granularity), quantize_fp8(k.transpose(1, 2), granularity)

    def start_attending() -> Attend:
        q_fp8, k_fp8 = quantize(*qkv)
        options: dict[str, Any] = {"causal": causal, "precision": "fp8-qk", "strict": True}
        return lambda q, k, v: attention(q_fp8, k_fp8, v.transpose(1, 2), **options).transpose(1, 2)

    attending, quantizing = f"fp8-qk-by-{granularity}", f"quantize-by-{granularity}"
    return [
        Contender(attending, TITLES[attending], start_attending, ours=True),
        Contender(quantizing, TITLES[quantizing], lambda: quantize, ours=True, attends=False),
    ]
