"""Reads the command line and runs one benchmark."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from ..kernels.device.ladder import geforce_proxy
from .session import Session

COMMANDS = {  # Each module has `run`, and `add_arguments` if it takes any.
    "targets": (".targets", "measure the project's targets, and say which are met"),
    "clips": (".studies", "clip PSNR on the two small models, and the studies behind the defaults"),
    "errors": (".errors", "the error and density of single calls, also on a model that Winnow was not tuned on"),
    "calls": (".speed.calls", "time, memory and kernels of single calls"),
    "project": (".speed.projection", "the same calls, projected onto an RTX 3090, 4090 and 5090"),
    "templates": (".speed.templates", "a block's attention at the templates' sizes, projected, beside the rivals'"),
    "count": (".speed.count", "what project runs under Nsight Compute; alone, it compiles those calls"),
    "step": (".speed.step", "whole sampling steps in ComfyUI, with random weights at real sizes"),
    "vram": (".speed.vram", "what save_vram saves and costs, and how many tokens fit in 6 GB"),
    "diffusers": (".speed.diffusers_step", "whole steps of diffusers' Wan 1.3B, with and without patch_diffusers"),
    "interfaces": (".speed.interfaces", "a call's cost through diffusers and SamplingRun, beside the node's"),
    "overhead": (".speed.overhead", "the time added to a call that the node passes on"),
    "first-run": (".speed.first_run", "the time spent compiling with an empty cache"),
    "library": (".speed.library", "the FP8 modes and FusedSelfAttention"),
    "bench": (".user_bench", "winnow bench, for use with --geforce"),
    "show": (".show", "print the tables and targets in a file of results, or plot them"),
    "blocks": (".blocks", "draw the keys that one head's blocks of queries need"),
    "train-photo": (".photo.train", "train the photo model"),
}
# cuDNN's attention would use Hopper's own instructions.
GEFORCE_SDPA = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def main(argv: Sequence[str] | None = None) -> int:
    listing = "\n".join(f"  {name:12} {purpose}" for name, (_, purpose) in COMMANDS.items())
    parser = argparse.ArgumentParser("benchmarks/run", epilog=listing, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--geforce", action="store_true", help="use a GeForce card's instructions, tiles and auto")
    cache = Path.home() / ".cache" / "winnow-benchmarks"
    parser.add_argument("--cache", type=Path, default=cache, metavar="DIR", help=f"for references (default: {cache})")
    parser.add_argument("--json", type=Path, metavar="FILE", help="gets a line for each result (default: in the cache)")
    parser.add_argument("command", choices=COMMANDS, metavar="COMMAND", help="one of those below; each has --help")
    parser.add_argument("arguments", nargs=argparse.REMAINDER)
    given = parser.parse_args(argv)

    module, purpose = COMMANDS[given.command]
    command = importlib.import_module(module, __package__)
    parser = argparse.ArgumentParser(f"benchmarks/run {given.command}", description=purpose)
    if hasattr(command, "add_arguments"):
        command.add_arguments(parser)
    args = parser.parse_args(given.arguments)

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    session = Session(device, given.geforce, given.cache, given.json or given.cache / "results.jsonl")
    with contextlib.ExitStack() as stack:
        if given.geforce and given.command != "targets":  # That one passes the flag to the commands that it starts.
            os.environ.update(DISABLE_MMA_V3="1", TRITON_CACHE_DIR=str(given.cache / "triton-geforce"))
            stack.enter_context(geforce_proxy())
            stack.enter_context(sdpa_kernel(GEFORCE_SDPA))
        stack.enter_context(torch.inference_mode())
        try:
            command.run(session, args)
        except (ValueError, OSError) as error:
            print(f"{parser.prog}: {error}", file=sys.stderr)
            return 2
    return int(session.failed)
