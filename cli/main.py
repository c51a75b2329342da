"""Reads the command line, runs a command, and turns the user's mistakes into one line and exit status 2."""

import argparse
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

COMMANDS = {  # each is a module here, with `add_arguments` and `run`
    "demo": "sample the toy video model in ComfyUI, with and without Winnow",
    "bench": "measure each mode beside PyTorch and any installed rival",
    "doctor": "compile and check each mode, and print what a bug report needs",
    "migrate": "convert other packs' attention nodes in a workflow to Winnow's",
}


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message}. See '{self.prog} --help'.\n")


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = Parser(prog="winnow", description="Sparse and 8-bit attention for ComfyUI.")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    parsers = {name: commands.add_parser(name, help=purpose, description=purpose) for name, purpose in COMMANDS.items()}
    name = parser.parse_known_args(words[:1])[0].command
    try:
        command = _load(name)
    except (ImportError, OSError) as error:  # a damaged PyTorch raises either
        fix = "Use ComfyUI's own Python, or run this in Winnow's clone: pip install \".[torch]\""
        return _refuse(name, f"This Python cannot load what it needs ({error}). {fix}")
    command.add_arguments(parsers[name])
    args = parser.parse_args(words)
    try:
        command.run(args)
    except (ValueError, OSError) as error:
        return _refuse(name, str(error))
    return 0


def _load(name: str) -> ModuleType:
    """Only this command's module is imported, so that `migrate` needs no PyTorch."""
    command: ModuleType
    match name:
        case "demo":
            from . import demo as command
        case "bench":
            from . import bench as command
        case "doctor":
            from . import doctor as command
        case "migrate":
            from . import migrate as command
    return command


def _refuse(name: str, reason: str) -> int:
    print(f"winnow {name}: {' '.join(reason.splitlines())}", file=sys.stderr)
    return 2
