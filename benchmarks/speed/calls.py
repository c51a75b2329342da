"""Times single calls on this GPU, as `winnow bench` does, and then each of their kernels."""

import argparse
import functools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...cli.bench.call_options import CallOptions
from ...cli.bench.candidates import CALLS_PER_PLAN, Candidate
from ...cli.bench.measure import measure, now
from ..session import Row, Session
from .activations import activations, add_choices

USUAL = ("sdpa", "sage", "kitchen-int8", "kitchen-top20", "kitchen-top10", "auto", "sla", "balanced")
CPU_RUNS = 5
NOTE = (
    "ms is the mean of a run's first four calls, of which a preset plans in one. Of the other three, later_ms is the "
    "median time, and cpu_ms the time until the last launch. The unit of work is a billion logits. "
    "Memory is the peak beyond inputs and output."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, USUAL)
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="(default: 3)")


def run(session: Session, args: argparse.Namespace) -> None:
    to_profile = []
    with session.table("calls", NOTE) as table:
        for source in args.input:
            with table.guard(input=source):
                qkv, options = activations(session, source)
                for candidate, found in zip(args.only, measure(args.only, qkv, options, args.rounds), strict=True):
                    if found.failure:
                        table.add(input=source, name=found.name, failure=found.failure)
                        continue
                    with table.row(input=source, name=found.name) as row:
                        row |= {"tokens": qkv[0].shape[1], "heads": qkv[0].shape[2], "ms": found.milliseconds}
                        row["ms_for_work"] = row["ms"] * 1e9 / (row["tokens"] ** 2 * row["heads"])
                        row |= {"detail_error": found.detail_error, "memory_q": found.extra_memory}
                        row["memory_mb"] = found.extra_memory and found.extra_memory * qkv[0].nbytes / 1e6
                        if candidate.ours:
                            row |= _later_calls(candidate, qkv, options, CPU_RUNS if row["ms"] < 20 else 1)
                            to_profile.append((source, candidate, functools.partial(candidate.start(options), *qkv)))
    with session.table("kernels", "The GPU's own time for each kernel, in ms.") as table:
        for source, candidate, call in to_profile:  # This comes last: once the profiler has run, launches are slower.
            for which in ("first", "later")[: candidate.period]:
                with table.row(input=source, name=candidate.name, call=which) as row:
                    row |= _kernels(call, session.device)


def kernel_name(signature: str) -> str:
    """Without C++'s namespaces, template arguments and parameters."""
    named = re.sub(r"<unnamed>|\(anonymous namespace\)", "", signature)
    return (re.findall(r"\w+", re.split(r"[<(]", named)[0]) or [signature])[-1][:40]


def _later_calls(candidate: Candidate, qkv: Sequence[Tensor], options: CallOptions, runs: int) -> Row:
    launched, finished = [], []
    for attend in (candidate.start(options) for _ in range(runs)):
        attend(*qkv)
        for _ in range(CALLS_PER_PLAN - 1):
            start = now(qkv[0].device)
            attend(*qkv)
            launched.append(time.perf_counter() - start)
            finished.append(now(qkv[0].device) - start)
    return {"later_ms": 1000 * statistics.median(finished), "cpu_ms": 1000 * statistics.median(launched)}


def _kernels(call: Callable[[], object], device: torch.device) -> Row:
    kind = device.type.upper()  # On the CPU, PyTorch's operators stand in for kernels.
    with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profile:
        call()
        now(device)
    events = [event for event in profile.events() or () if event.device_type.name == kind]
    kernels: dict[str, float] = defaultdict(float)
    for event in events:
        kernels[kernel_name(event.name)] += event.time_range.elapsed_us() / 1000
    return {"launches": len(events), "ms": float(sum(kernels.values())), "kernels": kernels}
