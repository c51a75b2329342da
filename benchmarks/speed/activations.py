"""The inputs on which calls are timed: the photo model's q, k and v, from several layers, joined along the heads."""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ...cli.bench.call_options import CallOptions
from ...demo.model import Attention
from ..clips.jobs import GRID, Grid, Job, Sampler, dense
from ..dinov2 import dinov2_activations
from ..names import add_only
from ..photo.model import HEADS, LAYERS
from ..session import Session


class Shape(NamedTuple):
    grid: Grid  # The 77 tokens of the prompt come on top.
    heads: int
    repeats: int = 1  # of the clip, in time
    q_scale: float = 1.0


SHARP = 2.5  # With q times this, 1% of the keys hold nine tenths of a row, much as in MiniMax-H3.
SHORT_CLIPS = {f"{frames}k": Shape((frames, 25, 40), 32) for frames in (4, 6, 8, 12)}
SHAPES = {
    "long": Shape(GRID, 56),
    "sharp": Shape(GRID, 56, q_scale=SHARP),
    "720p": Shape((21, 45, 80), 14),
    "ltx": Shape((16, 22, 40), 32),
    "h3": Shape((16, 24, 40), 56),
    "wan1.3b": Shape(GRID, 12),
    "wan14b": Shape(GRID, 40),
    "tenfold": Shape(GRID, LAYERS, repeats=10),
    **SHORT_CLIPS,
}
DINOV2 = {"dinov2": 3, "dinov2-8": 9}  # One of its 72 heads in so many is taken. Eight make a file of under 25 MB.
STEPS, TAKEN_STEPS, MAX_HEADS = 12, (3, 8), 2 * LAYERS * HEADS


def shape_named(name: str) -> Shape:
    if name in SHAPES:
        return SHAPES[name]
    frames, rows, columns, heads = map(int, name.split("x"))  # argparse reports the ValueError of any other name
    if min(frames, rows, columns, heads) < 1 or heads > MAX_HEADS:
        raise argparse.ArgumentTypeError(f"give positive sizes, and up to {MAX_HEADS} heads")
    return Shape((frames, rows, columns), heads)


def add_choices(parser: argparse.ArgumentParser, usual: Sequence[str]) -> None:
    """Adds --input and --only, whose default is `usual`."""

    def known_input(name: str) -> str:
        if name not in DINOV2:
            shape_named(name)
        return name

    inputs = f"{', '.join([*SHAPES, *DINOV2])}, or FRAMESxROWSxCOLUMNSxHEADS (default: long)"
    parser.add_argument("--input", nargs="+", type=known_input, default=["long"], metavar="NAME", help=inputs)
    add_only(parser, usual)


def activations(session: Session, name: str) -> tuple[Sequence[Tensor], CallOptions]:
    """q, k and v: bf16, (1, tokens, heads, head_dim), contiguous."""
    if name in DINOV2:
        return session.cached(name, lambda: dinov2_activations(DINOV2[name], session.device)).unbind(), CallOptions()
    shape = shape_named(name)
    job = Job("photo", STEPS, grid=shape.grid).fitted(session)
    if not session.on_gpu:
        shape = shape._replace(heads=2, repeats=min(shape.repeats, 2))
    whole = replace(job, grid=(shape.repeats * job.grid[0], *job.grid[1:]))
    key = f"activations/{'x'.join(map(str, whole.grid))}x{shape.heads}-{shape.repeats}-{session.device.type}"
    q, k, v = session.cached(key, lambda: _sample(session, job, whole, shape))
    return (q.mul_(shape.q_scale), k, v), whole.options


def _sample(session: Session, job: Job, whole: Job, shape: Shape) -> Tensor:
    heads: list[list[Tensor]] = []

    def capturing(step: int, x: Tensor) -> Attention:
        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            heads.extend([part[:, :, head] for part in (q, k, v)] for head in range(HEADS))
            return dense(step, x)(q, k, v, layer)

        return attention

    taken = [step * job.steps // STEPS for step in TAKEN_STEPS] if shape.repeats == 1 else []
    clean = Sampler(session, job, [0]).latent(lambda step, x: (capturing if step in taken else dense)(step, x))
    if shape.repeats > 1:  # Sampling so long a clip would take minutes, so the short one is repeated under new noise.
        sampler, step = Sampler(session, whole, [0]), job.steps // 2
        sampler.flow(clean.repeat(1, shape.repeats, 1, 1, 1).lerp(sampler.noise, sampler.sigmas[step]), step, capturing)
    chosen = [heads[round(index * (len(heads) - 1) / max(1, shape.heads - 1))] for index in range(shape.heads)]
    return torch.stack([torch.stack(parts, 2).bfloat16() for parts in zip(*chosen, strict=True)])
