"""Draws where one head's attention lies, before and after ordering: the picture in docs/how-it-works.md."""

import argparse
import statistics
from pathlib import Path

import torch
from torch import Tensor

from .. import Sparsity
from ..demo.model import sdpa
from .clips.jobs import Job, Sampler
from .session import Session

JOB = Job("toy", 4, grid=(8, 24, 32))
SPARSITY = Sparsity(grid=JOB.grid)
BRIGHTEST = 0.08  # share of a query block's softmax
PAPER, OTHER, HEAVIEST = torch.tensor([[24, 24, 28], [150, 160, 190], [255, 196, 64]]) / 255


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("output", type=Path, metavar="PNG")


def run(session: Session, args: argparse.Namespace) -> None:
    from matplotlib.figure import Figure

    pairs = []

    def watch(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        plan = SPARSITY.plan(*(x.transpose(1, 2).bfloat16() for x in (q, k, v)))
        assert plan.q_order is not None and plan.k_order is not None
        for head in range(q.shape[2]):
            queries, keys = q[0, :, head], k[0, :, head]
            ordered = queries[plan.q_order[0, head]], keys[plan.k_order[0, head]]
            pairs.append((_block_mass(queries, keys), _block_mass(*ordered)))
        return sdpa(q, k, v, layer)

    Sampler(session, JOB, [0]).latent(lambda step, x: watch if step == JOB.steps - 1 else sdpa)
    before, after = (statistics.fmean(map(_held, side)) for side in zip(*pairs, strict=True))
    print(f"On average over the heads, the heaviest tenth holds {before:.0%} before ordering and {after:.0%} after.")

    figure = Figure(figsize=(8.2, 4.6), facecolor=tuple(PAPER.tolist()), layout="constrained")
    drawn = max(pairs, key=lambda pair: _held(pair[1]) - _held(pair[0]))
    for axes, title, mass in zip(figure.subplots(1, 2), ("In the clip's order", "After ordering"), drawn, strict=True):
        colours = torch.where(_heaviest(mass)[..., None], HEAVIEST, OTHER)
        pixels = PAPER.lerp(colours, (mass / BRIGHTEST).clamp_max(1).sqrt()[..., None])
        axes.imshow(pixels.numpy(), aspect="auto", interpolation="nearest")
        axes.set_title(f"{title}\nA tenth of the blocks holds {_held(mass):.0%}", color="white", loc="left")
        axes.set_axis_off()
    figure.savefig(args.output, dpi=100)


def _block_mass(q: Tensor, k: Tensor) -> Tensor:
    """(query blocks, key blocks): each block's share of its queries' softmax."""
    (block_q, block_k), weights = SPARSITY.block_size, (q.float() @ k.float().T * q.shape[1] ** -0.5).softmax(1)
    return weights.unflatten(1, (-1, block_k)).sum(2).unflatten(0, (-1, block_q)).mean(1).cpu()


def _heaviest(mass: Tensor) -> Tensor:
    return mass >= mass.topk(round(mass.shape[1] / 10)).values[:, -1:]


def _held(mass: Tensor) -> float:
    return float((mass * _heaviest(mass)).sum(1).mean())
