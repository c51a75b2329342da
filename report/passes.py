"""What is kept of one sampling pass for its report."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from statistics import fmean
from typing import NamedTuple

from ..kernels.spec.sparsity import PRESETS
from ..sampling.record import CallRecord, Route, RunRecord, Vram
from ..sampling.settings import NodeInputs
from . import advice
from .answer import Answer, counted
from .closeness import grade_of_error
from .details import details, mean_error
from .speed import SamplerFacts, Speed

MEASURE_IT = "Winnow Compare measures the clip itself."


class Cell(NamedTuple):
    """The sparse calls of one layer at one step."""

    density: float  # the mean over heads
    error: float  # the worst head's


@dataclass(frozen=True)
class PassReport:
    name: str  # the sampler's title, or else the model's name
    preset: str
    steps: int
    layers: int
    speed: Speed
    closeness: Answer
    error: float | None = None  # the mean audited error
    error_limit: float = NodeInputs.error_limit  # where the heat map changes colour
    ending: str | None = None  # of a pass that did not finish, such as "was cancelled in step 3 of 20"
    warnings: tuple[str, ...] = ()
    suggestions: tuple[str, ...] = ()
    lines: tuple[str, ...] = ()  # the details
    vram: Vram | None = None
    cells: dict[tuple[int, int], Cell | None] = field(default_factory=dict)  # by (step, layer); None where dense
    cached: bool = False  # it ran in an earlier prompt, and this one reuses its result

    @classmethod
    def of(cls, record: RunRecord, name: str, facts: SamplerFacts | None = None) -> "PassReport":
        facts = facts or SamplerFacts()
        calls: dict[tuple[int, int], list[CallRecord]] = defaultdict(list)
        for entry in record.entries:
            if entry.step is not None and entry.layer is not None:
                calls[entry.step, entry.layer].append(entry)
        speed, error = Speed.of(record, facts), mean_error(record)
        return cls(
            name,
            _preset(record.inputs),
            steps=max(record.steps, 1 + max((step for step, _ in calls), default=0)),
            layers=max(record.layers, 1 + max((layer for _, layer in calls), default=0)),
            speed=speed,
            closeness=_closeness(record, error),
            error=error,
            error_limit=_error_limit(record.inputs or NodeInputs()),
            ending=_ending(record, facts),
            warnings=tuple(advice.problems(record, facts)),
            suggestions=tuple(advice.suggestions(record, facts, speed, error)),
            lines=tuple(details(record)),
            vram=record.vram,
            cells={spot: _cell(entries) for spot, entries in calls.items()},
        )

    def title(self, number: int) -> str:
        title = f"Pass {number}: {self.name}, {self.preset}, {counted(self.steps, 'step')}"
        return title + " (cached from an earlier run)" * self.cached

    @property
    def summary(self) -> str:
        """One short sentence, without its capital."""
        if self.ending is not None:
            return f"the pass {self.ending}."
        speed, closeness = self.speed.answer().headline, self.closeness.headline
        return f"{speed[0].lower()}{speed[1:]}; the result is {closeness.lower()}."

    @property
    def log_line(self) -> str:
        return " ".join([f"Winnow: {self.summary}", *self.warnings])


def _preset(inputs: NodeInputs | None) -> str:
    if inputs is None:
        return "no Winnow Attention"
    if not inputs.sparsity:
        return f"sparsity off, {inputs.precision}"
    return f"quality {inputs.quality}" + f", {inputs.method}" * (inputs.method != NodeInputs.method)


def _error_limit(inputs: NodeInputs) -> float:
    """With the guard off, the default's limit stands in."""
    return PRESETS[inputs.quality][1] if inputs.quality in PRESETS else inputs.error_limit or NodeInputs.error_limit


def _ending(record: RunRecord, facts: SamplerFacts) -> str | None:
    if not record.stopped:
        return None
    step = max((entry.step for entry in record.entries if entry.step is not None), default=None)
    when = "before its first attention call" if step is None else f"in step {step + 1} of {record.steps}"
    return f"{'was cancelled' if facts.cancelled else 'stopped with an error'} {when}"


def _closeness(record: RunRecord, error: float | None) -> Answer:
    emphasis = ["Winnow Emphasis changed it on purpose."] * any(entry.emphasised for entry in record.entries)
    if error is not None and math.isnan(error):
        broken = "Attention held values that are not numbers, as in a black clip. Try the same seed without Winnow."
        return Answer("Closeness", "Not measured", (broken,), "warning")
    if error is not None:
        grade = grade_of_error(error)
        main = [entry for entry in record.entries if entry.token_layout is not None or entry.density is not None]
        skipped = 1 - fmean(1 if entry.density is None else entry.density for entry in main)
        sentences = [
            f"{grade.meaning} Winnow skipped {skipped:.0%} of attention.",
            f"This is a guide, from an error of {error:.2f} measured while sampling. {MEASURE_IT}",
        ]
        if record.inputs is not None and record.inputs.method == "sla":
            sentences.append("A LoRA that was distilled for sla expects this change.")
        return Answer("Closeness", grade.words, (*sentences, *emphasis), grade.tone)
    if emphasis:
        return Answer("Closeness", "Changed", tuple(emphasis))
    if record.on(Route.SPARSE):
        return Answer("Closeness", "Not measured", (MEASURE_IT,))
    if record.on(Route.DENSE):
        return Answer("Closeness", "Only rounded", (f"Nothing was skipped: attention ran in 8 bits. {MEASURE_IT}",))
    return Answer("Closeness", "Unchanged", ("Winnow left attention as it was.",))


def _cell(entries: list[CallRecord]) -> Cell | None:
    sparse = [entry for entry in entries if entry.density is not None]
    if not sparse:
        return None
    density = sum((entry.density or 0) * entry.heads for entry in sparse) / sum(entry.heads for entry in sparse)
    return Cell(density, max(entry.worst_error or 0 for entry in sparse))
