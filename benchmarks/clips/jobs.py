"""The sampling jobs on which clips are scored, and one sampler for both models."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from ...cli.bench.call_options import CallOptions
from ...demo import model as toy
from ...demo.model import Attention
from ..photo import model as photo
from ..photo.scenes import PROMPT_TOKENS, Scene, load_photographs
from ..session import Session

Grid = tuple[int, int, int]  # frames, rows and columns of tokens
AttentionFor = Callable[[int, Tensor], Attention]  # is called before each forward, with its step and its input
GRID, CPU_GRID, CPU_STEPS = (21, 30, 52), (3, 10, 16), 3  # The first has as many tokens as 81 frames of Wan at 480p.
EVERY_SDPA = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Job:
    model: str  # "photo" or "toy"
    steps: int
    guidance: float = 1.0
    start_frame: bool = False
    grid: Grid = GRID
    forwards: int = 1  # for each step. When memory is short, ComfyUI gives each condition its own.

    @property
    def prompt_tokens(self) -> int:
        return PROMPT_TOKENS if self.model == "photo" else 0

    @property
    def tokens(self) -> int:
        return self.prompt_tokens + math.prod(self.grid)

    @property
    def conditions(self) -> int:
        return 1 if self.guidance == 1 else 2

    @property
    def options(self) -> CallOptions:
        """As the node gives them: the prompt, which comes first, is protected, and the grid is known."""
        return CallOptions(protected=((0, self.prompt_tokens),) if self.prompt_tokens else (), grid=self.grid)

    def fitted(self, session: Session) -> "Job":
        return self if session.on_gpu else replace(self, grid=CPU_GRID, steps=min(self.steps, CPU_STEPS))


JOBS = {
    "text": Job("photo", 12, guidance=3.0),
    "image": Job("photo", 6, start_frame=True),
    "turbo": Job("photo", 4),
    "toy": Job("toy", 20),
}


class Sampler:
    """Euler sampling of a clip for each seed, in one batch. As in ComfyUI, the empty prompts come first."""

    def __init__(self, session: Session, job: Job, seeds: Sequence[int]) -> None:
        self.job, self._device, self._model = job, session.device, _load(job.model, session.device)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        if job.model == "photo":
            scenes = [Scene(1, job.grid, session.device, generator) for generator in generators]
            prompt = torch.cat([scene.prompt() for scene in scenes])
            self._prompt = torch.cat([0 * prompt, prompt][-job.conditions :])
        if job.start_frame:
            photographs = session.cached("photographs", load_photographs)
            self._start = photo.encode(torch.cat([scene.render(photographs) for scene in scenes]))[:, :1]
        shape = (1, *job.grid, photo.CHANNELS) if job.model == "photo" else toy.latent_shape(job.grid)
        self.noise = torch.cat([torch.randn(shape, generator=generator) for generator in generators]).to(session.device)
        t, shift = torch.linspace(1, 0, job.steps + 1, device=session.device), 5 if job.model == "photo" else 8
        self.sigmas = shift * t / (1 + (shift - 1) * t)

    def clips(self, attention_for: AttentionFor) -> Tensor:
        """(seeds, frames, 3, height, width) in [0, 1]."""
        return (photo if self.job.model == "photo" else toy).decode(self.latent(attention_for))

    def latent(self, attention_for: AttentionFor) -> Tensor:
        x = self._with_start_frame(self.noise)
        for step in range(self.job.steps):
            flow = self.flow(x, step, attention_for)
            x = self._with_start_frame(x + (self.sigmas[step + 1] - self.sigmas[step]) * flow)
        return x

    def flow(self, x: Tensor, step: int, attention_for: AttentionFor) -> Tensor:
        job, kind, sigma = self.job, self._device.type, self.sigmas[step]

        def forward(x: Tensor, *conditions: Tensor) -> Tensor:
            attention = torch.autocast(kind, enabled=False)(attention_for(step, x))
            with torch.autocast(kind, torch.bfloat16, enabled=kind == "cuda"):
                return self._model(x, *conditions, attention).float()

        if job.model == "toy":
            return forward(x, sigma[None])
        x = torch.cat([x] * (job.conditions // job.forwards))
        known = torch.zeros_like(x[..., :1])
        known[:, 0] = float(job.start_frame)
        flows = [forward(x, known, prompt, sigma.expand(len(x))) for prompt in self._prompt.chunk(job.forwards)]
        conditions = torch.cat(flows).chunk(job.conditions)
        return conditions[0].lerp(conditions[-1], job.guidance)

    def _with_start_frame(self, x: Tensor) -> Tensor:
        return torch.cat([self._start, x[:, 1:]], 1) if self.job.start_frame else x


def dense(step: int, x: Tensor) -> Attention:
    """PyTorch's attention, which --geforce leaves alone: all else is compared with the same dense results."""
    return sdpa_kernel(EVERY_SDPA)(toy.sdpa)


@functools.cache
def _load(model: str, device: torch.device) -> torch.nn.Module:
    return photo.load_photo(device) if model == "photo" else toy.load_toy(device)
