"""When a run makes new token orders."""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple

from ...sampling.plan_cache import plan_lifetime
from .jobs import Job


class Moment(NamedTuple):
    """A forward that could plan again."""

    forward: int  # forwards since its pass began
    age: int  # forwards since the last plan
    step: int  # of its pass, as are the next two
    made_at: int
    steps: int


RULES: dict[str, Callable[[Moment], bool]] = {
    "node": lambda now: now.age >= plan_lifetime(now.steps),
    "once": lambda now: False,
    "every 4": lambda now: now.age >= 4,
    "every 4 sampler steps": lambda now: now.step - now.made_at >= 4,
    "every 8": lambda now: now.age >= 8,
    "at 1, then every 4": lambda now: now.forward == 1 or now.age >= 4,
    "at 2, then every 6": lambda now: now.forward == 2 or now.age >= 6,
    "every 2": lambda now: now.age >= 2,
    "every 1": lambda now: True,
}


class Planning(NamedTuple):
    first: tuple[int, ...]  # steps that plan from nothing
    renewed: tuple[int, ...] = ()  # steps that plan from the last plan
    on_prompt: bool = False  # The node plans on the empty prompt instead, which ComfyUI evaluates first.

    @classmethod
    def of(cls, job: Job, rule: str = "node") -> "Planning":
        first, renewed = (0,) if job.second_pass is None else (0, job.second_pass), []
        for start, stop in pairwise((*first, job.steps)):
            forwards, planned = [step for step in range(stop - start) if start + step not in job.skipped], 0
            for index, step in enumerate(forwards[1:], 1):
                if RULES[rule](Moment(index, index - planned, step, forwards[planned], stop - start)):
                    renewed.append(start + step)
                    planned = index
        return cls(first, tuple(renewed))

    def from_nothing(self) -> "Planning":
        return self._replace(first=tuple(sorted(self.first + self.renewed)), renewed=())
