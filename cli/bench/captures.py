"""Measures the calls that Winnow Capture saved from a user's own model."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

import torch

from ...patches.capture_file import Capture, read_capture
from ...sampling.settings import PROTECTED_KINDS, NodeInputs
from ..progress import say
from .calls import measure_calls
from .conditions import Conditions
from .contenders import contenders_for
from .inputs import DTYPES, Shape
from .results import CaptureTable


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
    path: Path, chosen: Collection[str], device: torch.device, dtypes: Sequence[str], rounds: int
) -> Iterator[CaptureTable]:
    """A table for each of `dtypes`. With none, the capture keeps its own, if the kernels take it."""
    say(f"Reading {path}")
    capture = read_capture(path)
    own = next((name for name, dtype in DTYPES.items() if dtype == capture.q.dtype), "bf16")
    for dtype in dtypes or [own]:
        qkv = [x.to(device, DTYPES[dtype]).transpose(1, 2).contiguous() for x in (capture.q, capture.k, capture.v)]
        conditions = conditions_of(capture, device, DTYPES[dtype])
        contenders = [contender for name, contender in contenders_for(conditions).items() if name in chosen]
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
            protected=conditions.protected,
            grid=capture.grid,
            dtype=dtype,
            notes=list(_notes(capture, DTYPES[dtype])),
            rows=measure_calls(contenders, qkv, rounds, conditions),
        )


def conditions_of(capture: Capture, device: torch.device, dtype: torch.dtype) -> Conditions:
    """As the node would run the call, at its default settings."""
    mask = capture.mask
    return Conditions(
        mask=None if mask is None else mask.to(device, dtype if mask.is_floating_point() else torch.bool),
        scale=capture.scale,
        protected=capture.protected(PROTECTED_KINDS[NodeInputs.protect]),
        grid=capture.grid,
        sparse_precision="auto" if capture.may_quantize else "16-bit",
    )


def _notes(capture: Capture, dtype: torch.dtype) -> Iterator[str]:
    batch, heads, q_len, _ = capture.q.shape
    whole = capture.source_batch or batch, capture.source_heads or heads
    if whole != (batch, heads):
        yield f"This is part of a call of batch {whole[0]} with {whole[1]} heads, and a small part gains less."
    if dtype != capture.q.dtype:
        yield f"It was saved in {str(capture.q.dtype).removeprefix('torch.')}, and converted before it was measured."
    if capture.spans:
        yield "Winnow's sparse rows never skip the protected tokens. Rivals are not told of them."
    if not capture.may_quantize:
        yield "The model forbids 8-bit attention here, so the sparse rows run in 16-bit, as they do in the node."
    if min(q_len, capture.k.shape[2]) < NodeInputs.min_tokens:
        yield f"The node keeps a call this short dense, unless min_tokens is lowered from {NodeInputs.min_tokens}."
