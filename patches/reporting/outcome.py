"""Puts a prompt's passes together with its measurements, so that every place that shows them has one verdict."""

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from ...report.answer import Answer
from ...report.compare import Comparison
from ...report.passes import PassReport
from ...report.summary import Report
from ...report.trials import Trial
from ...sampling.errors import log_and_ignore
from .prompt import CLIPS, COMPARE, PromptGraph, Workflow
from .runs import Follower, Made, Run, all_runs

OTHER_CHANGES = "The two clips differ in more than Winnow Attention. Check that they have the same seed and settings."
BOTH_HAVE_WINNOW = "Both clips were made with Winnow, so this says how far they are from each other."
NO_WINNOW = (
    "No sampler that leads to only one of these clips used Winnow. Check that Winnow Attention is not bypassed, and "
    "that its model reaches the sampler of the result."
)


@dataclass
class Outcome:
    graph: PromptGraph
    run: Run  # what the prompt made itself
    roots: Iterable[str]  # the nodes that it has reached. What they rest on and it did not make came from the cache
    workflow: Workflow = field(default_factory=Workflow)
    running: bool = False
    stopped: str | None = None

    @classmethod
    def so_far(cls, follower: Follower) -> "Outcome":
        return cls(follower.graph, follower.run, set(follower.reached), follower.run.workflow or Workflow(), True)

    @functools.cached_property
    def made(self) -> dict[str | None, Made]:
        """By node id: first what came from the cache, and then the prompt's own, each in the order of its making."""
        own = dict(self.run.made)
        nodes: dict[str | None, str] = {}
        with log_and_ignore("find the cached nodes"):
            nodes = {self.graph.signature(node_id): node_id for node_id in self._needed}
        cached: dict[str | None, Made] = {
            nodes[signature]: replace(made, passes=tuple(replace(one, cached=True) for one in made.passes))
            for run in self._earlier_runs
            for signature, made in run.made.items()
            if signature in nodes and signature not in own and not any(one.ending for one in made.passes)
        }
        return {**cached, **{made.node_id: made for made in own.values()}}

    @functools.cached_property
    def report(self) -> Report:
        without_winnow: tuple[str, ...] = ()
        with log_and_ignore("find the samplers without Winnow"):
            without_winnow = tuple(map(self.graph.title, self.graph.samplers_without_winnow(self._needed)))
        passes = tuple(one for _, one in self._passes)
        return Report(passes, self.run.prompt_id, self.workflow.bypassed, without_winnow, self.stopped)

    def measured(self, sampler: str | None, one: PassReport) -> PassReport:
        """The pass with its sampler's title, its twin's time and its clip's comparison, as far as they are known."""
        if sampler is not None:
            with log_and_ignore("find a pass's measurements"):
                one = replace(one, name=self.graph.title(sampler))
                one = one if one.ending else self._with_comparison(sampler, self._with_reference(sampler, one))
        return one

    def trial_of(self, compare: str | None, comparison: Comparison) -> Trial:
        if all(self._passes_by_side(compare)):
            comparison = replace(comparison, caveat=BOTH_HAVE_WINNOW)
        elif compare and comparison.grade and comparison.grade.tone != "good":
            clips = map(self.graph.nodes[compare]["inputs"].get, CLIPS)
            comparison = replace(comparison, caveat=None if self.graph.differ_only_by_winnow(*clips) else OTHER_CHANGES)
        return Trial.of(self._passes_compared_by(compare), comparison)

    def verdict_of(self, compare: str | None, trial: Trial) -> list[Answer]:
        """What a Winnow Compare node says. Its advice is the report's, for the passes that it measured."""
        answer, report = trial.comparison.answer, Report(tuple(self._passes_compared_by(compare)))
        if not report.passes:
            return [answer, Answer("What to try", "", (NO_WINNOW,))]
        answer = replace(answer, sentences=(f"Measured with {trial.name()}.", *answer.sentences))
        return [answer, *filter(None, [report.warning, report.what_to_try])]

    def trials_like(self, trial: Trial) -> list[Trial]:
        """This workflow's trials so far that have the same reference."""
        runs = [run for run in (*self._earlier_runs, self.run) if run.workflow and run.workflow.id == self.workflow.id]
        trials = (made.trial for run in runs for made in list(run.made.values()) if made.trial)
        return [one for one in trials if one.settings and one.comparison.reference == trial.comparison.reference]

    @functools.cached_property
    def _needed(self) -> list[str]:
        return sorted(self.graph.needed_by(self.roots))

    @functools.cached_property
    def _earlier_runs(self) -> list[Run]:
        return [run for run in all_runs() if run.started <= self.run.started and run is not self.run]

    @functools.cached_property
    def _passes(self) -> list[tuple[str | None, PassReport]]:
        passes = ((node_id, one) for node_id, made in self.made.items() for one in made.passes)
        return [(node_id, replace(self.measured(node_id, one), number=n)) for n, (node_id, one) in enumerate(passes, 1)]

    def _passes_compared_by(self, compare: str | None) -> list[PassReport]:
        """The passes that went into only one of the two clips: the result's, or else the reference's."""
        reference, result = self._passes_by_side(compare)
        return result or reference

    def _passes_by_side(self, compare: str | None) -> list[list[PassReport]]:
        sides = self.graph.sides_of(compare) if compare else (set(), set())
        return [[one for node_id, one in self._passes if node_id in side and one.usage.inputs] for side in sides]

    def _with_reference(self, sampler: str, one: PassReport) -> PassReport:
        if len(self.made[sampler].passes) > 1 or (twin := self.graph.twin_of(sampler)) is None:
            return one
        seconds = self._seconds_of(twin)
        awaited = self.running and seconds is None and twin not in self._needed and one.usage.steps > 1
        return replace(one, speed=replace(one.speed, reference=seconds, awaits_reference=awaited))

    def _with_comparison(self, sampler: str, one: PassReport) -> PassReport:
        compares = [node_id for node_id in self.graph.of_type(COMPARE) if self._measures(node_id, sampler)]
        for compare in compares:
            if (trial := self.made.get(compare, Made()).trial) is not None:
                tried = tuple(quality for other in self.trials_like(trial) for quality in other.qualities)
                return replace(one, comparison=trial.comparison, tried=tried)
        return replace(one, awaits_comparison=self.running and bool(compares))

    def _measures(self, compare: str, sampler: str) -> bool:
        reference, result = self.graph.sides_of(compare)
        has_winnow = any(self.graph.is_sampler(node_id) and self.graph.has_winnow(node_id) for node_id in result)
        return sampler in result or (sampler in reference and not has_winnow)

    def _seconds_of(self, sampler: str) -> float | None:
        signature = self.graph.signature(sampler)
        timed = (run.made.get(signature) for run in (self.run, *reversed(self._earlier_runs)))
        return next((made.seconds for made in timed if made is not None), None)
