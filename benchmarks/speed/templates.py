"""A block's attention at the templates' sizes, projected onto GeForce cards, at the node's defaults and in the rivals.

Counting every kernel of every size would take many minutes. So Nsight Compute counts a few calls, one of each kind,
which gives each kernel's ratio of projected to measured time. Every call is timed kernel by kernel, and scaled by the
ratios of its kind.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...cli.bench.candidates import CALLS_PER_PLAN
from ...cli.bench.measure import now
from ...sampling.call import AttentionCall, CallSite, Forward
from ...sampling.int8_speed import GEFORCE
from ...sampling.record import Route
from ...sampling.routing import route
from ...sampling.settings import NodeInputs, Settings
from ...sampling.tokens import TokenLayout
from ..session import Row, Session, read_rows
from . import projection
from .activations import activations
from .calls import kernel_name
from .count import MARK, counting
from .template_calls import DENSE, PYTORCH, RIVALS, SPARSE, TOP_20, start, tensors, ways
from .template_sizes import AROUND_THRESHOLDS, BLOCKS, H3_REFERENCE, Shape

CARDS = ("3090", "4090")
WAYS = {Route.SPARSE: SPARSE, Route.DENSE: DENSE, Route.PASSED_THROUGH: PYTORCH}
SHAPES = list(dict.fromkeys([*(shape for block in BLOCKS.values() for shape in block), *AROUND_THRESHOLDS]))
SQUARE, CROSS = BLOCKS["Krea 2 1024x1024"][0], BLOCKS["LTX-2 1280x704"][1]
COUNTED = [
    *((way, shape) for shape in (SQUARE, CROSS) for way in (PYTORCH, DENSE, *RIVALS)),
    (TOP_20, H3_REFERENCE),
    (SPARSE, BLOCKS["LTX-2 1280x704"][0]),
]
RUNS, LONG_RUN = 3, 0.05  # A run that takes more seconds than that is timed once.
CPU_TABLE, GPU_TABLE, RATIO_TABLE = "templates, CPU time", "templates, GPU time", "templates, counted calls"
NOTE = (
    "Each figure is the larger of projected GPU time and measured CPU time, in ms, for all of one block's attention. "
    "A sparse call is the mean of a run's first four, of which one plans. The projection is good to about a fifth."
)

Start = Callable[[], Callable[[], Tensor]]  # starts a run, and returns the function that makes its next call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="saved", type=Path, metavar="FILE", help="project and route a run's saved rows")
    parser.add_argument("--compile", action="store_true", help="only compile every kernel, and cache the input")
    parser.add_argument("--count", action="store_true", help="be the process that runs under Nsight Compute")


def run(session: Session, args: argparse.Namespace) -> None:
    if args.saved is not None:
        return _project(session, read_rows(args.saved))
    if session.on_gpu and not session.geforce:
        raise ValueError("Put --geforce before the command.")
    source = activations(session, "long")[0]
    if args.count:
        return _count(session, source)
    rows = _time_launching(session, source, 1 if args.compile or not session.on_gpu else RUNS)
    if not args.compile:
        rows += _time_kernels(session, source, {(row["call"], row["way"]) for row in rows if "failure" not in row})
        _project(session, rows + (_ratios(session) if session.on_gpu else []))


def _calls(session: Session, source: Sequence[Tensor]) -> Iterator[tuple[str, str, Start]]:
    """The name of each shape, with each way to run it."""
    for shape in SHAPES:
        sized = shape if session.on_gpu else shape.tiny()
        qkv = tensors(source, sized)
        for way in ways(shape):
            if session.on_gpu or way in WAYS.values():
                yield str(shape), way, lambda way=way, sized=sized, qkv=qkv: partial(start(way, sized), *qkv)  # type: ignore[misc]


def _time_launching(session: Session, source: Sequence[Tensor], runs: int) -> list[Row]:
    """This comes first: once the profiler has run, launches are slower."""
    with session.table(CPU_TABLE, "The time until a call's last launch, in ms, in the median run.") as table:
        for name, way, start_run in _calls(session, source):
            with table.row(call=name, way=way) as row:
                times: list[float] = []
                while len(times) <= runs:  # The first run compiles.
                    call, launching, began = start_run(), 0.0, now(session.device)
                    for _ in range(_calls_in_a_run(way)):
                        called = now(session.device)
                        call()
                        launching += time.perf_counter() - called
                    times.append(1000 * launching / _calls_in_a_run(way))
                    if len(times) > 1 and now(session.device) - began > LONG_RUN:
                        break
                row["cpu"] = statistics.median(times[1:])
    return table.rows


def _time_kernels(session: Session, source: Sequence[Tensor], working: set[tuple[str, str]]) -> list[Row]:
    """Starting the profiler is slow, so one profile holds every call, between two marks."""
    kind, mark, order = session.device.type.upper(), torch.zeros(1, device=session.device), []
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        for name, way, start_run in _calls(session, source):
            if (name, way) in working:
                call = start_run()
                mark.erfinv_()
                for _ in range(_calls_in_a_run(way)):
                    call()
                mark.erfinv_()
                order.append((name, way))
        now(session.device)
    parts: list[dict[str, float]] = [defaultdict(float)]
    for event in sorted(profile.events() or (), key=lambda event: event.time_range.start):
        if event.device_type.name == kind and MARK in event.name:
            parts.append(defaultdict(float))
        elif event.device_type.name == kind:
            parts[-1][kernel_name(event.name)] += event.time_range.elapsed_us() / 1000
    with session.table(GPU_TABLE, "The kernels' time on this GPU, in ms.") as table:
        for (name, way), kernels in zip(order, parts[1::2], strict=True):
            by_kernel = {kernel: ms / _calls_in_a_run(way) for kernel, ms in kernels.items()}
            table.add(call=name, way=way, gpu=sum(by_kernel.values()), by_kernel=by_kernel)
    return table.rows


def _calls_in_a_run(way: str) -> int:
    return CALLS_PER_PLAN if way == SPARSE else 1


def _count(session: Session, source: Sequence[Tensor]) -> None:
    with session.table("counted") as table:
        for number, (way, shape) in enumerate(COUNTED):
            with table.row(number=number):
                qkv = tensors(source, shape)
                start(way, shape)(*qkv)  # The first call compiles.
                attend = start(way, shape)
                with counting(session.device):
                    attend(*qkv)


def _ratios(session: Session) -> list[Row]:
    """For each card, projected over measured time: of each kernel, and under "" of the whole call."""
    with session.table(RATIO_TABLE, "Projected ms; proxy is this GPU's.") as table, table.guard():
        for row, calls in projection.counted(session, "templates", "--count"):
            way, shape = COUNTED[row["number"]]
            if not calls:
                table.add(call=str(shape), way=way, failure=row["failure"])
                continue
            (launches,) = calls
            by_kernel = defaultdict(list, {"": launches})
            for launch in launches:
                by_kernel[launch.name].append(launch)
            figures = {name: projection.project(own) for name, own in by_kernel.items()}
            ratios = {card: {name: x[card] / x["proxy"] for name, x in figures.items()} for card in CARDS}
            table.add(call=str(shape), way=way, **figures[""], ratios=ratios)
    return table.rows


def _project(session: Session, rows: Sequence[Row]) -> None:
    found = {
        (row["table"], row["call"], row["way"]): row
        for row in rows
        if "way" in row and "call" in row and "failure" not in row
    }
    with session.table("template calls", "Projected GPU time and measured CPU time, in ms.") as table:
        for shape, way in ((one, way) for one in SHAPES for way in ways(one)):
            cpu, gpu = (found.get((name, str(shape), way)) for name in (CPU_TABLE, GPU_TABLE))
            counted = found.get((RATIO_TABLE, str(_counted_as(way, shape)), way))
            if cpu and gpu and (counted or gpu["device"] == "CPU"):  # On the CPU, the measured times stand in.
                ratios = counted["ratios"] if counted else {card: {"": 1.0} for card in CARDS}
                times = {card: _scaled(gpu["by_kernel"], ratios[card]) for card in CARDS}
                table.add(call=str(shape), way=way, cpu=cpu["cpu"], **times)
    _blocks(session, table.rows)


def _counted_as(way: str, shape: Shape) -> Shape:
    """The counted call that is most like this one. With far fewer keys than queries, memory traffic sets the time."""
    like = CROSS if not isinstance(shape.tokens, TokenLayout) and shape.queries != shape.keys else SQUARE
    return next(counted for other, counted in COUNTED if other == way and (counted == like or way in (SPARSE, TOP_20)))


def _scaled(kernels: dict[str, float], ratios: dict[str, float]) -> float:
    return sum(milliseconds * ratios.get(name, ratios[""]) for name, milliseconds in kernels.items())


def default_way(shape: Shape) -> str:
    """The way that the node's defaults give this call on a GeForce card."""
    q, k = (torch.empty(1, shape.heads, n, shape.head_dim, device="meta") for n in (shape.queries, shape.keys))
    site = CallSite(Forward(0, None, None), 0, shape.tokens)
    return WAYS[route(Settings.from_inputs(NodeInputs()), 1, AttentionCall(q, k, k), site, GEFORCE).path]


def _blocks(session: Session, calls: Sequence[Row]) -> None:
    by_key = {(row["call"], row["way"]): row for row in calls if "failure" not in row}

    def block_time(block: Sequence[Shape], chosen: Sequence[str], card: str) -> float | None:
        rows = [by_key.get((str(shape), way)) for shape, way in zip(block, chosen, strict=True)]
        if None in rows:
            return None
        return max(sum(row[key] for row in rows if row) for key in (card, "cpu"))

    with session.table("templates", NOTE) as table:
        for card in CARDS:
            for name, block in BLOCKS.items():
                chosen = [default_way(shape) for shape in block]
                times = {way: block_time(block, [way] * len(block), card) for way in (PYTORCH, *RIVALS, TOP_20)}
                winnow, rivals = block_time(block, chosen, card), [ms for way in RIVALS if (ms := times[way])]
                over = winnow / min(rivals) if winnow and rivals else None
                labels = {"card": card, "block": name, "tokens": block[0].keys, "way": chosen[0]}
                table.add(**labels, winnow=winnow, **times, over_best_rival=over)
