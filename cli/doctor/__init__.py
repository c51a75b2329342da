"""winnow doctor: what a bug report needs, and the fix for each mode that does not run here."""

import argparse
import contextlib
import json
import os
import re
import sys
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from ...kernels.device.machine import MISSING, describe_machine, readiness
from ..find_comfyui import find_comfyui
from ..progress import say
from .checks import HEAD_DIM, SIZES, Check, check_modes

CAVEATS = {
    "Triton's interpreter": "TRITON_INTERPRET is 1, so nothing was compiled, and float16 stood in for FP8.",
    "the PyTorch reference": "No kernel ran. These results are from the PyTorch reference, on the CPU.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and send the text to standard error")


def run(args: argparse.Namespace) -> None:
    text = sys.stderr if args.json else sys.stdout
    with _only_to_stderr():
        machine = describe_machine(_comfyui_version())
        state = readiness(machine)
    opening = str(machine) if state.status == "ready" else f"{state}\n\n{machine}"
    print(opening, file=text, flush=True)  # at once, as a bad compile can abort Python
    if machine.gpus:
        say("The first run compiles each mode, which can take minutes")
    with _only_to_stderr(), warnings.catch_warnings():
        # Triton's interpreter warns of a softmax's infinities.
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        checks = check_modes(machine, say)
    print(results := _checks_text(checks), file=text, flush=True)
    if args.json:
        found = {"machine": asdict(machine), "checks": [asdict(check) for check in checks]}
        print(json.dumps({**found, "text": f"{opening}\n{results}"}, indent=2))


@contextlib.contextmanager
def _only_to_stderr() -> Iterator[None]:
    """Triton prints a kernel that it cannot assemble, and MSVC, which it starts, prints each file's name."""
    stdout = os.dup(1)
    os.dup2(2, 1)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            yield
    finally:
        os.dup2(stdout, 1)
        os.close(stdout)


def _comfyui_version() -> str | None:
    try:
        root = find_comfyui()
    except ValueError as error:
        return f"{MISSING}: {error}"
    if root is None:
        return None
    file = root / "comfyui_version.py"
    found = re.search(r'__version__ = "(.*)"', file.read_text(encoding="utf-8")) if file.is_file() else None
    return f"{found[1] if found else 'unknown version'} ({root})"


def _checks_text(checks: Sequence[Check]) -> str:
    lines = []
    for device, engine in dict.fromkeys((check.device, check.engine) for check in checks):
        here = [check for check in checks if check.device == device]
        lines += ["", *filter(None, [CAVEATS.get(engine)])]
        lines += [f"On {device} with {engine}: {SIZES[engine][0]:,} tokens, head dim {HEAD_DIM}, float16"]
        lines += map(_check_text, here)
        for problem in dict.fromkeys(check.problem for check in here if check.problem):
            modes = [f"{check.precision} {check.method}" for check in here if check.problem == problem]
            lines += ["", f"{'Every mode' if len(modes) == len(here) else ', '.join(modes)}: {problem}"]
    return "\n".join(lines)


def _check_text(check: Check) -> str:
    details = [] if check.error is None else [f"error {check.error:.4f}"]
    details += [] if check.density is None else [f"density {check.density:.2f}"]
    if check.config is not None:
        details += ["tile {tile_q}x{tile_k}, {warps} warps, {stages} stages".format_map(check.config)]
        details += [f"{check.config['registers']} registers"] if check.config["registers"] else []
    return f"  {check.precision:<10}{check.method:<11}{check.status:<13}{', '.join(details)}".rstrip()
