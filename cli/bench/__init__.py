"""winnow bench: time, error and memory of each mode beside PyTorch and any installed rival."""

import argparse
import contextlib
import json
import os
import sys
from collections.abc import Iterator

import torch

from ..host import start_comfyui
from . import children, proxy, report
from .calls import measure_calls
from .captures import measure_capture
from .clips import ClipBench
from .inputs import DTYPES, fit, make_tensors
from .library import measure_library
from .options import Options, add_arguments
from .results import CallTable, Table
from .schedule import dense_steps
from .suite import Suite
from .targets import fit_to_judge, judge, judge_all

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    options = Options.from_arguments(args)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("TRITON_INTERPRET is 1, so Triton's interpreter would be timed. Unset it.")
    if options.proxy and device.type != "cuda":
        raise ValueError("--proxy needs a CUDA GPU, and PyTorch sees none. Leave it out.")
    if options.proxy and not proxy.is_active():
        sys.exit(proxy.run_child(options.to_arguments()))
    if options.parts and children.is_child():
        with torch.inference_mode():
            children.send(Suite(options, device).measure())
        return

    machine = report.describe_machine(device, options.proxy)

    def show(text: str) -> None:
        print(text, file=sys.stderr if options.json else sys.stdout, flush=True)

    show(report.machine_text(machine))
    tables = []
    with torch.inference_mode(), proxy.as_geforce() if options.proxy else contextlib.nullcontext():
        for table in _measure(options, device):
            tables.append(table)
            show(report.table_text(table))  # at once, so that a run cut short keeps what it has measured
    if options.parts:
        verdicts = judge_all(tables, options.dtypes, options.parts, machine.kernels)
    else:
        verdicts = judge(fit_to_judge(tables, machine.kernels), options.proxy)
    if verdicts or not options.wan:
        show(report.verdicts_text(verdicts))
    results = report.as_json(machine, tables, verdicts)
    if options.json:
        print(results, flush=True)
    if options.plot:
        from .plot import save_plot  # only this needs Pillow

        save_plot(json.loads(results), options.plot)


def _measure(options: Options, device: torch.device) -> Iterator[Table]:
    chosen = [contender.name for contender in options.contenders]
    try:
        yield from Suite(options, device).measure()
        for path in options.captures:
            yield from measure_capture(path, chosen, device, options.given_dtypes, options.rounds)
        for wanted in options.inputs:
            source = fit(wanted, device)
            tensors = make_tensors(source, device)
            for dtype in options.dtypes:
                tensors = [x.to(DTYPES[dtype]) for x in tensors]
                rows = measure_calls(options.contenders, tensors, options.rounds)
                yield CallTable(source.name, source.shape, source.note, dtype, rows, options.proxy)
            del tensors
        if options.library:
            yield from measure_library(chosen, device, options.dtypes, options.rounds)
        for dtype in options.dtypes if options.clip_steps else ():
            clips = ClipBench(device, dtype, options.seeds)
            for steps in options.clip_steps:
                # Starts that leave the same steps dense would give the same table.
                for dense in dict.fromkeys(dense_steps(steps.total, start) for start in options.starts):
                    yield clips.measure(options.contenders, steps, dense, options.early_limits)
        if options.overhead:  # last, as ComfyUI changes PyTorch's settings when it loads
            start_comfyui()
            from .overhead import measure_overhead  # it imports the host

            yield measure_overhead(options.dtypes[0], options.rounds)
        if options.wan:
            start_comfyui()
            from .wan import measure_wan  # it imports the host

            yield measure_wan(options.wan, device, options.dtypes[0])
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "The GPU's memory ran out. Close what else uses it, or give a smaller capture, --input or --wan, "
            "or fewer --seeds."
        ) from error
