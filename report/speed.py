"""How much sooner a sampler finished with Winnow."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sampling.record import CallRecord, Route, RunRecord
from .answer import Answer, Tone

NOISE = 1.1  # the time without Winnow is an estimate, so a smaller gain or loss is not called one
NOTABLE_SECONDS = 0.5  # of loading or compiling


@dataclass(frozen=True)
class SamplerFacts:
    """What only the pipeline knows of a pass. Each has a default, for a pipeline that does not say."""

    seconds: float | None = None  # from the first step to the last, with compiling
    loading_seconds: float = 0.0
    offloaded: float = 0.0  # the share of the model's weights that were not in VRAM
    has_context_windows: bool = False
    cancelled: bool = False


class AttentionTimes(NamedTuple):
    seconds: float
    without_winnow: float

    @classmethod
    def of(cls, entries: Iterable[CallRecord]) -> "AttentionTimes":
        """Of the calls for which both are known. GPUs work side by side, so the busiest one counts."""
        seconds: dict[object, float] = defaultdict(float)
        without_winnow: dict[object, float] = defaultdict(float)
        for entry in entries:
            if entry.seconds is not None and entry.dense_seconds is not None:
                seconds[entry.device] += entry.seconds
                without_winnow[entry.device] += entry.dense_seconds
        return cls(max(seconds.values(), default=0.0), max(without_winnow.values(), default=0.0))

    @property
    def slower(self) -> bool:
        return self.seconds > NOISE * self.without_winnow

    @property
    def faster(self) -> bool:
        return NOISE * self.seconds < self.without_winnow


@dataclass(frozen=True)
class Speed:
    attention: AttentionTimes
    sampling: float | None  # seconds, without loading and compiling
    loading: float
    compiling: float
    used_kernels: bool
    measured: bool  # False if the kernels ran, and the attention that they replaced could not be timed

    @classmethod
    def of(cls, record: RunRecord, facts: SamplerFacts) -> "Speed":
        served = [entry for entry in record.entries if entry.path is not Route.PASSED_THROUGH]
        attention, compiling = AttentionTimes.of(record.entries), record.warm_up_seconds
        sampling = None if facts.seconds is None else max(facts.seconds - compiling, attention.seconds)
        timed = [entry for entry in served if entry.seconds is not None]
        measured = not served or (bool(timed) and all(entry.dense_seconds is not None for entry in timed))
        return cls(attention, sampling, facts.loading_seconds, compiling, bool(served), measured)

    @classmethod
    def total(cls, speeds: Sequence["Speed"]) -> "Speed":
        samplings = [one.sampling for one in speeds if one.sampling is not None]
        return cls(
            AttentionTimes(*map(sum, zip(*(one.attention for one in speeds), strict=True))),
            sum(samplings) if len(samplings) == len(speeds) else None,
            sum(one.loading for one in speeds),
            sum(one.compiling for one in speeds),
            any(one.used_kernels for one in speeds),
            all(one.measured for one in speeds),
        )

    @property
    def saved(self) -> float:
        return self.attention.without_winnow - self.attention.seconds

    @property
    def share_without_winnow(self) -> float | None:
        """Attention's share of the sampling time, as it would have been."""
        if not (self.sampling and self.measured and self.attention.without_winnow):
            return None
        return self.attention.without_winnow / (self.sampling + self.saved)

    def answer(self, passes: int = 1) -> Answer:
        seconds = self.attention.seconds if self.sampling is None else self.sampling
        what = "Attention" if self.sampling is None else "Sampling" if passes == 1 else f"The {passes} passes"
        took = f"{what} took {duration(seconds)}"
        share = self.share_without_winnow
        tone: Tone = "plain"
        if not self.used_kernels:
            headline = "No faster"
            sentences = [f"{took}." if seconds else "", f"Attention was {share:.0%} of that." if share else ""]
        elif not self.measured:
            headline, sentences = "Gain not measured", [f"{took}. Bypass Winnow Attention to time a run without it."]
        else:
            headline, tone = self._headline(seconds)
            sentences = [f"{took}, against about {duration(seconds + self.saved)} without Winnow."]
            if share:
                now = self.attention.seconds / seconds
                sentences.append(f"Attention was {now:.0%} of that time, and would have been {share:.0%}.")
        return Answer("Speed", headline, tuple(filter(None, [*sentences, self._not_counted()])), tone)

    def _headline(self, seconds: float) -> tuple[str, Tone]:
        if self.attention.slower:
            return f"About {duration(-self.saved)} slower", "warning"
        if not self.attention.faster:
            return "About as fast as without Winnow", "plain"
        when = " once warmed up" * (self.compiling >= self.saved)
        return f"About {duration(self.saved)} sooner{when} ({1 + self.saved / seconds:.2f}x the speed)", "good"

    def _not_counted(self) -> str:
        extras = {"to load the model": self.loading, "to compile and warm up": self.compiling}
        parts = [f"{duration(seconds)} {why}" for why, seconds in extras.items() if seconds >= NOTABLE_SECONDS]
        return f"It took another {' and '.join(parts)}." if parts else ""


def duration(seconds: float) -> str:
    if seconds >= 119.5:
        return "{} min {} s".format(*divmod(round(seconds), 60))
    if seconds >= 0.1:
        return f"{seconds:.{0 if seconds >= 9.95 else 1}f} s"
    return f"{1000 * seconds:.0f} ms"
