"""When a run makes new token orders."""

from collections.abc import Callable
from typing import NamedTuple

from ...sampling.plan_cache import PLAN_LIFETIME
from .jobs import Job

# Takes the forwards since the pass began, then the forwards and the sampler's steps since the last plan.
Rule = Callable[[int, int, int], bool]

RULES: dict[str, Rule] = {
    "node": lambda index, forwards, steps: forwards >= PLAN_LIFETIME,
    "once": lambda index, forwards, steps: False,
    "every 4": lambda index, forwards, steps: forwards >= 4,
    "every 4 sampler steps": lambda index, forwards, steps: steps >= 4,
    "every 8": lambda index, forwards, steps: forwards >= 8,
    "at 1, then every 4": lambda index, forwards, steps: index == 1 or forwards >= 4,
    "at 2, then every 6": lambda index, forwards, steps: index == 2 or forwards >= 6,
    "every 2": lambda index, forwards, steps: forwards >= 2,
    "every 1": lambda index, forwards, steps: True,
}


class Planning(NamedTuple):
    first: tuple[int, ...]  # steps that plan from nothing
    renewed: tuple[int, ...] = ()  # steps that plan from the last plan
    condition: int = 0  # whose tokens are ordered: 0 is the prompt, and 1 the empty prompt

    @classmethod
    def of(cls, job: Job, rule: str = "node") -> "Planning":
        first, renewed = list[int](), list[int]()
        index = forwards = planned_at = 0
        for step in (step for step in range(job.steps) if step not in job.skipped):
            if step in (0, job.second_pass):
                first.append(step)
                index, forwards, planned_at = 0, 0, step
            elif RULES[rule](index, forwards, step - planned_at):
                renewed.append(step)
                forwards, planned_at = 0, step
            index, forwards = index + 1, forwards + 1
        return cls(tuple(first), tuple(renewed))

    def from_nothing(self) -> "Planning":
        return self._replace(first=tuple(sorted(self.first + self.renewed)), renewed=())
