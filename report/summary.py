"""A prompt's report: what its passes gained, what that cost and what to try, and then each pass's details."""

import math
from dataclasses import dataclass, replace

from .answer import Answer
from .passes import PassReport
from .speed import Speed

NO_PASSES = (
    "No sampler here used a model from Winnow Attention. Connect that node's model to the sampler, and the sampler's "
    "latent to Winnow Report."
)
GIGABYTE = 2**30


@dataclass(frozen=True)
class Report:
    passes: tuple[PassReport, ...]
    prompt_id: str | None = None
    omitted: int = 0  # earlier passes of the prompt that are no longer kept
    bypassed: tuple[str, ...] = ()  # the titles of Winnow Attention nodes
    without_winnow: tuple[str, ...] = ()  # the titles of samplers
    stopped: bool = False  # the prompt was cancelled, or failed

    @property
    def numbered(self) -> list[tuple[int, PassReport]]:
        return list(enumerate(self.passes, self.omitted + 1))

    @property
    def answers(self) -> list[Answer]:
        if not self.passes:
            return [self._why_empty()]
        speed = Speed.total([one.speed for one in self.passes]).answer(len(self.passes))
        closeness = None if any(one.ending for one in self.passes) else self._closeness()
        found = [self._unfinished(), speed, closeness, self._what_to_try(), self._memory(), self._notes()]
        return [answer for answer in found if answer is not None]

    @property
    def text(self) -> str:
        passes = ([f"{one.title(number)}: {one.summary}", *one.lines] for number, one in self.numbered)
        return "\n\n".join(map("\n".join, [[answer.text for answer in self.answers], *passes]))

    def _why_empty(self) -> Answer:
        if self.stopped:
            return Answer("Winnow", "Stopped early", ("The run ended before any sampler had used Winnow.",))
        if self.bypassed:
            return Answer("Winnow", "Bypassed", (*self._bypassed(), "This run was made without Winnow."))
        return Answer("Winnow", "Not used", (NO_PASSES,), "warning")

    def _unfinished(self) -> Answer | None:
        endings = [f'"{one.name}" {one.ending}.' for one in self.passes if one.ending is not None]
        if not endings and not self.stopped:
            return None
        return Answer("This run", "Did not finish", (*endings, "The figures cover only what ran."), "warning")

    def _closeness(self) -> Answer:
        """That of the pass which changed the most."""

        def change(one: PassReport) -> tuple[float, bool]:
            return -1 if one.error is None else math.inf if math.isnan(one.error) else one.error, one.speed.used_kernels

        worst = max(self.passes, key=change)
        if len(self.passes) == 1 or worst.error is None:
            return worst.closeness
        which = f'The figures are for "{worst.name}", which changed the most.'
        return replace(worst.closeness, sentences=(*worst.closeness.sentences, which))

    def _what_to_try(self) -> Answer | None:
        names: dict[str, list[str]] = {}  # of the passes, by sentence
        for one in self.passes:
            for sentence in (*one.warnings, *one.suggestions):
                names.setdefault(sentence, []).append(f'"{one.name}"')
        sentences = [
            sentence if len(passes) == len(self.passes) else f"{' and '.join(dict.fromkeys(passes))}: {sentence}"
            for sentence, passes in names.items()
        ]
        if self.bypassed:
            sentences += self._bypassed()
        sentences += [
            f'"{title}" ran without Winnow. To speed it up too, give it a model from Winnow Attention.'
            for title in self.without_winnow
        ]
        if not sentences:
            finished = not self.stopped and not any(one.ending for one in self.passes)
            return Answer("What to try", "", ("Nothing needs changing.",), "good") if finished else None
        every_pass_warns = all(one.warnings for one in self.passes)
        return Answer("What to try", "", tuple(sentences), "warning" if every_pass_warns else "plain")

    def _memory(self) -> Answer | None:
        if not (measured := [one.vram for one in self.passes if one.vram is not None]):
            return None
        peak, winnow, total = (size / GIGABYTE for size in max(measured))
        sentence = f"Sampling peaked at about {peak:.1f} of {total:.0f} GB. Winnow's part was at most {winnow:.2f} GB."
        return Answer("VRAM", "", (sentence,))

    def _notes(self) -> Answer | None:
        sentences = []
        if cached := [f'"{one.name}"' for one in self.passes if one.cached]:
            names = " and ".join(dict.fromkeys(cached))
            sentences.append(f"ComfyUI reused the result of {names}, so those figures are from the run that made it.")
        if self.omitted:
            sentences.append(f"The figures cover only the last {len(self.passes)} passes.")
        return Answer("Note", "", tuple(sentences)) if sentences else None

    def _bypassed(self) -> list[str]:
        return [f'"{title}" is bypassed: select it and press Ctrl+B to turn it on.' for title in self.bypassed]
