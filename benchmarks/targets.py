"""The project's targets. Each names the commands that measure it, and reads its figure from their results."""

import argparse
import statistics
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from ..cli.bench.candidates import CALLS_PER_PLAN
from .clips.jobs import JOBS
from .session import Row, Session, read_rows
from .speed.calls import PLANS, USUAL


class Results:
    def __init__(self, rows: Sequence[Row]) -> None:
        self._rows = rows

    def get(self, table: str, figure: str, **labels: Any) -> float:
        """From the newest row with these labels. Raises KeyError if there is none, or if it failed."""
        found = [row for row in self._rows if row["table"] == table and labels.items() <= row.items()]
        return (found or [{}])[-1][figure]

    def gains(self, name: str, rival: str, jobs: Iterable[str], geforce: bool) -> list[float]:
        """The dB of clip PSNR above the rival's, for each job."""
        return [
            self.get("clips", "psnr", job=job, name=name, geforce=geforce)
            - self.get("clips", "psnr", job=job, name=rival)
            for job in jobs
        ]

    def projected(self, name: str, card: str = "4090", source: str = "long") -> float:
        return self.get("projected", card, input=source, name=name)

    def call(self, name: str, source: str = "long", figure: str = "ms") -> float:
        return self.get("calls", figure, input=source, name=name, geforce=False)

    def time_for_work(self, name: str, source: str) -> float:
        tokens, heads = (self.call(name, source, figure) for figure in ("tokens", "heads"))
        return self.call(name, source) / (tokens**2 * heads)


class Need(NamedTuple):
    """Needs with the same command are measured by one process."""

    command: str
    only: tuple[str, ...] = ()
    inputs: tuple[str, ...] = ()


class Target(NamedTuple):
    code: str
    what: str
    goal: str  # "at least" or "at most", and a number
    beyond: float | None
    needs: Sequence[Need]
    figure: Callable[[Results], float]
    geforce: bool = False

    def is_met(self, figure: float) -> bool:
        words, bound = self.goal.rsplit(maxsplit=1)
        return figure >= float(bound) if words == "at least" else figure <= float(bound)


def _quality(geforce: bool) -> Iterator[Target]:
    clips, where = "--geforce " * geforce + "clips", "As on GeForce" if geforce else "Hopper"
    spark = Need("clips --study quality", ("spark-20",))  # It has a process of its own, as its ordering is slow.
    for code, name, summary, goal, beyond in (
        ("Q1", "balanced", statistics.mean, 5, 8),
        ("Q1", "balanced", min, 1, 5),
        ("Q2", "draft", statistics.mean, 1.5, 4),
    ):

        def figure(results: Results, name: str = name, summary: Any = summary) -> float:
            return summary(results.gains(name, "spark-20", JOBS, geforce))

        what = f"{where}: {name}, dB above spark-20, {'least' if summary is min else 'mean'} of four jobs"
        yield Target(code, what, f"at least {goal}", beyond, [Need(clips, (name,)), spark], figure, geforce)
    needs = [Need(f"{clips} --jobs image", ("auto",)), Need("clips --jobs image", ("kitchen-int8",))]
    what = f"{where}: dense auto, dB above kitchen INT8 on image"
    yield Target(
        "Q3", what, "at least 0", 5, needs, lambda r: r.gains("auto", "kitchen-int8", ["image"], geforce)[0], geforce
    )


def _projected(code: str, name: str, rival: str, goal: float, beyond: float) -> Target:
    def figure(results: Results) -> float:
        if name != "balanced":
            return results.projected(name) / results.projected(rival)
        whole = results.projected("balanced-kept") + results.projected("first-plan") / CALLS_PER_PLAN
        return whole / results.projected(rival)

    what = f"Projected 4090: {name}'s time over {rival}'s"
    return Target(code, what, f"at most {goal}", beyond, [Need("project", USUAL)], figure, geforce=True)


def _ratio(code: str, source: str, name: str, other: str, goal: str, beyond: float | None = None) -> Target:
    parts = ("balanced-kept", *PLANS) if name == "balanced" else ()
    what, needs = f"Hopper, {source}: {name}'s time over {other}'s", [Need("calls", (name, other, *parts), (source,))]
    return Target(code, what, goal, beyond, needs, lambda r: r.call(name, source) / r.call(other, source))


def _column(code: str, what: str, source: str, name: str, figure: str, goal: float, beyond: float | None) -> Target:
    needs = [Need("calls", (name,), (source,))]
    return Target(
        code, f"Hopper, {source}: {what}", f"at most {goal}", beyond, needs, lambda r: r.call(name, source, figure)
    )


def _scaling(name: str) -> Target:
    what = f"Ten times the tokens: {name}'s time for a unit of work"
    needs = [Need("calls", (name,), ("long",)), Need("calls --rounds 1", (name,), ("tenfold",))]
    return Target(
        "N3", what, "at most 1", None, needs, lambda r: r.time_for_work(name, "tenfold") / r.time_for_work(name, "long")
    )


def _single(code: str, what: str, goal: float, command: str, figure: str, **labels: str) -> Target:
    table = command.replace("-", " ")
    return Target(
        code, what, f"at most {goal}", None, [Need(command)], lambda r: r.get(table, figure, geforce=False, **labels)
    )


TARGETS = (
    *_quality(geforce=False),
    *_quality(geforce=True),
    _projected("G1", "balanced", "kitchen-top20", 0.9, 0.5),
    _projected("G2", "sla", "kitchen-top10", 0.9, 0.7),
    _projected("G3", "auto", "kitchen-int8", 1.05, 0.85),
    _ratio("S1", "long", "balanced", "kitchen-top20", "at most 0.6", 0.35),
    _ratio("S2", "ltx", "balanced", "kitchen-top20", "at most 1.2", 0.6),
    _column("S3", "the CPU's ms with a kept plan", "ltx", "balanced-kept", "cpu_ms", 1, 0.3),
    _column("M1", "peak memory with planning, in sizes of q", "long", "balanced", "memory_q", 1.25, 0.25),
    _column("M1", "peak memory with planning, in MB", "ltx", "balanced", "memory_mb", 256, None),
    _ratio("N1", "long", "sdpa", "fp8", "at least 1.25"),
    _ratio("N2", "long", "sdpa", "int8", "at least 1.1"),
    *map(_scaling, ("balanced", "sla", "int8")),
    _single(
        "N4", "Microseconds added to a short call passed on", 20, "overhead", "added", name="short cross-attention"
    ),
    _single("N4", "Microseconds added to a long call passed on", 20, "overhead", "added", name="long self-attention"),
    _single("N5", "Seconds of compiling on a first run", 30, "first-run", "seconds"),
    _single("N5", "Kernels compiled for four new lengths", 0, "first-run", "for_new_lengths"),
)
NOTE = "A preset's time includes a quarter of a first plan. long is 32,837 tokens x 56 heads, and ltx 14,157 x 32."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "codes",
        nargs="*",
        type=str.upper,
        help="such as Q G1: Q is quality, G GeForce, S speed, M memory, N what must not slip (default: all). "
        "With --geforce, only those of the GeForce path",
    )


def run(session: Session, args: argparse.Namespace) -> None:
    targets = [target for target in TARGETS if target.geforce or not session.geforce]
    for code in args.codes:
        if not any(target.code.startswith(code) for target in targets):
            raise ValueError(
                f"There is no target {code}. Choose from {' '.join(dict.fromkeys(t.code for t in targets))}."
            )
    targets = [target for target in targets if target.code.startswith(tuple(args.codes or [""]))]
    earlier, commands = len(read_rows(session.results)), commands_for(targets)

    def start(command: list[str]) -> None:  # Each has its own process, so a crashed kernel loses only its own rows.
        began, status = time.perf_counter(), subprocess.call(session.command(*command))
        print(f"{' '.join(command)}: {time.perf_counter() - began:.0f} s, status {status}", flush=True)

    with ThreadPoolExecutor(len(commands) if session.on_gpu else 1) as pool:  # Clips are not timed, and share the GPU.
        list(pool.map(start, [command for command in commands if "clips" in command]))
    for command in commands:
        if "clips" not in command:
            start(command)
    with session.table("targets", NOTE) as table:
        for row in judge(targets, read_rows(session.results)[earlier:]):
            table.add(**row)
            session.failed |= row["result"] != "met"


def commands_for(targets: Iterable[Target]) -> list[list[str]]:
    merged: dict[str, list[Need]] = {}
    for need in (need for target in targets for need in target.needs):
        merged.setdefault(need.command, []).append(need)
    commands = []
    for command, needs in merged.items():
        only = dict.fromkeys(name for need in needs for name in need.only)
        inputs = dict.fromkeys(name for need in needs for name in need.inputs)
        commands.append([*command.split(), *["--only"] * bool(only), *only, *["--input"] * bool(inputs), *inputs])
    return commands


def judge(targets: Iterable[Target], rows: Sequence[Row]) -> Iterator[Row]:
    for target in targets:
        try:
            figure = target.figure(Results(rows))
            result = "met" if target.is_met(figure) else "MISSED"
        except KeyError:
            figure, result = None, "NOT MEASURED"
        beyond = "" if target.beyond is None else str(target.beyond)
        yield {
            "target": target.code,
            "what": target.what,
            "goal": target.goal,
            "beyond": beyond,
            "result": result,
            "figure": figure,
        }
