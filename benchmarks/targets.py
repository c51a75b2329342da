"""The project's targets. Each names the figures that it rests on, and those name the commands that measure them."""

import argparse
import operator
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..cli.bench.candidates import CANDIDATES
from .clips.jobs import JOBS
from .session import Row, Session, read_rows


class Figure(NamedTuple):
    """One cell of a command's table. Figures with the same command are measured by one process."""

    command: str
    table: str
    column: str
    labels: dict[str, Any]
    only: str | None = None  # what to give the command's --only

    def read(self, rows: Sequence[Row]) -> float:
        """From the newest row with these labels. Raises KeyError if there is none, or if it failed."""
        labels = {"table": self.table, "geforce": self.command.startswith("--geforce")} | self.labels
        return [{}, *(row for row in rows if labels.items() <= row.items())][-1][self.column]


class Target(NamedTuple):
    code: str
    what: str
    goal: str  # "at least" or "at most", and a number
    beyond: float | None
    figures: Sequence[Figure]
    combine: Callable[..., float] = operator.truediv  # takes the figures, if there are several

    def value(self, rows: Sequence[Row]) -> float:
        values = [figure.read(rows) for figure in self.figures]
        return self.combine(*values) if len(values) > 1 else values[0]

    def is_met(self, value: float) -> bool:
        words, bound = self.goal.rsplit(maxsplit=1)
        return value >= float(bound) if words == "at least" else value <= float(bound)


def _on_input(command: str, table: str, name: str, source: str, column: str) -> Figure:
    return Figure(f"{command} --input {source}", table, column, {"input": source, "name": name}, name)


def projected(name: str, source: str = "long") -> Figure:
    return _on_input("project", "projected", name, source, "4090")


def timed(name: str, source: str = "long", column: str = "ms") -> Figure:
    return _on_input("calls --rounds 1" if source == "tenfold" else "calls", "calls", name, source, column)


def _quality(flag: str, path: str) -> Iterator[Target]:
    """`flag` chooses Winnow's path. The rivals have only one."""

    def psnr(command: str, name: str, jobs: Iterable[str] = JOBS) -> list[Figure]:
        return [Figure(command, "clips", "psnr", {"job": job, "name": name}, name) for job in jobs]

    def gain(code: str, name: str, summary: Callable[..., float], goal: float, beyond: float) -> Target:
        what = f"{path}: {name}, dB above spark-20, {summary.__name__} of four jobs"
        figures = psnr(f"{flag}clips", name) + psnr("clips", "spark-20")
        return Target(code, what, f"at least {goal}", beyond, figures, lambda *x: summary(map(operator.sub, x, x[4:])))

    yield gain("Q1", "balanced", statistics.mean, 6, 9)
    yield gain("Q1", "balanced", min, 2, 5)
    yield gain("Q2", "draft", statistics.mean, 2, 5)
    dense = psnr(f"{flag}clips --jobs image", "auto", ["image"]) + psnr("clips --jobs image", "kitchen-int8", ["image"])
    yield Target("Q3", f"{path}: dense auto, dB above kitchen INT8 on image", "at least 0", 5, dense, operator.sub)
    error, density = (_on_input(f"{flag}errors", "errors", "balanced", "sharp", x) for x in ("rms", "density"))
    spark = _on_input("errors", "errors", "spark-20", "sharp", "rms")
    yield Target("H1", f"{path}, sharp: balanced's error over spark-20's", "at most 0.62", 0.4, [error, spark])
    yield Target("H1", f"{path}, sharp: balanced's density", "at most 0.06", 0.04, [density])


def _ratio(code: str, source: str, name: str, other: str, goal: str, beyond: float | None = None) -> Target:
    where, figure = ("Projected 4090", projected) if code.startswith("G") else ("Hopper", timed)
    what = f"{where}, {source}: {name}'s time over {other}'s"
    return Target(code, what, goal, beyond, [figure(name, source), figure(other, source)])


def _scaling(name: str) -> Target:
    figures = [timed(name, source, "ms_for_work") for source in ("tenfold", "long")]
    return Target("N3", f"Ten times the tokens: {name}'s time for a unit of work", "at most 1", None, figures)


def _single(code: str, what: str, goal: float, command: str, column: str, **labels: str) -> Target:
    return Target(code, what, f"at most {goal}", None, [Figure(command, command.replace("-", " "), column, labels)])


def _vram(name: str, kib: float, beyond: float, longer: float) -> Iterator[Target]:
    def cell(column: str, case: str = "") -> Figure:
        return Figure("vram", "vram", column, {"name": name + case})

    yield Target("V1", f"{name}: peak KiB for each further token", f"at most {kib}", beyond, [cell("kib")])
    what, times = f"{name}: a step's time with save_vram over that without", [cell("time_35k"), cell("time_75k")]
    yield Target("V2", f"{what}, at the worse length", "at most 1.03", 1.0, times, max)
    what = f"{name}: tokens that fit in 6 GB, over those without the node"
    yield Target("V3", what, f"at least {longer}", None, [cell("fits", "-cap"), cell("fits_unpatched", "-cap")])


TARGETS = (
    *_quality("", "Hopper"),
    *_quality("--geforce ", "As on GeForce"),
    _ratio("G1", "long", "balanced", "kitchen-top20", "at most 0.65", 0.5),
    _ratio("G2", "long", "sla", "kitchen-top10", "at most 0.85", 0.7),
    _ratio("G3", "long", "auto", "kitchen-int8", "at most 1.0", 0.85),
    _ratio("G4", "long", "draft", "kitchen-top20", "at most 0.55", 0.4),
    _ratio("G5", "720p", "balanced", "kitchen-top20", "at most 0.55", 0.35),
    _ratio("G6", "ltx", "balanced", "kitchen-top20", "at most 0.95", 0.6),
    _ratio("S1", "long", "balanced", "kitchen-top20", "at most 0.45", 0.3),
    _ratio("S2", "ltx", "balanced", "kitchen-top20", "at most 1.0", 0.6),
    Target("S3", "Hopper, ltx: the CPU's ms with a kept plan", "at most 1", 0.3, [timed("balanced", "ltx", "cpu_ms")]),
    Target("M1", "long: peak memory, in sizes of q", "at most 1.25", 0.25, [timed("balanced", "long", "memory_q")]),
    Target("M1", "ltx: peak memory, in MB", "at most 256", None, [timed("balanced", "ltx", "memory_mb")]),
    *_vram("h3", 45, 30, 2.5),
    *_vram("wan14b", 45, 30, 1.8),
    *_vram("ltx2", 55, 35, 1.8),
    _ratio("N1", "long", "sdpa", "fp8", "at least 1.25"),
    _ratio("N2", "long", "sdpa", "int8", "at least 1.1"),
    *map(_scaling, ("balanced", "sla", "int8")),
    _single("N4", "Microseconds for a short call passed on", 20, "overhead", "added", name="short cross-attention"),
    _single("N4", "Microseconds for a long call passed on", 20, "overhead", "added", name="long self-attention"),
    _single("N5", "Seconds of compiling on a first run", 30, "first-run", "seconds"),
    _single("N5", "Kernels compiled for four new lengths", 0, "first-run", "for_new_lengths"),
)
NOTE = "In tokens x heads, long and sharp are 32,837 x 56, 720p is 75,677 x 14, and ltx 14,157 x 32."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    purpose = "such as Q G1 (default: all). With --geforce, only those of the GeForce path"
    parser.add_argument("codes", nargs="*", type=str.upper, help=purpose)


def run(session: Session, args: argparse.Namespace) -> None:
    targets = [x for x in TARGETS if not session.geforce or x.figures[0].command.startswith(("--geforce", "project"))]
    if unknown := [code for code in args.codes if not any(target.code.startswith(code) for target in targets)]:
        raise ValueError(f"There is no target {unknown[0]}. Choose from {' '.join(sorted({x.code for x in targets}))}.")
    targets = [target for target in targets if target.code.startswith(tuple(args.codes or [""]))]
    earlier = len(read_rows(session.results))

    def start(command: str) -> None:  # Each has its own process, so a crashed kernel loses only its own rows.
        began, status = time.perf_counter(), subprocess.call(session.command(*command.split()))
        print(f"{command}: {time.perf_counter() - began:.0f} s, status {status}", flush=True)

    for commands in stages(targets):
        with ThreadPoolExecutor(len(commands) if session.on_gpu else 1) as pool:
            list(pool.map(start, commands))
    with session.table("targets", NOTE) as table:
        for row in judge(targets, read_rows(session.results)[earlier:]):
            table.add(**row)
            session.failed |= row["result"] != "met"


def stages(targets: Iterable[Target]) -> list[list[str]]:
    """The command lines to run. Those of one stage run side by side, and whatever is timed has a stage of its own."""
    names: dict[tuple[str, bool], list[str]] = {}  # by command, and by whether these are rivals in an untimed one
    for figure in (figure for target in targets for figure in target.figures):
        are_rivals = _is_untimed(figure.command) and not CANDIDATES[str(figure.only)].ours
        only = names.setdefault((figure.command, are_rivals), [])
        only += [figure.only] if figure.only and figure.only not in only else []
    beside_first_run, untimed, alone = list[str](), list[str](), list[str]()
    for (command, are_rivals), only in names.items():
        line = " ".join([command, *["--only"] * bool(only), *only])
        if command == "first-run" or (are_rivals and ("first-run", False) in names):  # Rivals compile nothing.
            beside_first_run.append(line)
        else:
            (untimed if _is_untimed(command) else alone).append(line)
    for flag, kind in ("", "calls"), ("--geforce ", "project"):  # What these need is compiled and cached meanwhile.
        needed = {command.split()[-1]: only for (command, _), only in names.items() if command.startswith(kind)}
        if ours := dict.fromkeys(name for only in needed.values() for name in only if CANDIDATES[name].ours):
            untimed.append(f"{flag}count --input {' '.join(needed)} --only {' '.join(ours)}")
    return [stage for stage in (beside_first_run, untimed) if stage] + [[line] for line in alone]


def _is_untimed(command: str) -> bool:
    return command.removeprefix("--geforce ").startswith(("clips", "errors"))


def judge(targets: Iterable[Target], rows: Sequence[Row]) -> Iterator[Row]:
    for target in targets:
        row: Row = {"target": target.code, "what": target.what, "goal": target.goal, "beyond": str(target.beyond or "")}
        try:
            value = target.value(rows)
            yield row | {"result": "met" if target.is_met(value) else "MISSED", "figure": value}
        except KeyError:
            yield row | {"result": "NOT MEASURED", "figure": None}
