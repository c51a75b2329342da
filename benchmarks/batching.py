"""How far a clip moves when its conditions run one after the other, as ComfyUI runs them when memory is short."""

import argparse
from typing import Any

import torch
from torch import Tensor

from .. import SamplingRun
from ..sampling.layers import find_layers
from .clips.jobs import JOBS, Job, Sampler
from .photo import model as photo
from .session import Session

NOTE = "dB between two clips of one seed, at guidance 3; inf is the same bits. Rounding: noise rounded to bfloat16."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2], help="(default: 0 1 2)")


def run(session: Session, args: argparse.Namespace) -> None:
    job = JOBS["text"].fitted(session)
    with session.table("batching", NOTE) as table:
        for name, inputs in {"dense": {"sparsity": False, "precision": "16-bit"}, "balanced": {}}.items():
            for seed in args.seeds:
                with table.row(name=name, seed=seed) as row:
                    sampler = ComfyLikeSampler(session, job, seed, inputs)
                    batched = sampler.clip(sampler.noise, forwards=1)
                    row["one after the other"] = _psnr(sampler.clip(sampler.noise, forwards=2), batched)
                    row["rounding"] = _psnr(sampler.clip(sampler.noise.bfloat16().float(), forwards=1), batched)


class ComfyLikeSampler(Sampler):
    """Evaluates the empty prompt first, and takes its attention from the node's own core."""

    def __init__(self, session: Session, job: Job, seed: int, inputs: dict[str, Any]) -> None:
        super().__init__(session, job, [seed])
        self._inputs = inputs | {"min_tokens": 0}

    def clip(self, x: Tensor, forwards: int) -> Tensor:
        job = self._job
        with SamplingRun(job.steps, len(find_layers(self._model)), **self._inputs) as winnow:
            for step in range(job.steps):
                prompts = self._prompt.flip(0).chunk(forwards)
                empty, prompted = torch.cat([self._forward(winnow, step, x, prompt) for prompt in prompts]).chunk(2)
                x = x + (self.sigmas[step + 1] - self.sigmas[step]) * empty.lerp(prompted, job.guidance)
        return photo.decode(x)

    def _forward(self, winnow: SamplingRun, step: int, x: Tensor, prompt: Tensor) -> Tensor:
        kind, options = self._device.type, self._job.options

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            with torch.autocast(kind, enabled=False):
                q, k, v = (part.to(v.dtype).transpose(1, 2) for part in (q, k, v))
                return winnow.attention(q, k, v, layer=layer, protected=options.protected, grid=options.grid).transpose(
                    1, 2
                )

        x = torch.cat([x] * len(prompt))
        winnow.begin_forward(step, x)
        with torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda"):
            return self._model(
                x, torch.zeros_like(x[..., :1]), prompt, self.sigmas[step].expand(len(x)), attention
            ).float()


def _psnr(clip: Tensor, other: Tensor) -> float:
    return float(-10 * (clip - other).square().mean().log10())
