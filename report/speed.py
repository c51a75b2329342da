"""How much sooner a sampler finished with Winnow: measured against the same sampler without it, or else estimated."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..sampling.record import CallRecord, Route, RunRecord
from .answer import Answer, Tone

ESTIMATE_NOISE = 1.1  # a smaller gain or loss in attention's estimated time is not called one
CLOCK_NOISE = 1.03  # nor is a smaller one between two timed samplers
NOTABLE_SECONDS = 0.5  # of loading or compiling
ON_CPU = "On a CPU, plain PyTorch stands in for Winnow's kernels: it shows the result, but not the speed of a GPU."


@dataclass(frozen=True)
class SamplerFacts:
    """What only the pipeline knows of a pass. Each has a default, for a pipeline that does not say."""

    seconds: float | None = None  # from the first step to the last, with compiling
    paced_seconds: float | None = None  # what all steps would take at the pace of those after the first
    loading_seconds: float = 0.0
    offloaded: float = 0.0  # the share of the model's weights that were not in VRAM
    capability: tuple[int, int] | None = None  # of an NVIDIA GPU
    has_float_weights: bool = False  # the model's linear layers multiply floats, not integers
    can_add_step_cache: bool = False
    has_context_windows: bool = False
    cancelled: bool = False
    in_comfyui: bool = False


class AttentionTimes(NamedTuple):
    seconds: float
    without_winnow: float

    @classmethod
    def of(cls, entries: Iterable[CallRecord]) -> "AttentionTimes":
        """Sums the calls for which both times are known. GPUs work side by side, so the busiest one counts."""
        seconds: dict[object, float] = defaultdict(float)
        without_winnow: dict[object, float] = defaultdict(float)
        for entry in entries:
            if entry.seconds is not None and entry.dense_seconds is not None:
                seconds[entry.device] += entry.seconds
                without_winnow[entry.device] += entry.dense_seconds
        return cls(max(seconds.values(), default=0.0), max(without_winnow.values(), default=0.0))

    @property
    def slower(self) -> bool:
        return self.seconds > ESTIMATE_NOISE * self.without_winnow

    @property
    def faster(self) -> bool:
        return ESTIMATE_NOISE * self.seconds < self.without_winnow


@dataclass(frozen=True)
class Speed:
    attention: AttentionTimes
    sampling: float | None  # seconds, without loading and compiling
    loading: float
    compiling: float
    used_kernels: bool
    on_cpu: bool
    has_estimate: bool  # False if the kernels ran, and the attention that they replaced could not be timed
    reference: float | None = None  # the seconds of the same sampler without Winnow, if that was timed
    awaits_reference: bool = False  # that sampler is yet to run

    @classmethod
    def of(cls, record: RunRecord, facts: SamplerFacts) -> "Speed":
        served = [entry for entry in record.entries if entry.path is not Route.PASSED_THROUGH]
        attention, compiling = AttentionTimes.of(record.entries), record.warm_up_seconds
        sampling, loading = None, facts.loading_seconds
        if facts.seconds is not None:
            late_loading = _loading_in_first_step(record, facts.seconds - compiling, facts.paced_seconds)
            sampling = max(facts.seconds - compiling - late_loading, attention.seconds)
            loading += late_loading
        timed = [entry for entry in served if entry.seconds is not None]
        has_estimate = not served or (bool(timed) and all(entry.dense_seconds is not None for entry in timed))
        on_cpu = bool(served) and not any(entry.triton for entry in served)
        return cls(attention, sampling, loading, compiling, bool(served), on_cpu, has_estimate)

    @classmethod
    def total(cls, speeds: Sequence["Speed"]) -> "Speed":
        return cls(
            AttentionTimes(*map(sum, zip(*(one.attention for one in speeds), strict=True))),
            _sum_if_known([one.sampling for one in speeds]),
            sum(one.loading for one in speeds),
            sum(one.compiling for one in speeds),
            any(one.used_kernels for one in speeds),
            any(one.on_cpu for one in speeds),
            all(one.has_estimate for one in speeds),
            _sum_if_known([one.reference for one in speeds]),
            any(one.awaits_reference for one in speeds),
        )

    @property
    def seconds(self) -> float:
        return self.attention.seconds if self.sampling is None else self.sampling

    @property
    def without_winnow(self) -> float | None:
        """The seconds that the pass takes without Winnow: the reference's, or else an estimate."""
        if self.reference is not None or self.awaits_reference or not self.has_estimate:
            return self.reference
        return self.seconds + self.attention.without_winnow - self.attention.seconds

    @property
    def speed_up(self) -> float | None:
        return self.without_winnow / self.seconds if self.without_winnow and self.seconds else None

    @property
    def slower(self) -> bool:
        if self.speed_up is None:
            return False
        return self.attention.slower if self.reference is None else self.speed_up < 1 / CLOCK_NOISE

    @property
    def faster(self) -> bool:
        if self.speed_up is None:
            return False
        return self.speed_up > CLOCK_NOISE and (self.reference is not None or self.attention.faster)

    @property
    def attention_share(self) -> float | None:
        known = self.sampling and self.has_estimate and self.attention.seconds
        return self.attention.seconds / self.seconds if known else None

    def answer(self, passes: int = 1) -> Answer:
        what = "Attention" if self.sampling is None else "Sampling" if passes == 1 else f"The {passes} passes"
        headline, rest, tone = self._verdict()
        sentences = [
            f"{what} took {duration(self.seconds)}{rest}" if self.seconds else "",
            f"Attention was {self.attention_share:.0%} of the time." if self.attention_share else "",
            self._not_counted(),
            ON_CPU * self.on_cpu,
        ]
        return Answer("Speed", headline, tuple(filter(None, sentences)), tone)

    def _verdict(self) -> tuple[str, str, Tone]:
        """The headline, the words that follow the time, and the tone. Only a measurement is ever good news."""
        if not self.used_kernels:
            return "No faster", ".", "plain"
        if self.awaits_reference:
            return "Gain measured later in this run", ".", "plain"
        if self.without_winnow is None or self.speed_up is None:
            return "Gain not measured", ". Time a run without Winnow to see it.", "plain"
        saved = self.without_winnow - self.seconds
        when = " once warmed up" * (self.compiling >= saved)
        if self.reference is not None:
            saved = _as_shown(self.reference) - _as_shown(self.seconds) or saved  # so that the three times add up
            against = f", against {duration(self.reference)} for the same sampling without Winnow."
            if self.slower:
                return f"{duration(-saved)} slower", against, "warning"
            if self.faster:
                return f"{duration(saved)} sooner{when} ({self.speed_up:.2f}x the speed)", against, "good"
            return "As fast as without Winnow", against, "plain"
        basis = "by an estimate from a sample of your usual attention"
        if self.slower:
            return "Probably slower", f". Winnow lost about {duration(_roughly(-saved))}, {basis}.", "warning"
        if not self.faster:
            return "Probably as fast as without Winnow", ".", "plain"
        ratio = round(self.speed_up, 1) if self.speed_up < 2 else math.floor(2 * self.speed_up) / 2
        headline = f"Probably {ratio:g}x the speed" if ratio > 1 else "Probably a little faster"
        return headline + when, f". Winnow saved about {duration(_roughly(saved))}, {basis}.", "plain"

    def _not_counted(self) -> str:
        extras = {"to load the model": self.loading, "to compile and warm up": self.compiling}
        parts = [f"{duration(seconds)} {why}" for why, seconds in extras.items() if seconds >= NOTABLE_SECONDS]
        return f"It took another {' and '.join(parts)}." if parts else ""


def _loading_in_first_step(record: RunRecord, seconds: float, paced_seconds: float | None) -> float:
    """ComfyUI may read the weights only as the first step uses them. A first step that is dense is no such delay."""
    if paced_seconds is None or record.steps < 2:
        return 0.0
    first = AttentionTimes.of(entry for entry in record.entries if entry.step == 0).seconds
    later = (AttentionTimes.of(record.entries).seconds - first) / (record.steps - 1)
    return max(0.0, seconds - paced_seconds - max(0.0, first - later))


def _sum_if_known(values: list[float | None]) -> float | None:
    return None if None in values else sum(filter(None, values))


def _roughly(seconds: float) -> float:
    """To one significant digit, of seconds or of minutes."""
    unit = 60 if seconds >= 100 else 1
    return unit * float(f"{seconds / unit:.1g}")


def _as_shown(seconds: float) -> float:
    return round(seconds, 0 if seconds >= 9.95 else 1 if seconds >= 0.1 else 3)


def duration(seconds: float) -> str:
    if seconds >= 119.5:
        return "{} min {} s".format(*divmod(round(seconds), 60)).removesuffix(" 0 s")
    seconds = _as_shown(seconds)
    return f"{seconds:g} s" if seconds >= 0.1 else f"{1000 * seconds:.0f} ms"
