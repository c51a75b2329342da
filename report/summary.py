"""A prompt's report: what its passes gained, what that cost and what to try, and then each pass's details."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

from ..kernels.spec.sparsity import PRESETS
from .answer import Answer, Tone
from .passes import PassReport
from .speed import Speed

NO_PASSES = (
    "No sampler here used a model from Winnow Attention. Connect that node's model to the sampler, and the sampler's "
    "latent to Winnow Report."
)
LISTED_PASSES = 64  # the latest, of a loop that makes more
GIGABYTE = 2**30


@dataclass(frozen=True)
class Report:
    passes: tuple[PassReport, ...]
    prompt_id: str | None = None
    bypassed: tuple[str, ...] = ()  # the titles of Winnow Attention nodes
    without_winnow: tuple[str, ...] = ()  # the titles of samplers
    stopped: str | None = None  # how the prompt ended, as a sentence, if it was cancelled or failed

    @property
    def listed(self) -> tuple[PassReport, ...]:
        return self.passes[-LISTED_PASSES:]

    @property
    def finished(self) -> bool:
        return self.stopped is None and not any(one.ending for one in self.passes)

    @property
    def speed(self) -> Speed:
        return Speed.total([one.speed for one in self.passes])

    @property
    def answers(self) -> list[Answer]:
        if not self.passes:
            return [self._why_empty()]
        speed = self.speed.answer(len(self.passes))
        found = [self._unfinished(), self.warning, speed, self.closeness, self.what_to_try, self._memory()]
        return [answer for answer in (*found, self._notes()) if answer is not None]

    @property
    def text(self) -> str:
        passes = ([f"{one.title}: {one.summary}", *one.lines] for one in self.listed)
        return "\n\n".join(map("\n".join, [[answer.text for answer in self.answers], *passes]))

    @property
    def furthest(self) -> PassReport:
        """The pass that gives the verdict on closeness: a measured one if any, and of those the most changed."""

        def rank(one: PassReport) -> tuple[bool, bool, float, bool]:
            change = one.usage.overall_error if one.comparison is None else -one.comparison.psnr
            change = -1 if change is None else math.inf if math.isnan(change) else change
            return one.comparison is not None, one.awaits_comparison, change, one.speed.used_kernels

        return max(self.passes, key=rank)

    @property
    def closeness(self) -> Answer | None:
        if any(one.ending for one in self.passes):
            return None
        furthest = self.furthest
        answer = furthest.closeness
        alike = [one for one in self.passes if one.closeness == answer]
        if len(alike) == len(self.passes) or furthest.grade is None:
            return answer
        return replace(answer, sentences=(*answer.sentences, f"This is for {_numbers(alike)}."))

    @property
    def warning(self) -> Answer | None:
        sentences = self._by_pass(lambda one: one.warnings)
        return Answer("Warning", "", tuple(sentences), "warning") if sentences else None

    @property
    def what_to_try(self) -> Answer | None:
        # While any pass needs a closer result, no other is offered a faster quality: they may share a node.
        ruled_out = tuple(PRESETS) if any(one.grade and one.grade.tone != "good" for one in self.passes) else ()
        sentences = self._by_pass(lambda one: replace(one, tried=one.tried + ruled_out).suggestions) + self._bypassed()
        sentences += [
            f'"{title}" ran without Winnow. To speed it up too, give it a model from Winnow Attention.'
            for title in self.without_winnow
        ]
        if sentences:
            return Answer("What to try", "", tuple(sentences))
        return Answer("What to try", "", ("Nothing needs changing.",), "good") if self._all_is_well() else None

    def _all_is_well(self) -> bool:
        tones: set[Tone] = {answer.tone for one in self.passes for answer in (one.speed.answer(), one.closeness)}
        awaited = any(one.awaits_comparison or one.speed.awaits_reference for one in self.passes)
        return self.finished and not (awaited or "warning" in tones or self.warning)

    def _why_empty(self) -> Answer:
        if self.stopped:
            return Answer("This run", "Did not finish", (self.stopped, "No sampler had used Winnow yet."), "warning")
        if self.bypassed:
            return Answer("Winnow", "Bypassed", (*self._bypassed(), "This run was made without Winnow."))
        return Answer("Winnow", "Not used", (NO_PASSES,), "warning")

    def _unfinished(self) -> Answer | None:
        if self.finished:
            return None
        endings = [f"Pass {one.number} {one.ending}." for one in self.passes if one.ending] or [str(self.stopped)]
        return Answer("This run", "Did not finish", (*endings, "The figures cover only what ran."), "warning")

    def _by_pass(self, sentences_of: Callable[[PassReport], Iterable[str]]) -> list[str]:
        """Each sentence once, after the numbers of its passes unless it holds for all."""
        found: dict[str, list[PassReport]] = {}
        for one in self.passes:
            for sentence in sentences_of(one):
                found.setdefault(sentence, []).append(one)
        return [
            sentence if len(passes) == len(self.passes) else f"{_numbers(passes).capitalize()}: {sentence}"
            for sentence, passes in found.items()
        ]

    def _memory(self) -> Answer | None:
        sentences = []
        if measured := [one.vram for one in self.passes if one.vram is not None]:
            peak, winnow, total = (size / GIGABYTE for size in max(measured))
            sentences.append(
                f"Sampling peaked at about {peak:.1f} of {total:.0f} GB. Winnow's part was at most {winnow:.2f} GB."
            )
        if saved := round(max(one.saved_vram.estimate if one.saved_vram else 0 for one in self.passes) / GIGABYTE, 1):
            sentences.append(f"save_vram saved about {saved} GB, by an estimate from the model's size.")
        if whole := self._by_pass(lambda one: one.saved_vram.whole if one.saved_vram else ()):
            sentences += ["save_vram saved less than it can.", *whole]
        return Answer("VRAM", "", tuple(sentences)) if sentences else None

    def _notes(self) -> Answer | None:
        sentences = []
        if cached := [one for one in self.passes if one.cached]:
            sentences.append(f"ComfyUI reused {_numbers(cached)}, so those figures are from the run that made it.")
        if len(self.passes) > LISTED_PASSES:
            sentences.append(f"The details list only the last {LISTED_PASSES} passes.")
        return Answer("Note", "", tuple(sentences)) if sentences else None

    def _bypassed(self) -> list[str]:
        return [f'"{title}" is bypassed: select it and press Ctrl+B to turn it on.' for title in self.bypassed]


def _numbers(passes: list[PassReport]) -> str:
    *others, last = (str(one.number) for one in passes)
    return f"passes {', '.join(others)} and {last}" if others else f"pass {last}"
