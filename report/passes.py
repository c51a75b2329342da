"""What is kept of a sampling pass for its report: words, and a figure for each layer and step."""

from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from ..sampling.record import CallRecord, Route, RunRecord
from .text import describe_path, measurements, warnings

NO_PASSES = (
    "Winnow did nothing: no sampler before this node used a model from Winnow Attention. Connect that node's model to "
    "the sampler, and the sampler's latent to this node."
)


class Cell(NamedTuple):
    """The sparse calls of one layer at one step."""

    density: float  # the mean
    error: float  # the worst head's


@dataclass(frozen=True)
class PassReport:
    model: str
    steps: int
    layers: int
    lines: tuple[str, ...]
    warnings: tuple[str, ...]
    cells: dict[tuple[int, int], Cell | None]  # by (step, layer); None where attention was dense, absent if none ran
    cached: bool = False  # it ran in an earlier prompt, and this one reuses its result

    @classmethod
    def of(cls, record: RunRecord, model: str) -> "PassReport":
        calls: dict[tuple[int, int], list[CallRecord]] = defaultdict(list)
        for entry in record.entries:
            if entry.step is not None and entry.layer is not None:
                calls[entry.step, entry.layer].append(entry)
        return cls(
            model,
            record.steps,
            layers=1 + max((layer for _, layer in calls), default=0),
            lines=(*(describe_path(record, path) for path in Route), *measurements(record)),
            warnings=tuple(warnings(record)),
            cells={spot: _cell(entries) for spot, entries in calls.items()},
        )

    def title(self, number: int) -> str:
        steps = f"{self.steps} step{'s' * (self.steps != 1)}"
        return f"Pass {number}: {self.model}, {steps}" + " (cached from an earlier prompt)" * self.cached


@dataclass(frozen=True)
class Report:
    passes: tuple[PassReport, ...]
    prompt_id: str | None = None
    omitted: int = 0  # earlier passes of the prompt that are no longer kept

    @property
    def numbered(self) -> list[tuple[int, PassReport]]:
        return list(enumerate(self.passes, self.omitted + 1))

    @property
    def text(self) -> str:
        parts = ["\n".join([one.title(number), *one.warnings, *one.lines]) for number, one in self.numbered]
        return "\n\n".join(parts) or NO_PASSES


def _cell(entries: list[CallRecord]) -> Cell | None:
    densities = [entry.density for entry in entries if entry.density is not None]
    return Cell(fmean(densities), max(entry.worst_error or 0 for entry in entries)) if densities else None
