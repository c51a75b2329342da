"""winnow doctor: what a bug report needs, and the fix for each mode that does not run here."""

import argparse
import contextlib
import json
import runpy
import sys
import warnings
from collections.abc import Sequence
from dataclasses import asdict

from ..find_comfyui import find_comfyui
from ..progress import say
from .checks import HEAD_DIM, SIZES, Check, Gpu, Machine, check_modes, describe_machine

MISSING = "not found"
CAVEATS = {
    "Triton's interpreter": "TRITON_INTERPRET is 1, so nothing was compiled, and float16 stood in for FP8.",
    "the PyTorch reference": "PyTorch sees no GPU, so no kernel ran. The PyTorch reference stands in on the CPU.",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON, and send the text to standard error")


def run(args: argparse.Namespace) -> None:
    text = sys.stderr if args.json else sys.stdout
    # Triton prints a whole kernel when it cannot assemble it, and its interpreter warns of a softmax's infinities.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=RuntimeWarning, module="triton|numpy")
        machine = describe_machine(_comfyui_version())
        print(facts := _machine_text(machine), file=text, flush=True)  # at once, as a bad compile can abort Python
        if machine.gpus:
            say("The first run compiles each mode, which can take minutes")
        checks = check_modes(machine, say)
    print(results := _checks_text(checks), file=text, flush=True)
    if args.json:
        found = {"machine": asdict(machine), "checks": [asdict(check) for check in checks]}
        print(json.dumps({**found, "text": f"{facts}\n{results}"}, indent=2))


def _comfyui_version() -> str | None:
    try:
        root = find_comfyui()
    except ValueError as error:  # a finding like any other
        return f"{MISSING}: {error}"
    if root is None:
        return None
    file = root / "comfyui_version.py"
    return f"{runpy.run_path(str(file))['__version__'] if file.is_file() else 'unknown version'} ({root})"


def _machine_text(machine: Machine) -> str:
    installed = ", ".join(f"{name} {version}" for name, version in machine.triton.items())
    facts = [
        ("Winnow", machine.winnow),
        ("Python", f"{machine.python} ({machine.executable})"),
        ("System", machine.system),
        ("PyTorch", f"{machine.torch} ({machine.torch_build})"),
        ("Triton", ": ".join(filter(None, [installed, machine.triton_problem])) or "loads, but pip does not list it"),
        ("C compiler", machine.c_compiler),
        ("Python.h", machine.python_header),
        ("Triton cache", machine.triton_cache),
        ("ComfyUI", machine.comfyui),
        *([(f"GPU {gpu.device}", _gpu_text(gpu)) for gpu in machine.gpus] or [("GPU", "none")]),
    ]
    return "\n".join(f"{name:<13} {value or MISSING}" for name, value in facts)


def _gpu_text(gpu: Gpu) -> str:
    parts = [gpu.name]
    parts += [f"compute capability {gpu.capability}"] if gpu.capability else []
    parts += [f"{gpu.memory / 2**30:.1f} GiB"] if gpu.memory else []
    parts += [f"{gpu.shared_memory:,} bytes of shared memory"] if gpu.shared_memory else []
    return ", ".join(parts)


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
    return f"  {check.precision:<7}{check.method:<11}{check.status:<13}{', '.join(details)}".rstrip()
