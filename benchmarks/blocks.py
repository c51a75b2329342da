"""Draws the keys that one head's blocks of queries need, before and after ordering, for docs/how-it-works.md."""

import argparse
import statistics
from pathlib import Path

import torch
from torch import Tensor

from .. import Sparsity
from ..demo.model import sdpa
from ..kernels.spec.sparsity import PRESETS
from .clips.jobs import Job, Sampler
from .session import Session

JOB = Job("toy", 4, grid=(8, 24, 32))
SPARSITY = Sparsity(grid=JOB.grid)
BLOCK, KEPT = 64, PRESETS["balanced"][0]  # queries in a block, and the share of the keys that it keeps
KEYS_IN_PIXEL = 16
PAPER, INK = torch.tensor([[24, 24, 28], [255, 196, 64]]) / 255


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
            pairs.append((_key_mass(queries, keys), _key_mass(*ordered)))
        return sdpa(q, k, v, layer)

    Sampler(session, JOB, [0]).latent(lambda step, x: watch if step == JOB.steps - 1 else sdpa)
    before, after = (statistics.fmean(map(_held, side)) for side in zip(*pairs, strict=True))
    print(f"A block's heaviest {100 * KEPT:g}% of keys hold {before:.0%} as given, {after:.0%} ordered.")

    figure = Figure(figsize=(8.2, 4.6), facecolor=tuple(PAPER.tolist()), layout="constrained")
    drawn = max(pairs, key=lambda pair: _held(pair[1]) - _held(pair[0]))
    for axes, title, mass in zip(figure.subplots(1, 2), ("In the clip's order", "After ordering"), drawn, strict=True):
        share = _heaviest(mass).float().unflatten(1, (-1, KEYS_IN_PIXEL)).mean(2)
        axes.imshow(PAPER.lerp(INK, share.sqrt()[..., None]).numpy(), aspect="auto", interpolation="nearest")
        axes.set_title(f"{title}\n{100 * KEPT:g}% of the keys hold {_held(mass):.0%}", color="white", loc="left")
        axes.set_xlabel("Keys", color="white")
        axes.set_ylabel(f"Blocks of {BLOCK} queries", color="white")
        axes.set(xticks=[], yticks=[])
    figure.savefig(args.output, dpi=100)


def _key_mass(q: Tensor, k: Tensor) -> Tensor:
    """(query blocks, keys): each key's share of a block's softmax."""
    weights = (q.float() @ k.float().T * q.shape[1] ** -0.5).softmax(1)
    return weights.unflatten(0, (-1, BLOCK)).mean(1).cpu()


def _heaviest(mass: Tensor) -> Tensor:
    return mass >= mass.topk(round(KEPT * mass.shape[1])).values[:, -1:]


def _held(mass: Tensor) -> float:
    return float((mass * _heaviest(mass)).sum(1).mean())
