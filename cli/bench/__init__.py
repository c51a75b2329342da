"""winnow bench: time, error and memory of each mode beside PyTorch and any installed rival."""

import argparse
import contextlib
import os
import sys
from collections.abc import Iterator

import torch

from . import proxy, report
from .calls import measure_calls
from .clips import measure_clips
from .inputs import fit, make_tensors
from .options import DTYPES, Options, add_arguments
from .results import CallTable, ClipTable
from .targets import judge

__all__ = ["add_arguments", "run"]


def run(args: argparse.Namespace) -> None:
    options = Options.from_arguments(args)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if os.environ.get("TRITON_INTERPRET") == "1":
        raise ValueError("TRITON_INTERPRET is 1, so Triton's interpreter would be timed. Unset it.")
    if options.proxy and device.type != "cuda":
        raise ValueError("--proxy needs a CUDA GPU, and PyTorch sees none. Leave it out.")
    if options.proxy and not proxy.is_child():
        sys.exit(proxy.run_child(options.to_arguments()))

    machine = report.describe_machine(device, options.proxy)
    show = (lambda text: None) if options.json else (lambda text: print(text, flush=True))
    show(report.machine_text(machine))
    tables = []
    with torch.inference_mode(), proxy.as_geforce() if options.proxy else contextlib.nullcontext():
        for table in _measure(options, device):
            tables.append(table)
            show(report.table_text(table))  # at once, so that a run cut short keeps what it has measured
    verdicts = judge(tables, options.proxy) if device.type == "cuda" else []
    print(report.as_json(machine, tables, verdicts) if options.json else report.verdicts_text(verdicts))


def _measure(options: Options, device: torch.device) -> Iterator[CallTable | ClipTable]:
    try:
        for wanted in options.inputs:
            source = fit(wanted, device)
            tensors = make_tensors(source, device)
            for dtype in options.dtypes:
                tensors = [x.to(DTYPES[dtype]) for x in tensors]
                rows = measure_calls(options.contenders, tensors, options.rounds)
                yield CallTable(source.name, source.shape, source.note, dtype, rows)
            del tensors
        for steps in options.clip_steps:
            for dtype in options.dtypes:
                yield measure_clips(options.contenders, device, dtype, steps, options.seeds)
    except torch.OutOfMemoryError as error:
        raise ValueError("The GPU's memory ran out. Close what else uses it, or give a smaller --input.") from error
