"""A block's attention at the templates' sizes, projected onto GeForce cards, at the node's defaults and in the rivals.

Counting every kernel of every size would take many minutes. So Nsight Compute counts a few calls, one of each kind,
which gives each kernel's ratio of projected to measured time. Every call is timed kernel by kernel, and scaled by the
ratios of its kind.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Sequence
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
from .calls import kernel_times
from .count import counting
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
RUNS, LONG_CALL = 5, 0.05  # A call that takes more seconds than that is run once.
CALLS_TABLE = "template calls"
NOTE = (
    "Each figure is the larger of projected GPU time and measured CPU time, in ms, for all of one block's attention. "
    "A sparse call is the mean of a run's first four, of which one plans. The projection is good to about a fifth."
)

Ratios = dict[str, dict[str, float]]  # projected over measured time, by card and kernel; "" is for the whole call


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--from", dest="saved", type=Path, metavar="FILE", help="route a run's saved calls anew")
    parser.add_argument("--count", action="store_true", help="be the process that runs under Nsight Compute")


def run(session: Session, args: argparse.Namespace) -> None:
    if args.count:
        return _count(session)
    if args.saved is not None:
        return _blocks(session, [row for row in read_rows(args.saved) if row["table"] == CALLS_TABLE])
    if session.on_gpu and not session.geforce:
        raise ValueError("Put --geforce before the command.")
    measured = _measure(session)
    ratios = _ratios(session) if session.on_gpu else {}
    with session.table(CALLS_TABLE, "Projected GPU time and measured CPU time, in ms.") as table:
        for (way, shape), row in measured.items():
            found = ratios.get((way, _counted_as(way, shape)))
            if found is not None or not session.on_gpu:  # On the CPU, the measured times stand in.
                times = {card: _scaled(row["by_kernel"], found[card] if found else {"": 1.0}) for card in CARDS}
                table.add(call=str(shape), way=way, cpu=row["cpu"], **times)
    _blocks(session, table.rows)


def _measure(session: Session) -> dict[tuple[str, Shape], Row]:
    source = activations(session, "long")[0]
    rows: dict[tuple[str, Shape], Row] = {}
    with session.table(
        "template calls on this GPU", "In ms. A sparse call is the mean of a run's first four."
    ) as table:
        for profiling in (False, True):  # Once the profiler has run, launches are slower.
            for shape in SHAPES:
                sized = shape if session.on_gpu else shape.tiny()
                qkv = tensors(source, sized)
                for way in (way for way in ways(shape) if session.on_gpu or way in WAYS.values()):
                    with table.guard(call=str(shape), way=way):
                        if not profiling:
                            rows[way, shape] = {"cpu": _cpu_milliseconds(way, sized, qkv)}
                        elif (row := rows.get((way, shape))) is not None:
                            row["by_kernel"] = _gpu_milliseconds(way, sized, qkv)
                            table.add(call=str(shape), way=way, gpu=sum(row["by_kernel"].values()), **row)
    return {key: row for key, row in rows.items() if "by_kernel" in row}


def _calls_in_a_run(way: str) -> int:
    return CALLS_PER_PLAN if way == SPARSE else 1


def _cpu_milliseconds(way: str, shape: Shape, qkv: Sequence[Tensor]) -> float:
    """The time until a call's last launch, in the median run."""
    device, runs = qkv[0].device, []
    for number in range(1 + RUNS if qkv[0].is_cuda else 2):  # The first run compiles.
        attend, launching, began = start(way, shape), 0.0, now(device)
        for _ in range(_calls_in_a_run(way)):
            called = now(device)
            attend(*qkv)
            launching += time.perf_counter() - called
        runs.append(1000 * launching / _calls_in_a_run(way))
        if number and now(device) - began > LONG_CALL:
            break
    return statistics.median(runs[1:])


def _gpu_milliseconds(way: str, shape: Shape, qkv: Sequence[Tensor]) -> dict[str, float]:
    call, calls = partial(start(way, shape), *qkv), _calls_in_a_run(way)
    kernels = kernel_times(lambda: [call() is None for _ in range(calls)], qkv[0].device)["kernels"]
    return {name: milliseconds / calls for name, milliseconds in kernels.items()}


def _count(session: Session) -> None:
    source = [x.cpu() for x in activations(session, "long")[0]]  # Nsight Compute copies all VRAM for each kernel.
    with session.table("counted") as table:
        for number, (way, shape) in enumerate(COUNTED):
            with table.row(number=number):
                qkv = [x.to(session.device) for x in tensors(source, shape)]
                start(way, shape)(*qkv)  # The first call compiles.
                attend = start(way, shape)
                with counting(session.device):
                    attend(*qkv)


def _ratios(session: Session) -> dict[tuple[str, Shape], Ratios]:
    found = {}
    with (
        session.table("template calls counted", "Projected ms; proxy is this GPU's.") as table,
        table.guard(),
    ):
        for row, calls in projection.counted(session, "templates", "--count"):
            way, shape = COUNTED[row["number"]]
            if not calls:
                table.add(call=str(shape), way=way, failure=row["failure"])
                continue
            (launches,) = calls
            table.add(call=str(shape), way=way, **projection.project(launches))
            by_kernel = defaultdict(list, {"": launches})
            for launch in launches:
                by_kernel[launch.name].append(launch)
            figures = {name: projection.project(own) for name, own in by_kernel.items()}
            found[way, shape] = {card: {name: x[card] / x["proxy"] for name, x in figures.items()} for card in CARDS}
    return found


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
