"""Measures the calls that Winnow Capture saved from a user's own model."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

from ...patches.capture_file import Capture, read_capture
from ...sampling.settings import PROTECTED_KINDS, NodeInputs
from ..progress import say
from .call_options import CallOptions
from .candidates import Candidate
from .inputs import DTYPES, Shape
from .measure import Row, measure


@dataclass
class CaptureTable:
    path: str
    model: str | None  # its family, or else its class
    layer: int | None
    step: int | None
    shape: Shape  # of q
    kv_len: int
    kv_heads: int
    masked: bool
    scale: float | None  # None stands for head_dim ** -0.5
    protected: tuple[tuple[int, int], ...]
    grid: tuple[int, int, int] | None
    may_quantize: bool
    dtype: str
    notes: list[str]
    rows: list[Row]


def find_captures(names: Iterable[str]) -> list[Path]:
    """The named files and those in the named folders. Each is read, so that a bad one is found before any timing."""
    paths = []
    for path in map(Path, names):
        found = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
        if not found:
            raise ValueError(f"{path} holds no .safetensors file. Give the folder that Winnow Capture saved to.")
        paths += found
    paths = list(dict.fromkeys(paths))
    for path in paths:
        read_capture(path)
    return paths


def measure_capture(
    path: Path, candidates: Sequence[Candidate], device: torch.device, dtypes: Sequence[str], rounds: int
) -> Iterator[CaptureTable]:
    """A table for each of `dtypes`. With none, the capture keeps its own, if the kernels take it."""
    say(f"Reading {path}")
    capture = read_capture(path)
    own = next((name for name, dtype in DTYPES.items() if dtype == capture.q.dtype), "bf16")
    for dtype in dtypes or [own]:
        qkv = [x.to(device, DTYPES[dtype]).transpose(1, 2).contiguous() for x in (capture.q, capture.k, capture.v)]
        options = _options_of(capture, device, DTYPES[dtype])
        yield CaptureTable(
            path=str(path),
            model=capture.family or capture.model,
            layer=capture.layer,
            step=capture.step,
            shape=Shape(*qkv[0].shape),
            kv_len=capture.k.shape[2],
            kv_heads=capture.k.shape[1],
            masked=capture.mask is not None,
            scale=capture.scale,
            protected=options.protected,
            grid=capture.grid,
            may_quantize=capture.may_quantize,
            dtype=dtype,
            notes=list(_notes(capture, DTYPES[dtype])),
            rows=measure(candidates, qkv, options, rounds),
        )


def _options_of(capture: Capture, device: torch.device, dtype: torch.dtype) -> CallOptions:
    """As the node would run the call at its default settings."""
    mask, grid, protected = capture.mask, capture.grid, capture.protected(PROTECTED_KINDS[NodeInputs.protect])
    tokens = grid and math.prod(grid) + sum(stop - start for start, stop in protected)
    return CallOptions(
        mask=None if mask is None else mask.to(device, dtype if mask.is_floating_point() else torch.bool),
        scale=capture.scale,
        protected=protected,
        grid=grid if tokens == capture.q.shape[2] == capture.k.shape[2] else None,
        sparse_precision="auto" if capture.may_quantize else "16-bit",
    )


def _notes(capture: Capture, dtype: torch.dtype) -> Iterator[str]:
    batch, heads = capture.q.shape[:2]
    whole = capture.source_batch or batch, capture.source_heads or heads
    if whole != (batch, heads):
        yield f"This is part of a call of batch {whole[0]} with {whole[1]} heads, and a small part gains less."
    if dtype != capture.q.dtype:
        yield f"It was saved in {str(capture.q.dtype).removeprefix('torch.')}, and converted before it was measured."
    if capture.spans:
        yield "Winnow never skips the protected tokens. Sparse rivals keep only those at the front."
    if not capture.may_quantize:
        yield "The model forbids 8-bit attention here, so the sparse rows run in 16-bit, as they do in the node."
