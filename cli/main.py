"""Reads the command line, runs a command, and turns the user's mistakes into one line and exit status 2."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from . import bench, demo, doctor, migrate

COMMANDS = {
    "demo": (demo, "sample the toy video model in ComfyUI, with and without Winnow"),
    "bench": (bench, "measure each mode beside PyTorch and any installed rival"),
    "doctor": (doctor, "compile and check each mode, and print what a bug report needs"),
    "migrate": (migrate, "convert other packs' attention nodes in a workflow to Winnow's"),
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See '{self.prog} --help'.\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="winnow", description="Sparse and 8-bit attention for ComfyUI.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, (module, purpose) in COMMANDS.items():
        module.add_arguments(commands.add_parser(name, help=purpose, description=purpose))
    args = parser.parse_args(argv)
    try:
        COMMANDS[args.command][0].run(args)
    except (ValueError, OSError) as error:
        print(f"winnow {args.command}: {' '.join(str(error).splitlines())}", file=sys.stderr)
        return 2
    return 0
