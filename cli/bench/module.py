"""FusedSelfAttention beside the nn.MultiheadAttention whose weights it takes, projections included."""

import math
import warnings
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...kernels.library.api import unsupported_reason
from ...kernels.library.module import FusedSelfAttention
from .calls import measure_against
from .conditions import Conditions
from .contenders import SLA, Contender
from .inputs import Input, Shape
from .reference import Reference, attention_reference
from .results import CallRow
from .rivals import Attend, Unavailable

INPUTS = [Input("module", Shape(4, 4096, 16, 64)), Input("module", Shape(1, 16384, 16, 128))]
TORCH_MODULE = "mha"
SETTINGS: dict[str, dict[str, Any]] = {  # by the contender that --only names
    **{precision: {"precision": precision} for precision in ("16-bit", "int8", "fp8")},
    "sla": {"precision": "int8", "sparsity": SLA},  # a fixed density: on Gaussian input, a guard would go dense
}
TITLES = {TORCH_MODULE: "nn.MultiheadAttention"} | {f"module-{name}": f"FusedSelfAttention {name}" for name in SETTINGS}
TITLES["module-sla"] += f" {SLA.density:.0%}"


def measure_module(chosen: Collection[str], tokens: Tensor, causal: bool, rounds: int) -> list[CallRow]:
    """`tokens` is the modules' input, split as (batch, tokens, heads, head_dim)."""
    x = tokens.flatten(2)
    mha = _seeded_module(x, heads=tokens.shape[2])
    contenders = [Contender(TORCH_MODULE, TITLES[TORCH_MODULE], lambda: _call_torch(mha, x, causal))]
    contenders += [_fused(name, mha, tokens.transpose(1, 2), causal) for name in SETTINGS if name in chosen]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Winnow runs this call dense")  # or PyTorch is timed for a kernel that failed
        return measure_against(_reference(mha, x, causal), contenders, (x, x, x), rounds)


@torch.inference_mode(False)  # weights made in inference mode would send its projection to a slow batched product
def _seeded_module(x: Tensor, heads: int) -> nn.MultiheadAttention:
    """Its q, k and v have unit variance. Its biases stay zero, as a constant in the output would flatter the error."""
    dim, generator = x.shape[2], torch.Generator(x.device).manual_seed(1)
    mha = nn.MultiheadAttention(dim, heads, batch_first=True, device=x.device, dtype=x.dtype)
    for weight in (mha.in_proj_weight, mha.out_proj.weight):
        nn.init.normal_(weight, std=dim**-0.5, generator=generator)
    return mha.eval()


def _call_torch(mha: nn.MultiheadAttention, x: Tensor, causal: bool) -> Attend:
    # is_causal demands the mask too. A float mask is then dropped for SDPA's causal kernel; a bool one would be read.
    mask = x.new_full((x.shape[1], x.shape[1]), -math.inf).triu_(1) if causal else None
    return lambda q, k, v: mha(q, k, v, need_weights=False, attn_mask=mask, is_causal=causal)[0]


def _fused(name: str, mha: nn.MultiheadAttention, like_q: Tensor, causal: bool) -> Contender:
    def start() -> Attend:
        # The module has no `strict`: it would run a refused call in PyTorch, to be timed under the kernels' name.
        if reason := unsupported_reason(like_q, like_q, like_q, causal=causal, **SETTINGS[name]):
            raise Unavailable(reason)
        fused = FusedSelfAttention.from_torch(mha, causal=causal, **SETTINGS[name]).eval()
        return lambda q, k, v: fused(q)

    return Contender(f"module-{name}", TITLES[f"module-{name}"], start, ours=True)


def _reference(mha: nn.MultiheadAttention, x: Tensor, causal: bool) -> Reference:
    packed = F.linear(x.float(), mha.in_proj_weight.float(), mha.in_proj_bias.float())
    q, k, v = packed.unflatten(2, (3, mha.num_heads, -1)).unbind(2)
    queries, exact = attention_reference(q, k, v, Conditions(causal=causal))
    return Reference(queries, F.linear(exact.flatten(2), mha.out_proj.weight.float(), mha.out_proj.bias.float()))
