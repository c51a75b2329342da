"""winnow bench: time, error and memory of each mode beside PyTorch and any installed rival."""

import argparse
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict

import torch

from ...kernels.device.support import is_interpreting
from ...sampling.int8_speed import CPU, architecture
from . import tables
from .advice import recommend
from .arguments import Arguments, add_arguments
from .captures import CaptureTable, measure_capture
from .inputs import InputTable, measure_input

__all__ = ["add_arguments", "run"]


def run(namespace: argparse.Namespace) -> None:
    arguments = Arguments.parse(namespace)
    if is_interpreting():
        raise ValueError("TRITON_INTERPRET is 1, so Triton's interpreter would be timed. Unset it.")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    machine = tables.describe_machine(device)

    def show(text: str) -> None:
        print(text, file=sys.stderr if namespace.json else sys.stdout, flush=True)

    show(tables.machine_text(machine))
    inputs, captures = [], []
    with torch.inference_mode():
        for table in _measure(arguments, device):  # Each is shown at once, so an interrupted run keeps its results.
            if isinstance(table, CaptureTable):
                captures.append(table)
                show(tables.capture_text(table))
            else:
                inputs.append(table)
                show(tables.input_text(table))
    advice = recommend(captures, architecture(device) if machine.kernels else CPU) if captures else None
    if advice is not None:
        show(f"\n{advice.text}")
    if namespace.json:
        results = {"machine": machine, "calls": inputs, "captures": captures, "recommendation": advice}
        print(json.dumps(results, default=asdict, indent=2), flush=True)


def _measure(arguments: Arguments, device: torch.device) -> Iterator[InputTable | CaptureTable]:
    try:
        for source in arguments.inputs:
            yield from measure_input(source, arguments.candidates, device, arguments.dtypes, arguments.rounds)
        for path in arguments.captures:
            yield from measure_capture(path, arguments.candidates, device, arguments.dtypes, arguments.rounds)
    except torch.OutOfMemoryError as error:
        raise ValueError(
            "The GPU's memory ran out. Close what else uses it, or give a smaller capture or --input."
        ) from error
