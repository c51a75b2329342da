"""Samples the toy model with each contender, and compares its clips with the dense ones."""

import itertools
import math
import statistics
from collections.abc import Sequence

import torch
from torch import Tensor

from ...demo.model import DIM, HEAD_DIM, LAYERS, load_toy, sample_batch
from ..progress import say
from .contenders import BASELINE, CONTENDERS, DEFAULT_PRESET, Contender, preset
from .failures import noting_failure, require_finite
from .inputs import DTYPES, toy_grid
from .kept_plan import KeptPlan
from .results import ClipRow, ClipTable
from .rivals import Attend
from .schedule import Steps
from .stopwatch import Stopwatch


class ClipBench:
    """All the seeds are one batch: a single clip has two heads, and would time Python in place of the GPU."""

    def __init__(self, device: torch.device, dtype: str, seeds: int) -> None:
        self._device, self._dtype, self._seeds = device, dtype, seeds
        self._model, self._grid = load_toy(device), toy_grid(device)
        self._warm: set[str] = set()
        self._dense: dict[int, tuple[Tensor, float]] = {}  # by the number of steps

    def measure(
        self, contenders: Sequence[Contender], steps: Steps, dense_steps: int, early_limits: Sequence[float] = ()
    ) -> ClipTable:
        """A row for each contender, and for the default preset one more for each of `early_limits`."""
        if steps.total not in self._dense:
            self._dense[steps.total] = self._sample(CONTENDERS[BASELINE], steps, dense_steps=0)
        dense = self._dense[steps.total]
        rows = []
        for contender in contenders:
            limits = early_limits if contender.name == DEFAULT_PRESET and dense_steps else ()
            for limit in (None, *limits):
                rows.append(row := ClipRow(contender.name, early_limit=limit))
                with noting_failure(contender, row, self._device):
                    is_baseline = contender.name == BASELINE
                    clips, row.milliseconds = (
                        dense if is_baseline else self._sample(contender, steps, dense_steps, limit)
                    )
                    row.psnr_by_seed = (-10 * (clips - dense[0]).square().flatten(1).mean(1).log10()).tolist()
                    row.psnr = statistics.fmean(row.psnr_by_seed)
        return ClipTable(self._grid, steps.total, dense_steps, self._seeds, self._dtype, rows, steps.split)

    def _sample(
        self, contender: Contender, steps: Steps, dense_steps: int, early_limit: float | None = None
    ) -> tuple[Tensor, float]:
        """The clips, and attention's time for each of them."""
        say(f"Sampling {steps} steps with {contender.title}")
        early = CONTENDERS[contender.dense_steps_on]
        self._warm_up(contender)
        self._warm_up(early)
        dense, calls, stopwatch = early.start(), itertools.count(), Stopwatch(self._device)
        layers: dict[int, Attend] = {}

        def start(step: int) -> Attend:
            if early_limit is None:
                return contender.start()
            return KeptPlan(preset(contender.name), dense_steps - step, early_limit)

        def attention(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
            step = next(calls) // LAYERS
            if step in (0, steps.split):
                layers[layer] = start(step)
            attend = dense if step < dense_steps and early_limit is None else layers[layer]
            inputs = [x.to(DTYPES[self._dtype]) for x in (q, k, v)]
            # The model's autocast would turn fp16 calls into bf16, and lower a contender's float32 arithmetic.
            with torch.autocast(self._device.type, enabled=False), stopwatch.lap():
                out = attend(*inputs)
            return out.to(v.dtype)

        clips = sample_batch(self._model, self._grid, range(self._seeds), steps.total, attention)
        require_finite(clips)
        return clips, stopwatch.milliseconds() / self._seeds

    def _warm_up(self, contender: Contender) -> None:
        if contender.name in self._warm:
            return
        shape = (3, self._seeds, math.prod(self._grid), DIM // HEAD_DIM, HEAD_DIM)
        generator = torch.Generator(self._device).manual_seed(0)
        q, k, v = torch.randn(shape, generator=generator, device=self._device, dtype=DTYPES[self._dtype])
        attend = contender.start()
        for _ in range(contender.period):
            attend(q, k, v)
        self._warm.add(contender.name)
