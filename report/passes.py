"""What is kept of one sampling pass, and its verdict: a measurement where there is one, and else an estimate."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy

from ..sampling.record import CallRecord, Route, RunRecord, SavedVram, Vram
from ..sampling.settings import NodeInputs, ignored_inputs
from .advice import Advice, advise
from .answer import Answer, counted
from .closeness import Grade, grade_of_error
from .compare import Comparison
from .details import details
from .speed import ON_CPU, SamplerFacts, Speed
from .usage import Usage

# A cell's density stands for one of these where its layer made no sparse call in that step.
NOT_RUN, DENSE = -2.0, -1.0


@dataclass(frozen=True, eq=False)
class PassReport:
    name: str  # the sampler's title, or else the model's name
    usage: Usage
    speed: Speed
    cells: numpy.ndarray  # (layers, steps, 2): the mean density of the sparse calls, and their worst head's error
    ending: str | None = None  # of a pass that did not finish, such as "was cancelled in step 3 of 20"
    lines: tuple[str, ...] = ()  # the details
    vram: Vram | None = None
    saved_vram: SavedVram | None = None

    # The rest depends on the prompt that the pass is part of.
    number: int = 1
    cached: bool = False  # it ran in an earlier prompt, and this one reuses its result
    comparison: Comparison | None = None  # of the clip that it went into
    awaits_comparison: bool = False
    tried: tuple[str, ...] = ()  # the qualities that were compared with the same reference

    @classmethod
    def of(cls, record: RunRecord, name: str, facts: SamplerFacts | None = None) -> "PassReport":
        facts = facts or SamplerFacts()
        usage, speed = Usage.of(record, facts), Speed.of(record, facts)
        ending, lines = _ending(record, facts), tuple(details(record))
        return cls(name, usage, speed, _cells(record), ending, lines, record.vram, record.saved_vram)

    @property
    def settings(self) -> tuple[str, ...]:
        """The quality, and then each other input that has an effect and is not at its default."""
        if (inputs := self.usage.inputs) is None:
            return ("no Winnow Attention",)
        unsaid = {"sparsity", "quality", *ignored_inputs(vars(inputs))}
        said = ((name, value) for name, value in vars(inputs).items() if name not in unsaid)
        changed = ((name, value) for name, value in said if value != getattr(NodeInputs, name))
        first = f"quality {inputs.quality}" if inputs.sparsity else "sparsity off"
        return first, *(f"{name} {'off' if value is False else value}" for name, value in changed)

    @property
    def title(self) -> str:
        method = [setting for setting in self.settings if setting.startswith("method ")]
        precisions = " and ".join(self.usage.precisions)
        parts = [self.name, self.settings[0], *method, precisions, counted(self.cells.shape[1], "step")]
        return f"Pass {self.number}: {', '.join(filter(None, parts))}" + " (cached from an earlier run)" * self.cached

    @property
    def error_limit(self) -> float:
        """Where the heat map changes colour. With the guard off, the default's limit stands in."""
        return (self.usage.inputs or NodeInputs()).density_and_limit[1] or NodeInputs.error_limit

    @property
    def grade(self) -> Grade | None:
        if self.comparison is not None:
            return self.comparison.grade
        error = self.usage.overall_error
        return None if self.awaits_comparison or error is None or math.isnan(error) else grade_of_error(error)

    @property
    def closeness(self) -> Answer:
        usage = self.usage
        if self.comparison is not None:
            return self.comparison.answer
        if self.awaits_comparison:
            return Answer("Closeness", "Measured later in this run", ("Winnow Compare gives the verdict.",))
        emphasis = ("Winnow Emphasis changed it on purpose.",) * usage.emphasised
        measure_it = ("Winnow Compare measures the clip itself.",) * usage.facts.in_comfyui
        if (grade := self.grade) is not None:
            basis = f"This is an estimate, from the error in a sample of attention. Winnow skipped {usage.skipped:.0%}."
            tone = "plain" if grade.tone == "good" else grade.tone
            return Answer("Closeness", f"Probably {grade.words.lower()}", (basis, *measure_it, *emphasis), tone)
        if usage.error is not None:
            broken = "Attention held values that are not numbers, as in a black clip. Try the same seed without Winnow."
            return Answer("Closeness", "Not measured", (broken,), "warning")
        if emphasis:
            return Answer("Closeness", "Changed", emphasis)
        if usage.calls[Route.SPARSE]:
            return Answer("Closeness", "Not measured", measure_it)
        if usage.calls[Route.DENSE]:
            return Answer("Closeness", "Only rounded", ("Nothing was skipped: attention ran in 8 bits.", *measure_it))
        return Answer("Closeness", "Unchanged", ("Winnow left attention as it was.",))

    @property
    def advice(self) -> list[Advice]:
        return advise(self.usage, self.speed, self.grade, self.tried)

    @property
    def warnings(self) -> tuple[str, ...]:
        return tuple(advice.text for advice in self.advice if advice.is_warning)

    @property
    def suggestions(self) -> tuple[str, ...]:
        return tuple(advice.text for advice in self.advice if not advice.is_warning)

    @property
    def summary(self) -> str:
        """One short sentence, without its capital."""
        if self.ending is not None:
            return f"the pass {self.ending}."
        speed, closeness = self.speed.answer().headline, self.closeness.headline
        return f"{speed[0].lower()}{speed[1:]}; the result is {closeness.lower()}."

    @property
    def log_line(self) -> str:
        why_slower = (ON_CPU,) if self.speed.on_cpu else self.suggestions
        return " ".join([f"Winnow: {self.summary}", *self.warnings, *why_slower * self.speed.slower])


def _ending(record: RunRecord, facts: SamplerFacts) -> str | None:
    if not record.stopped:
        return None
    step = max((entry.step for entry in record.entries if entry.step is not None), default=None)
    when = "before its first attention call" if step is None else f"in step {step + 1} of {record.steps}"
    return f"{'was cancelled' if facts.cancelled else 'stopped with an error'} {when}"


def _cells(record: RunRecord) -> numpy.ndarray:
    calls: dict[tuple[int, int], list[CallRecord]] = defaultdict(list)
    for entry in record.entries:
        if entry.step is not None and entry.layer is not None:
            calls[entry.layer, entry.step].append(entry)
    layers = max(record.layers, 1 + max((layer for layer, _ in calls), default=0))
    steps = max(record.steps, 1 + max((step for _, step in calls), default=0))
    cells = numpy.full((layers, steps, 2), NOT_RUN, numpy.float32)
    for spot, entries in calls.items():
        cells[spot] = DENSE
        if sparse := [entry for entry in entries if entry.density is not None]:
            density = sum((entry.density or 0) * entry.heads for entry in sparse) / sum(entry.heads for entry in sparse)
            cells[spot] = density, numpy.max([entry.worst_error or 0 for entry in sparse])
    return cells
