"""Which step of a sampling pass a forward belongs to, and whether attention may be sparse there."""

import math
import threading
from collections.abc import Callable, Sequence
from itertools import groupby, pairwise

from .causes import Cause
from .settings import Settings

# Sigmas are float32 and the bounds float64; a step that is meant to lie on a bound must not fall either side by chance.
TOLERANCE = 1e-5
ASSUMED_STEPS = 50  # for a pass of unknown length: diffusers' usual default


class StepSchedule:
    """For a caller that knows the step's number, and sets `step` before each forward.

    Percents count the steps. If their `total` is not known, percents follow sigma, which falls from 1 to 0.
    """

    def __init__(self, settings: Settings, total: int | None) -> None:
        self._settings, self.total, self.step = settings, total, 0

    @property
    def steps(self) -> int:
        """Without a total, the end always lies ahead, so that no step is taken for the last."""
        return self.total or self.step + ASSUMED_STEPS

    def advance(self, sigma: float) -> tuple[int, Cause | None]:
        """Returns the step, and why it must be dense, if it must."""
        settings, step = self._settings, self.step
        percent = round(max(0, 1 - sigma) if self.total is None else step / self.total, 6)
        if percent < round(settings.start_percent, 6):
            return step, Cause.BEFORE_START
        if percent > round(settings.end_percent, 6):
            return step, Cause.AFTER_END
        return step, Cause.IN_DENSE_STEPS if settings.dense_steps.includes(step, self.steps) else None


class Schedule:
    """Finds the step from sigma, since samplers evaluate the model twice a step, between steps, or not at all.

    Only the steps that run are counted: a sampler may start part of the way through the sigmas that it was given.
    """

    def __init__(self, settings: Settings, sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> None:
        """`sigmas` is this pass's schedule, one longer than its steps; percents are of the model's whole range."""
        self._given = _without_padding(sigmas)
        self._steps = _steps_of(self._given)
        self._dense_steps = settings.dense_steps
        self._highest = float(percent_to_sigma(settings.start_percent)) if settings.start_percent > 0 else math.inf
        self._lowest = float(percent_to_sigma(settings.end_percent)) if settings.end_percent < 1 else 0.0
        self._first_sigma: float | None = None
        self._has_moved = False
        self._lock = threading.Lock()
        self.step = 0  # the latest step that ran

    @property
    def steps(self) -> int:
        return len(self._steps)

    def advance(self, sigma: float) -> tuple[int, Cause | None]:
        """The model is being evaluated at `sigma`. Returns the step, and why it must be dense, if it must."""
        with self._lock:
            self._follow_sampler(sigma)
            self.step = step = self._step_at(sigma)
        if sigma > self._highest * (1 + TOLERANCE):
            return step, Cause.BEFORE_START
        if sigma < self._lowest * (1 - TOLERANCE):
            return step, Cause.AFTER_END
        return step, Cause.IN_DENSE_STEPS if self._dense_steps.includes(step, self.steps) else None

    def _follow_sampler(self, sigma: float) -> None:
        """The first sigma shows where the sampler starts, and the second whether it has flipped the schedule."""
        if self._first_sigma is None:
            self._first_sigma, first = sigma, self._step_at(sigma)
            start, stop = self._steps[first]
            if first and abs(sigma - stop) < abs(sigma - start) and stop == self._given[-1]:
                self._steps, self._has_moved = _steps_of(self._given[::-1]), True
            else:
                self._steps = self._steps[first:]
        elif not self._has_moved and sigma != self._first_sigma:
            self._has_moved = True
            skipped = self._given[: self._given.index(self._steps[0][0]) + 1]
            if len(skipped) > 1 and _same(sigma, skipped[-2]) and not _same(sigma, self._steps[0][1]):
                self._steps = _steps_of(skipped[::-1])

    def _step_at(self, sigma: float) -> int:
        """The step that starts at `sigma`, else the one that passes through it, else the nearest.

        A schedule that restarts visits a sigma twice, so the search begins at the latest step.
        """
        steps = self._steps
        order = [*range(self.step, len(steps)), *range(self.step)]
        starting = [step for step in order if _same(steps[step][0], sigma)]
        passing = [step for step in order if min(steps[step]) <= sigma <= max(steps[step])]
        return (starting or passing or [min(order, key=lambda step: abs(steps[step][0] - sigma))])[0]


def _without_padding(sigmas: Sequence[float]) -> list[float]:
    """RES4LYF puts a zero at each end, so that ComfyUI adds no noise, and its sampler drops them again."""
    if len(sigmas) > 3 and sigmas[0] == 0 == sigmas[-1]:
        sigmas = sigmas[:-1]
    distinct = [sigma for sigma, _ in groupby(sigmas)]
    return distinct[1:] if len(distinct) > 2 and distinct[0] == 0 and distinct[1] > distinct[2] else distinct


def _steps_of(sigmas: Sequence[float]) -> list[tuple[float, float]]:
    """Each step's first and last sigma. A jump back up from zero only adds noise."""
    steps = [ends for index, ends in enumerate(pairwise(sigmas)) if ends[0] or not index]
    return steps or [(sigma, sigma) for sigma in sigmas or [0.0]]


def _same(a: float, b: float) -> bool:
    return math.isclose(a, b, rel_tol=TOLERANCE)
