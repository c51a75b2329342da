"""What a pass's record comes to: the few facts that its advice and its figures need, without the calls."""

from collections import Counter
from dataclasses import dataclass
from statistics import fmean

from ..sampling.causes import Cause, Reason
from ..sampling.record import CallRecord, Route, RunRecord
from ..sampling.settings import NodeInputs
from .answer import counted
from .details import mean_error
from .speed import AttentionTimes, SamplerFacts


@dataclass(frozen=True)
class Usage:
    inputs: NodeInputs | None
    facts: SamplerFacts
    steps: int
    calls: Counter[Route]
    causes: frozenset[Cause | None]  # why calls were dense; None stands for those that were due to be sparse
    precisions: tuple[str, ...]  # the modes that the kernels ran in
    tokens: int  # of the longest call of the main attention
    has_grid: bool
    sparse_steps: frozenset[int | None]
    sparse_share: float  # of the calls of the main attention
    density: float | None  # the mean over the sparse calls
    error: float | None  # the mean audited error of the sparse calls
    slower: frozenset[Route]  # the routes whose calls took longer than the attention that they replaced
    emphasised: bool
    mistakes: tuple[str, ...]  # in the inputs
    fallbacks: tuple[str, ...]  # whatever else did not run as it was asked to
    for_speed: bool
    stopped: bool
    taken_over: bool  # another patch kept attention from Winnow, and one of the fallbacks says which

    @classmethod
    def of(cls, record: RunRecord, facts: SamplerFacts) -> "Usage":
        entries, sparse = record.entries, record.on(Route.SPARSE)
        main = [entry for entry in entries if entry.token_layout is not None or entry.path is Route.SPARSE]
        densities = [entry.density for entry in sparse if entry.density is not None]
        mistakes = tuple(note for note in record.notes if note.partition(" ")[0] in vars(NodeInputs()))
        return cls(
            record.inputs,
            facts,
            record.steps,
            calls=Counter(entry.path for entry in entries),
            causes=frozenset(entry.why_dense for entry in entries),
            precisions=tuple(dict.fromkeys(entry.precision for entry in entries if entry.precision)),
            tokens=max((entry.tokens for entry in main), default=0),
            has_grid=any(entry.token_layout and entry.token_layout.grid for entry in sparse),
            sparse_steps=frozenset(entry.step for entry in sparse),
            sparse_share=len(sparse) / max(1, len(main)),
            density=fmean(densities) if densities else None,
            error=mean_error(record),
            slower=frozenset(route for route in Route if AttentionTimes.of(record.on(route)).slower),
            emphasised=any(entry.emphasised for entry in entries),
            mistakes=mistakes,
            fallbacks=(*_refusals(entries), *(note for note in record.notes if note not in mistakes)),
            for_speed=record.for_speed,
            stopped=record.stopped,
            taken_over=record.winner is not None,
        )

    @property
    def skipped(self) -> float:
        """The share of the main attention that was not computed."""
        return 0.0 if self.density is None else self.sparse_share * (1 - self.density)

    @property
    def overall_error(self) -> float | None:
        """The audited error with the dense calls counted as exact. The calls' errors add up in squares."""
        return None if self.error is None else self.error * self.sparse_share**0.5


def _refusals(entries: list[CallRecord]) -> list[str]:
    """The calls that were due to be sparse and were passed through, and any that a kernel failed on."""
    reasons = Counter(
        " ".join(str(entry.detail or entry.reason).split()).rstrip(".")
        for entry in entries
        if entry.path is Route.PASSED_THROUGH and entry.reason is not Reason.CANCELLED
        if entry.why_dense is None or entry.reason is Reason.KERNEL_FAILED
    )
    return [f"{counted(count, 'attention call')} ran without Winnow: {why}." for why, count in reasons.items()]
