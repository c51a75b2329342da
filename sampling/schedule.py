"""Where a sigma lies in a sampling pass, and whether attention may be sparse there.

Position comes from sigma, never from counting: samplers evaluate the model twice a step, between steps, or not at all.
"""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from . import causes
from .settings import Settings

# Sigmas are float32 and the bounds float64; a step that is meant to lie on a bound must not fall either side by chance.
TOLERANCE = 1e-5


class Schedule:
    def __init__(self, settings: Settings, sigmas: Sequence[float], percent_to_sigma: Callable[[float], float]) -> None:
        """`sigmas` is this pass's schedule, one longer than its steps; percents are of the model's whole range."""
        self.steps = max(1, len(sigmas) - 1)
        self._sigmas = sigmas
        self._dense_steps = settings.dense_steps
        self._highest = float(percent_to_sigma(settings.start_percent)) if settings.start_percent > 0 else math.inf
        self._lowest = float(percent_to_sigma(settings.end_percent)) if settings.end_percent < 1 else 0.0

    def step_at(self, sigma: float) -> int:
        """The step that starts at `sigma`, else the one that passes through it, else the nearest."""
        nearest = min(range(self.steps), key=lambda step: abs(self._sigmas[step] - sigma))
        if math.isclose(self._sigmas[nearest], sigma, rel_tol=TOLERANCE):
            return nearest
        spans = enumerate(pairwise(self._sigmas))
        return next((step for step, ends in spans if min(ends) <= sigma <= max(ends)), nearest)

    def why_dense(self, sigma: float) -> str | None:
        if sigma > self._highest * (1 + TOLERANCE):
            return causes.BEFORE_START
        if sigma < self._lowest * (1 - TOLERANCE):
            return causes.AFTER_END
        if self._dense_steps.includes(self.step_at(sigma), self.steps):
            return causes.IN_DENSE_STEPS
        return None
