"""The inputs on which calls are timed: the photo model's q, k and v, from several layers, joined along the heads."""

import argparse
import re
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...cli.bench.call_options import CallOptions
from ...demo.model import sdpa
from ..clips.jobs import GRID, Grid, Job, Sampler
from ..photo.model import HEADS, LAYERS
from ..session import Session


class Shape(NamedTuple):
    grid: Grid  # The 77 tokens of the prompt come on top.
    heads: int
    repeats: int = 1  # of the clip, in time


SHORT_CLIPS = {f"{frames}k": Shape((frames, 25, 40), 32) for frames in (4, 6, 8, 12)}
SHAPES = {
    "long": Shape(GRID, 56),
    "ltx": Shape((16, 22, 40), 32),
    "h3": Shape((16, 24, 40), 56),
    "wan1.3b": Shape(GRID, 12),
    "wan14b": Shape(GRID, 40),
    "tenfold": Shape(GRID, LAYERS, repeats=10),
    **SHORT_CLIPS,
}
STEPS, TAKEN_STEPS, MAX_HEADS = 12, (3, 8), 2 * LAYERS * HEADS


def shape_named(name: str) -> Shape:
    if name in SHAPES:
        return SHAPES[name]
    if re.fullmatch(r"[1-9]\d*(x[1-9]\d*){3}", name):
        frames, rows, columns, heads = map(int, name.split("x"))
        if heads <= MAX_HEADS:
            return Shape((frames, rows, columns), heads)
    raise argparse.ArgumentTypeError(
        f"give {', '.join(SHAPES)}, or FRAMESxROWSxCOLUMNSxHEADS with up to {MAX_HEADS} heads"
    )


def activations(session: Session, name: str) -> tuple[list[Tensor], CallOptions]:
    """q, k and v: bf16, (1, tokens, heads, head_dim), contiguous."""
    shape = shape_named(name)
    job = Job("photo", STEPS, grid=shape.grid).fitted(session)
    if not session.on_gpu:
        shape = shape._replace(heads=2, repeats=min(shape.repeats, 2))
    heads: list[list[Tensor]] = []

    def capture(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        heads.extend([x[:, :, head] for x in (q, k, v)] for head in range(HEADS))
        return sdpa(q, k, v, layer)

    taken = [step * job.steps // STEPS for step in TAKEN_STEPS] if shape.repeats == 1 else []
    clean = Sampler(session, job, [0]).latent(lambda step: capture if step in taken else sdpa)
    if shape.repeats > 1:  # Sampling so long a clip would take minutes, so the short one is repeated under new noise.
        job = replace(job, grid=(shape.repeats * job.grid[0], *job.grid[1:]))
        sampler = Sampler(session, job, [0])
        sigma = sampler.sigmas[job.steps // 2]
        sampler.flow(clean.repeat(1, shape.repeats, 1, 1, 1).lerp(sampler.noise, sigma), sigma, capture)
    chosen = [heads[round(index * (len(heads) - 1) / max(1, shape.heads - 1))] for index in range(shape.heads)]
    return [torch.stack(parts, 2).bfloat16() for parts in zip(*chosen, strict=True)], job.options
