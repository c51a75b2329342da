"""The settings that were compared with one reference, side by side."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from .compare import Comparison
from .passes import PassReport
from .speed import Speed, duration


@dataclass(frozen=True)
class Trial:
    settings: tuple[tuple[str, ...], ...]  # those of each Winnow Attention node that the clip went through
    seconds: float
    reference_seconds: float | None
    comparison: Comparison
    qualities: tuple[str, ...]

    @classmethod
    def of(cls, passes: Sequence[PassReport], comparison: Comparison) -> "Trial":
        settings = tuple(dict.fromkeys(one.settings for one in passes))
        qualities = tuple(one.usage.inputs.quality for one in passes if one.usage.inputs and one.usage.inputs.sparsity)
        reference = Speed.total([one.speed for one in passes]).reference if passes else None
        return cls(settings, sum(one.speed.seconds for one in passes), reference, comparison, qualities)

    def name(self, unsaid: Iterable[str] = ()) -> str:
        """Such as `quality draft, dense_steps 0`. The quality is always said."""
        unsaid = set(unsaid)
        names = ([first, *(other for other in others if other not in unsaid)] for first, *others in self.settings)
        return " then ".join(map(", ".join, names))


def table(trials: Sequence[Trial], current: Trial | None) -> list[dict[str, Any]]:
    """A row for the latest trial of each settings, from the least close, and one for the reference if it was timed."""
    latest = {trial.settings: trial for trial in [*trials, *filter(None, [current])] if trial.settings}
    if not latest:
        return []
    shared = set.intersection(*(set(one) for settings in latest for one in settings))
    rows = [
        {
            "settings": trial.name(shared).removeprefix("quality "),
            "time": duration(trial.seconds),
            "psnr": f"{trial.comparison.psnr:.1f} dB" if math.isfinite(trial.comparison.psnr) else "",
            "closeness": trial.comparison.answer.headline,
            "current": trial is current,
        }
        for trial in sorted(latest.values(), key=lambda trial: trial.comparison.psnr)
    ]
    if (reference := (current or trials[-1]).reference_seconds) is not None:
        rows.append({"settings": "without Winnow", "time": duration(reference)})
    return rows
