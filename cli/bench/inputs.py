"""Measures the built-in inputs, cut to a size that the machine can hold."""

import contextlib
import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...demo.model import HEAD_DIM, LAYERS, load_toy, sample, sdpa
from ..progress import say
from .call_options import CallOptions
from .candidates import Candidate
from .measure import Row, measure


class Shape(NamedTuple):
    batch: int
    tokens: int
    heads: int
    head_dim: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


@dataclass(frozen=True)
class Input:
    name: str
    shape: Shape
    note: str | None = None  # how it differs from what was asked for


@dataclass
class InputTable:
    input: str
    shape: Shape
    note: str | None
    dtype: str
    rows: list[Row]


DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # Inputs are made in bf16, so it is measured first.
REFERENCE = "reference"  # the toy model's activations; any other input is Gaussian
GPU_GRID, CPU_GRID = (21, 30, 52), (4, 10, 16)  # the toy clip in tokens: as many as Wan at 480p, and ten key blocks
CAPTURED_STEPS, SAMPLED_STEPS = (6, 10, 14, 18), 20
NAMED = {
    REFERENCE: Shape(1, math.prod(GPU_GRID), 56, HEAD_DIM),
    "h3": Shape(1, 32768, 56, 128),
    "wan720": Shape(1, 75600, 40, 128),
    "flux": Shape(1, 4608, 24, 128),
    "sdxl": Shape(2, 4096, 10, 64),
}
CPU_LIMIT = Shape(2, math.prod(CPU_GRID), 4, 512)
# In sizes of q: three inputs, a private k, an output, a rival's scratch of up to 3.4, and room for fragmentation.
WORKING_SET = 11


def parse_input(text: str) -> Input:
    if text in NAMED:
        return Input(text, NAMED[text])
    if not re.fullmatch(r"[1-9][0-9]{0,8}(x[1-9][0-9]{0,8}){3}", text):
        raise ValueError(
            f"--input cannot be {text!r}. Choose from {', '.join(NAMED)}, "
            "or give batch x tokens x heads x head size, such as 1x8192x24x128."
        )
    return Input(text, Shape(*map(int, text.split("x"))))


def measure_input(
    wanted: Input, candidates: Sequence[Candidate], device: torch.device, dtypes: Sequence[str], rounds: int
) -> Iterator[InputTable]:
    source = fit(wanted, device)
    qkv = make_tensors(source, device)
    for dtype in dtypes or ["bf16"]:
        qkv = [x.to(DTYPES[dtype]) for x in qkv]
        yield InputTable(source.name, source.shape, source.note, dtype, measure(candidates, qkv, CallOptions(), rounds))


def fit(wanted: Input, device: torch.device) -> Input:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return fit_memory(wanted, free_bytes=torch.cuda.mem_get_info()[0])
    return _cut(wanted, Shape(*map(min, wanted.shape, CPU_LIMIT)), "for the CPU")


def fit_memory(wanted: Input, free_bytes: int) -> Input:
    """Drop heads until it fits. Heads are independent, so ratios of times change little."""
    batch, tokens, heads, head_dim = wanted.shape
    room = free_bytes // (WORKING_SET * batch * tokens * head_dim * torch.bfloat16.itemsize)
    free = f"the GPU's free {free_bytes / 2**30:.1f} GiB"
    if room == 0:
        raise ValueError(f"Not one head of {wanted.shape} fits {free}. Give an --input with fewer tokens.")
    return _cut(wanted, wanted.shape._replace(heads=min(heads, room)), f"to fit {free}")


def make_tensors(source: Input, device: torch.device) -> list[Tensor]:
    """q, k and v: bf16, (batch, tokens, heads, head_dim), contiguous."""
    say(f"Making the {source.name} input")
    if source.name == REFERENCE:
        return _toy_activations(source.shape, device)
    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(tuple(source.shape), generator=generator, device=device, dtype=torch.bfloat16) for _ in "qkv"]


def _cut(wanted: Input, shape: Shape, why: str) -> Input:
    return wanted if shape == wanted.shape else replace(wanted, shape=shape, note=f"cut from {wanted.shape} {why}")


class _Filled(Exception):
    """Ends the sampling once every head is filled."""


def _toy_activations(shape: Shape, device: torch.device) -> list[Tensor]:
    """Every layer's q, k and v at a few steps of one dense clip, joined along the heads until `shape` is full."""
    tensors = [torch.empty(tuple(shape), device=device, dtype=torch.bfloat16) for _ in "qkv"]
    calls = filled = 0

    def capture(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        nonlocal calls, filled
        if calls // LAYERS in CAPTURED_STEPS:
            heads = min(q.shape[2], shape.heads - filled)
            for joined, x in zip(tensors, (q, k, v), strict=True):
                joined[:, :, filled : filled + heads] = x[:, :, :heads]
            filled += heads
        if filled == shape.heads:
            raise _Filled
        calls += 1
        return sdpa(q, k, v, layer)

    with contextlib.suppress(_Filled):
        sample(load_toy(device), GPU_GRID if device.type == "cuda" else CPU_GRID, 0, SAMPLED_STEPS, capture)
    return tensors
