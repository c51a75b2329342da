"""Samples the toy model with each contender, and compares its clips with the dense ones."""

import itertools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from ...demo.model import DIM, HEAD_DIM, LAYERS, ToyWan, load_toy, sample
from .contenders import BASELINE, CONTENDERS, Contender
from .failures import noting_failure, require_finite
from .inputs import toy_grid
from .options import DTYPES
from .progress import say
from .results import ClipRow, ClipTable
from .stopwatch import Stopwatch


def dense_steps(steps: int) -> int:
    """The first fifth, as in the node: 4 of 20, and 1 of 6."""
    return max(1, round(steps / 5))


def measure_clips(
    contenders: Sequence[Contender], device: torch.device, dtype: str, steps: int, seeds: int
) -> ClipTable:
    sampler = _Sampler(load_toy(device), device, DTYPES[dtype], steps)
    dense, dense_milliseconds = sampler.clips(CONTENDERS[BASELINE], seeds)
    rows = [ClipRow(contender.name) for contender in contenders]
    for contender, row in zip(contenders, rows, strict=True):
        with noting_failure(contender, row, device):
            is_baseline = contender.name == BASELINE
            clips, row.milliseconds = (dense, dense_milliseconds) if is_baseline else sampler.clips(contender, seeds)
            row.psnr = statistics.fmean(map(_psnr, clips, dense))
    return ClipTable(sampler.grid, steps, dense_steps(steps), seeds, dtype, rows)


def _psnr(clip: Tensor, dense: Tensor) -> float:
    return float(-10 * (clip - dense).square().mean().log10())


class _Sampler:
    def __init__(self, model: ToyWan, device: torch.device, dtype: torch.dtype, steps: int) -> None:
        self.grid = toy_grid(device)
        self._model, self._device, self._dtype, self._steps = model, device, dtype, steps

    def clips(self, contender: Contender, seeds: int) -> tuple[list[Tensor], float]:
        """A clip for each seed, and the median time that attention took in one."""
        say(f"Sampling {self._steps} steps with {contender.title}")
        self._warm_up(contender)
        clips, times = zip(*(self._clip(contender, seed) for seed in range(seeds)), strict=True)
        return list(clips), statistics.median(times)

    def _warm_up(self, contender: Contender) -> None:
        shape = (1, math.prod(self.grid), DIM // HEAD_DIM, HEAD_DIM)
        generator = torch.Generator(self._device).manual_seed(0)
        q, k, v = (torch.randn(shape, generator=generator, device=self._device, dtype=self._dtype) for _ in "qkv")
        attend = contender.start()
        for _ in range(contender.period):
            attend(q, k, v)

    def _clip(self, contender: Contender, seed: int) -> tuple[Tensor, float]:
        dense, layers = CONTENDERS[BASELINE].start(), [contender.start() for _ in range(LAYERS)]
        calls, stopwatch = itertools.count(), Stopwatch(self._device)

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            attend = dense if next(calls) // LAYERS < dense_steps(self._steps) else layers[layer]
            inputs = [x.to(self._dtype) for x in (q, k, v)]
            # The model's autocast would turn fp16 calls into bf16, and lower a contender's float32 arithmetic.
            with torch.autocast(self._device.type, enabled=False), stopwatch.lap():
                out = attend(*inputs)
            return out.to(v.dtype)

        clip = sample(self._model, self.grid, seed, self._steps, attention)
        require_finite(clip)
        return clip, stopwatch.milliseconds()
