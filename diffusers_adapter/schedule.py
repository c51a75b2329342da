"""Counts a pipeline's steps. diffusers gives a transformer a timestep, but neither the step's number nor the total."""

from typing import Any, NamedTuple

from ..sampling.causes import Cause
from ..sampling.schedule import Schedule
from ..sampling.settings import Settings

ASSUMED_STEPS = 50  # without a scheduler: diffusers' usual default


class Position(NamedTuple):
    """Identifies a step. The noise alone cannot: Flux rounds its timesteps to 16 bits, so two steps may share one."""

    noise: float
    scheduler_index: int | None


class CountedSchedule(Schedule):
    """With a scheduler, percents count the steps that are left in it. Without, they follow the timestep."""

    def __init__(self, settings: Settings, scheduler: Any, timestep: float) -> None:
        self._settings, self.timesteps = settings, getattr(scheduler, "timesteps", None)
        self.total = None if self.timesteps is None else len(self.timesteps) - _first_index(scheduler, timestep)
        self.step, self._position = -1, Position(float("inf"), None)

    @property
    def steps(self) -> int:
        return max(self.total or ASSUMED_STEPS, self.step + 1)

    def is_continued_by(self, position: Position, scheduler: Any) -> bool:
        """Noise only falls in a run, and each run of a pipeline sets its scheduler's timesteps anew."""
        return position.noise <= self._position.noise and getattr(scheduler, "timesteps", None) is self.timesteps

    def move_to(self, position: Position) -> None:
        self.step += position != self._position
        self._position = position

    def advance(self, sigma: float) -> tuple[int, Cause | None]:
        """Call it after `move_to`, which finds the step. `sigma` is not used."""
        settings = self._settings
        percent = round(1 - self._position.noise if self.total is None else self.step / self.steps, 6)
        if max(percent, 0) < settings.start_percent:
            return self.step, Cause.BEFORE_START
        if percent > settings.end_percent:
            return self.step, Cause.AFTER_END
        return self.step, Cause.IN_DENSE_STEPS if settings.dense_steps.includes(self.step, self.steps) else None


def _first_index(scheduler: Any, timestep: float) -> int:
    """A pipeline that starts from a picture or a video leaves out the first timesteps, and may not say how many."""
    if (index := getattr(scheduler, "begin_index", None)) is not None:
        return int(index)
    return int((scheduler.timesteps.double() - timestep).abs().argmin())
