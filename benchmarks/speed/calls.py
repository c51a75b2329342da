"""Times single calls on this GPU: the candidates of `winnow bench`, and a preset's call and plan apart."""

import argparse
import functools
import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ...cli.bench.call_options import Attend, CallOptions
from ...cli.bench.candidates import CANDIDATES, QUALITIES, Candidate, KeptPlan, for_call, preset
from ...cli.bench.measure import measure, now
from ...kernels.pipeline import attend, planner
from ..clips.scoring import node_call
from ..session import Row, Session
from .activations import SHAPES, activations, shape_named

PLANS = ("first-plan", "renewed-plan")
KEPT = {f"{quality}-kept": quality for quality in QUALITIES}
NAMES = (*CANDIDATES, *KEPT, *PLANS)
USUAL = ("sdpa", "sage", "kitchen-int8", "kitchen-top20", "kitchen-top10", "auto", "sla", "balanced-kept", *PLANS)
CPU_SAMPLES = 15
NOTE = (
    "The photo model's activations, prompt protected. A preset includes a quarter of a first plan; -kept has none. "
    "cpu_ms is the time until the last launch. Memory is the peak beyond inputs and output."
)


def add_choices(parser: argparse.ArgumentParser, usual: Sequence[str]) -> None:
    def checked(name: str) -> str:
        shape_named(name)
        return name

    inputs = f"{', '.join(SHAPES)}, or FRAMESxROWSxCOLUMNSxHEADS (default: long)"
    parser.add_argument("--input", nargs="+", type=checked, default=["long"], metavar="NAME", help=inputs)
    parser.add_argument("--only", nargs="+", choices=NAMES, default=list(usual), metavar="NAME", help=", ".join(NAMES))


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, (*USUAL, "balanced"))
    parser.add_argument("--rounds", type=int, choices=range(1, 100), default=3, metavar="N", help="(default: 3)")


def run(session: Session, args: argparse.Namespace) -> None:
    measure_calls(session, args.input, args.only, args.rounds)


def measure_calls(session: Session, inputs: Sequence[str], names: Sequence[str], rounds: int) -> None:
    to_profile = []
    with session.table("calls", NOTE) as table:
        for source in inputs:
            with table.guard(input=source):
                qkv, options = activations(session, source)
                candidates = [candidate_named(name, qkv) for name in names]
                for candidate, found in zip(candidates, measure(candidates, qkv, options, rounds), strict=True):
                    if found.failure:
                        table.add(input=source, name=found.name, failure=found.failure)
                        continue
                    with table.row(input=source, name=found.name) as row:
                        row |= {"tokens": qkv[0].shape[1], "heads": qkv[0].shape[2], "ms": found.milliseconds}
                        if found.name not in PLANS:
                            row["detail_error"] = found.detail_error
                        if found.name not in PLANS and found.extra_memory is not None:
                            row |= {
                                "memory_q": found.extra_memory,
                                "memory_mb": found.extra_memory * qkv[0].nbytes / 1e6,
                            }
                        if found.name in KEPT:
                            row["density"] = _density(KEPT[found.name], qkv, options)
                        if candidate.ours and candidate.period == 1:
                            call = functools.partial(candidate.start(options), *qkv)
                            row["cpu_ms"] = _cpu_milliseconds(call, session.device, found.milliseconds or 1)
                            to_profile.append((source, found.name, call))
    with session.table("kernels", "The GPU's own time for each kernel, in ms.") as table:
        for source, name, call in to_profile:  # This comes last: once the profiler has run, launches can be slower.
            with table.row(input=source, name=name) as row:
                row |= _kernels(call, session.device)


def candidate_named(name: str, qkv: Sequence[Tensor]) -> Candidate:
    if name in CANDIDATES:
        return CANDIDATES[name]

    @functools.cache
    def start(options: CallOptions) -> Attend:
        if name in KEPT:
            kept = KeptPlan(preset(KEPT[name]), options)
            kept.plan(*qkv)
            return kept.attend
        sparsity, heads_first = for_call(preset("balanced"), options), [x.transpose(1, 2) for x in qkv]
        last = planner.make_plan(node_call(heads_first, sparsity)) if name == "renewed-plan" else None

        def plan(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            planner.make_plan(node_call(heads_first, sparsity, last))
            return v  # A plan has no output, so this row's error and memory are not shown.

        return plan

    return Candidate(name, name, start, ours=True)


def kernel_name(signature: str) -> str:
    """Without C++'s namespaces, template arguments and parameters."""
    named = re.sub(r"<unnamed>|\(anonymous namespace\)", "", signature)
    return (re.findall(r"\w+", re.split(r"[<(]", named)[0]) or [signature])[-1][:40]


def _density(quality: str, qkv: Sequence[Tensor], options: CallOptions) -> float:
    stats = attend.run(node_call([x.transpose(1, 2) for x in qkv], for_call(preset(quality), options))).stats
    assert stats is not None
    return float(stats.density.mean())


def _cpu_milliseconds(call: Callable[[], object], device: torch.device, whole_ms: float) -> float:
    times = []
    for _ in range(CPU_SAMPLES if whole_ms < 20 else 1):
        start = now(device)
        call()
        times.append(time.perf_counter() - start)
    return 1000 * statistics.median(times)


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
