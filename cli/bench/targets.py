"""The project's goals as ratios within one run, set for an H100 or H200. To add one, add a line to TARGETS."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal

from .contenders import BASELINE, CONTENDERS
from .inputs import LONG, REFERENCE
from .results import (
    CallRow,
    CallTable,
    ClipRow,
    ClipTable,
    Failure,
    FirstRunTable,
    OverheadTable,
    PlanMemoryTable,
    Table,
)
from .schedule import dense_steps

CLIP_STEPS = 20
SCALED = ("balanced", "sla", "int8")  # timed on the long input too
# Of --targets, in the order they run. The profiler may slow later launches, so stages follows this process's timings;
# overhead is last, as ComfyUI changes PyTorch's settings when it loads.
PARTS = ("calls", "clips", "long", "plans", "stages", "proxy", "first-run", "overhead")


def is_judged(table: ClipTable) -> bool:
    """Clips are judged at 20 steps on one model, of which the first fifth are dense, as for the rivals."""
    return (table.steps, table.split, table.dense_steps) == (CLIP_STEPS, None, dense_steps(CLIP_STEPS))


class NotMeasured(Exception):
    """A figure that a target needs is not among the results. The message, if any, is the reason."""


class Figures:
    """The results of one dtype. A call's figures are those of the reference input, unless the name says otherwise."""

    def __init__(self, tables: Sequence[Table], strict: bool) -> None:
        """With `strict`, a figure that is the worst of several rows needs every one of them."""
        self._tables, self._strict = tables, strict
        calls = [table for table in tables if isinstance(table, CallTable)]
        self._shapes = {table.input: table.shape for table in calls}
        self._reference, self._long = (
            [row for t in calls if t.input == name for row in t.rows] for name in (REFERENCE, LONG)
        )
        self._gaussian = [row for table in calls if table.input not in (REFERENCE, LONG) for row in table.rows]
        clips = (table for table in tables if isinstance(table, ClipTable) and is_judged(table))
        self._clips = [row for table in clips for row in table.rows if row.early_limit is None]
        self._overheads = [row for table in tables if isinstance(table, OverheadTable) for row in table.rows]
        self._first_runs = [table for table in tables if isinstance(table, FirstRunTable)]

    def time(self, name: str) -> float:
        return self._worst((row for row in self._reference if row.name == name), "milliseconds")

    def error(self, name: str) -> float:
        return self._worst((row for row in self._reference if row.name == name), "error")

    def gaussian_error(self, name: str) -> float:
        return self._worst((row for row in self._gaussian if row.name == name), "error")

    def psnr(self, name: str) -> float:
        return self._worst((row for row in self._clips if row.name == name), "psnr")

    def our_extra_memory(self) -> float:
        return self._worst((row for row in self._reference if CONTENDERS[row.name].ours), "extra_memory")

    def plan_megabytes(self) -> float:
        return _highest([table.device_megabytes for table in self._tables if isinstance(table, PlanMemoryTable)])

    def scaling(self, name: str) -> float:
        """Time for a unit of dense work on the long input, over that on the reference."""
        times = self._worst((row for row in self._long if row.name == name), "milliseconds") / self.time(name)
        return times * _dense_work(*self._shapes[REFERENCE]) / _dense_work(*self._shapes[LONG])

    def long_extra_memory(self) -> float:
        return self._worst(self._long, "extra_memory")

    def overhead(self) -> float:
        return _highest([row.added_microseconds for row in self._overheads])

    def compile_seconds(self) -> float:
        return _highest([table.first_seconds - table.later_seconds for table in self._first_runs])

    def recompiles(self) -> float:
        return _highest([sum(length.compiled for length in table.lengths) for table in self._first_runs])

    def _worst(self, rows: Iterable[CallRow | ClipRow], field: str) -> float:
        values = []
        for row in rows:
            if row.failure and self._strict:
                raise NotMeasured(f"{_title(row.name)} has no result: {row.failure}")
            values.append(getattr(row, field))
        return _highest(values)


def _dense_work(batch: int, tokens: int, heads: int, head_dim: int) -> int:
    return batch * heads * tokens**2 * head_dim


def _highest(values: list[float | None]) -> float:
    if measured := [value for value in values if value is not None]:
        return max(measured)
    raise NotMeasured


@dataclass(frozen=True)
class Measure:
    title: str
    read: Callable[[Figures], float]
    parts: tuple[str, ...] = ("calls",)  # those of --targets that it reads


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
    return Measure(f"{_title(name)}: clip PSNR, dB", lambda f: f.psnr(name), ("clips",))


def _psnr_above(name: str, rival: str) -> Measure:
    title = f"{_title(name)}: clip PSNR, dB above {_title(rival)}"
    return Measure(title, lambda f: f.psnr(name) - f.psnr(rival), ("clips",))


def _scaling(name: str) -> Measure:
    title = f"{_title(name)}: time for a unit of dense work, long input over reference"
    return Measure(title, lambda f: f.scaling(name), ("long", "calls"))


PLAN_MEMORY = Measure("Kept plans: MB of VRAM, at most", Figures.plan_megabytes, ("plans",))
LONG_MEMORY = Measure("Winnow, long input: peak extra memory in sizes of q", Figures.long_extra_memory, ("long",))
OVERHEAD = Measure("A call that is handed on: microseconds added, at worst", Figures.overhead, ("overhead",))
COMPILING = Measure("The first call with an empty cache: seconds added", Figures.compile_seconds, ("first-run",))
RECOMPILING = Measure("New lengths: kernels compiled", Figures.recompiles, ("first-run",))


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
    Target("T8", PLAN_MEMORY, "at most", 512),
    *(Target("T9", _scaling(name), "at most", 1) for name in SCALED),
    Target("T9", LONG_MEMORY, "at most", 1.5),
    Target("T10", OVERHEAD, "at most", 20),
    Target("T11", COMPILING, "at most", 30),
    Target("T11", RECOMPILING, "at most", 0),
)


@dataclass(frozen=True)
class Verdict:
    code: str
    title: str
    dtype: str
    value: float | None  # None if it was not measured, and then it is not met
    relation: str
    bound: float
    met: bool
    reason: str | None = None  # why it was not measured


def judge(tables: Sequence[Table], proxy: bool) -> list[Verdict]:
    """A verdict for each dtype on each target whose figures were measured."""
    verdicts = []
    for dtype in dict.fromkeys(table.dtype for table in tables if hasattr(table, "dtype")):
        figures = Figures(_in_dtype(tables, dtype), strict=False)
        verdicts += [_verdict(target, dtype, figures) for target in TARGETS if target.proxy == proxy]
    return [verdict for verdict in verdicts if verdict.value is not None]


def judge_all(tables: Sequence[Table], dtypes: Sequence[str], parts: Sequence[str], on_gpu: bool) -> list[Verdict]:
    """A verdict on every target in every dtype, from the tables of these parts of --targets."""
    reasons = {table.part: table.reason for table in tables if isinstance(table, Failure)}
    reasons |= {part: "it needs a GPU" for part in PARTS if not on_gpu and part != "overhead"}
    reasons |= {part: f"--part leaves out {part}" for part in PARTS if part not in parts}
    verdicts = []
    for target in TARGETS:
        own = [table for table in fit_to_judge(tables, on_gpu) if getattr(table, "proxy", False) == target.proxy]
        needed = ("proxy",) if target.proxy else target.measure.parts
        reason = next((reasons[part] for part in needed if part in reasons), "its figures are missing")
        verdicts += [_verdict(target, dtype, Figures(_in_dtype(own, dtype), strict=True), reason) for dtype in dtypes]
    return verdicts


def fit_to_judge(tables: Sequence[Table], on_gpu: bool) -> list[Table]:
    """The twins' times say nothing of the kernels'. The overhead is Python's, with or without a GPU."""
    return [table for table in tables if on_gpu or isinstance(table, OverheadTable)]


def _in_dtype(tables: Sequence[Table], dtype: str) -> list[Table]:
    return [table for table in tables if getattr(table, "dtype", dtype) == dtype]


def _verdict(target: Target, dtype: str, figures: Figures, why_missing: str | None = None) -> Verdict:
    title, relation, bound = "GeForce proxy, " * target.proxy + target.measure.title, target.relation, target.bound
    try:
        value = target.measure.read(figures)
    except NotMeasured as missing:
        return Verdict(target.code, title, dtype, None, relation, bound, False, str(missing) or why_missing)
    met = value <= bound if relation == "at most" else value >= bound
    return Verdict(target.code, title, dtype, value, relation, bound, met)
