"""What only the library has: attention on q and k that are already in FP8, and FusedSelfAttention."""

import argparse
import functools
import itertools
import math
import warnings
from collections.abc import Callable

import torch
from torch import Tensor, nn

from ... import FusedSelfAttention, Sparsity, attention, quantize_fp8
from ...cli.bench.measure import now
from ..session import Session

FP8_SHAPES = [(16, 8192, 16, head_dim) for head_dim in (64, 128, 256)]  # batch, tokens, heads, head_dim
MODULE_SHAPES = [(4, 4096, 16, 64), (1, 16384, 16, 128)]
CPU_SHAPE, CALLS = (1, 256, 1, 64), 10

Calls = dict[str, Callable[[], object]]


def run(session: Session, args: argparse.Namespace) -> None:
    warnings.filterwarnings("error", "Winnow runs this call dense")  # Otherwise PyTorch is timed for a failed kernel.
    for name, shapes, calls_for in (("fp8", FP8_SHAPES, _fp8_calls), ("module", MODULE_SHAPES, _module_calls)):
        with session.table(name, "Milliseconds on Gaussian bf16 input.") as table:
            for shape, causal in itertools.product(shapes if session.on_gpu else [CPU_SHAPE], (False, True)):
                with table.row(shape="x".join(map(str, shape)), causal=causal) as row:
                    qkv = torch.randn(3, *shape, device=session.device, dtype=torch.bfloat16)
                    row |= {key: _milliseconds(call, session.device) for key, call in calls_for(qkv, causal).items()}


def _fp8_calls(qkv: Tensor, causal: bool) -> Calls:
    q, k, v = qkv.transpose(2, 3)
    ours = functools.partial(attention, v=v, causal=causal, strict=True)

    def quantize(unit: str) -> list:
        return [quantize_fp8(x, unit) for x in (q, k)]

    calls: Calls = {"sdpa": lambda: nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)}
    calls |= {precision: functools.partial(ours, q, k, precision=precision) for precision in ("fp8", "fp8-qk")}
    for unit in ("token", "head"):
        calls[f"by {unit}"] = functools.partial(ours, *quantize(unit), precision="fp8-qk")
        calls[f"quantising by {unit}"] = functools.partial(quantize, unit)
    return calls


def _module_calls(qkv: Tensor, causal: bool) -> Calls:
    x, (_, _, tokens, heads, _) = qkv[0].flatten(2), qkv.shape
    with torch.inference_mode(False):  # Weights made in inference mode would send PyTorch to a slow batched product.
        theirs = nn.MultiheadAttention(x.shape[2], heads, batch_first=True, device=x.device, dtype=x.dtype).eval()
    # is_causal demands the mask too. A float mask is then dropped for SDPA's causal kernel; a bool one would be read.
    mask = x.new_full((tokens, tokens), -math.inf).triu_(1) if causal else None
    ours = functools.partial(FusedSelfAttention.from_torch, theirs, causal=causal)
    modules = {precision: ours(precision=precision) for precision in ("16-bit", "int8", "fp8")}
    if not causal:
        modules["sla"] = ours(precision="int8", sparsity=Sparsity("sla", 0.1))
    calls: Calls = {"PyTorch": lambda: theirs(x, x, x, need_weights=False, attn_mask=mask, is_causal=causal)}
    return calls | {name: functools.partial(module.eval(), x) for name, module in modules.items()}


def _milliseconds(call: Callable[[], object], device: torch.device) -> float:
    call()  # The first call compiles.
    start = now(device)
    for _ in range(CALLS):
        call()
    return 1000 * (now(device) - start) / CALLS
