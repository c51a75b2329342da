"""The project's goals as ratios within one run, set for an H100 or H200. To add one, add a line to TARGETS."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

from .contenders import BASELINE, CONTENDERS
from .inputs import REFERENCE
from .results import CallTable, ClipTable, OverheadTable, Table
from .schedule import dense_steps

CLIP_STEPS = 20


def is_judged(table: ClipTable) -> bool:
    """Clips are judged at 20 steps on one model, with the default start."""
    return (table.steps, table.split, table.dense_steps) == (CLIP_STEPS, None, dense_steps(CLIP_STEPS))


class NotMeasured(Exception):
    """A figure that a target needs is not among the results."""


class Figures:
    """The results of one dtype. A call's figures are those of the reference input, unless the name says otherwise."""

    def __init__(self, tables: Sequence[Table]) -> None:
        calls = [(table.input, row) for table in tables if isinstance(table, CallTable) for row in table.rows]
        self._reference = [row for name, row in calls if name == REFERENCE]
        self._gaussian = [row for name, row in calls if name != REFERENCE]
        clips = (table for table in tables if isinstance(table, ClipTable) and is_judged(table))
        self._clips = [row for table in clips for row in table.rows if row.early_limit is None]
        self._overheads = [row for table in tables if isinstance(table, OverheadTable) for row in table.rows]

    def time(self, name: str) -> float:
        return _highest([row.milliseconds for row in self._reference if row.name == name])

    def error(self, name: str) -> float:
        return _highest([row.error for row in self._reference if row.name == name])

    def gaussian_error(self, name: str) -> float:
        return _highest([row.error for row in self._gaussian if row.name == name])

    def psnr(self, name: str) -> float:
        return _highest([row.psnr for row in self._clips if row.name == name])

    def our_extra_memory(self) -> float:
        return _highest([row.extra_memory for row in self._reference if CONTENDERS[row.name].ours])

    def overhead(self) -> float:
        return _highest([row.added_microseconds for row in self._overheads])


def _highest(values: list[float | None]) -> float:
    if measured := [value for value in values if value is not None]:
        return max(measured)
    raise NotMeasured


@dataclass(frozen=True)
class Measure:
    title: str
    read: Callable[[Figures], float]


def _title(name: str) -> str:
    return CONTENDERS[name].title


def _time_over(name: str, rival: str) -> Measure:
    return Measure(f"{_title(name)}: time over that of {_title(rival)}", lambda f: f.time(name) / f.time(rival))


def _speed_over(name: str, rival: str) -> Measure:
    return Measure(f"{_title(name)}: speed over that of {_title(rival)}", lambda f: f.time(rival) / f.time(name))


def _error_over(name: str, rival: str) -> Measure:
    return Measure(f"{_title(name)}: error over that of {_title(rival)}", lambda f: f.error(name) / f.error(rival))


def _gaussian_error(name: str) -> Measure:
    return Measure(f"{_title(name)}: error on Gaussian input", lambda f: f.gaussian_error(name))


def _psnr(name: str) -> Measure:
    return Measure(f"{_title(name)}: clip PSNR, dB", lambda f: f.psnr(name))


def _psnr_above(name: str, rival: str) -> Measure:
    return Measure(f"{_title(name)}: clip PSNR, dB above {_title(rival)}", lambda f: f.psnr(name) - f.psnr(rival))


@dataclass(frozen=True)
class Target:
    code: str
    measure: Measure
    relation: Literal["at most", "at least"]
    bound: float
    proxy: bool = False  # whether it is judged under the GeForce proxy, or without


TARGETS = (
    Target("T1", _time_over("sla", "kitchen-top10"), "at most", 0.6),
    Target("T1", _psnr_above("sla", "kitchen-top10"), "at least", -0.5),
    Target("T2", _time_over("balanced", "core"), "at most", 0.5),
    Target("T2", _psnr("balanced"), "at least", 36),
    Target("T3", _time_over("balanced-replan", "core"), "at most", 0.85),
    Target("T4", _speed_over("fp8", BASELINE), "at least", 1.25),
    Target("T4", _gaussian_error("fp8"), "at most", 0.06),
    Target("T5", _speed_over("int8", BASELINE), "at least", 1.1),
    Target("T5", _gaussian_error("int8"), "at most", 0.02),
    Target("T6", _speed_over("16-bit", BASELINE), "at least", 0.85),
    Target("T6", _error_over("16-bit", BASELINE), "at most", 2),
    Target("T7", _speed_over("int8", "kitchen-int8"), "at least", 1, proxy=True),
    Target("T7", _time_over("sla", "kitchen-top10"), "at most", 0.85, proxy=True),
    Target("T7", _time_over("balanced", "core"), "at most", 0.75, proxy=True),
    Target(
        "T8", Measure("Winnow, any mode: peak extra memory in sizes of q", Figures.our_extra_memory), "at most", 1.5
    ),
    Target("T10", Measure("A call that is handed on: microseconds added, at worst", Figures.overhead), "at most", 20),
)


@dataclass(frozen=True)
class Verdict:
    code: str
    title: str
    dtype: str
    value: float
    relation: str
    bound: float
    met: bool


def judge(tables: Sequence[Table], proxy: bool) -> list[Verdict]:
    """A verdict for each dtype on each target whose figures were measured."""
    verdicts = []
    for dtype in dict.fromkeys(table.dtype for table in tables):
        figures = Figures([table for table in tables if table.dtype == dtype])
        for target in (target for target in TARGETS if target.proxy == proxy):
            with contextlib.suppress(NotMeasured):
                value, bound = target.measure.read(figures), target.bound
                met = value <= bound if target.relation == "at most" else value >= bound
                verdicts.append(Verdict(target.code, target.measure.title, dtype, value, target.relation, bound, met))
    return verdicts
