"""A clip's sampling steps: how many, where a second model takes over, and which are early."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Steps:
    total: int
    split: int | None = None  # the step at which a second model takes over, which has none of the first one's plans

    def __str__(self) -> str:
        return str(self.total) if self.split is None else f"{self.split}+{self.total - self.split}"


def dense_steps(steps: int, start: float | None = None) -> int:
    """How many steps come before `start`. Without one, the nearest to a fifth: 4 of 20, 1 of 6, and 1 of 4."""
    if start is None:
        return max(1, round(steps / 5))
    return sum(step / steps < start for step in range(steps))
