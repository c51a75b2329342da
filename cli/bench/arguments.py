"""The bench's command line, checked."""

import argparse
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from pathlib import Path

from .candidates import CANDIDATES, PYTORCH, Candidate
from .captures import find_captures
from .inputs import DTYPES, NAMED, Input, parse_input

DEFAULT_INPUTS = ("reference", "h3")
CAPTURES_ONLY = ("fp8-qk", "window")  # The node has no fp8-qk, and only a capture has a grid for the window.
MAX_ROUNDS = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, purpose: str) -> None:
        parser.add_argument(flag, action="append", default=[], metavar="NAME[,...]", help=purpose)

    parser.add_argument(
        "captures", nargs="*", metavar="CAPTURE", help="a file that the Winnow Capture node saved, or a folder of them"
    )
    add_list(
        "--input",
        f"{', '.join(NAMED)}, or batch x tokens x heads x head size, such as 1x8192x24x128. reference is the toy "
        f"video model's activations; the others are Gaussian (default without a capture: {','.join(DEFAULT_INPUTS)})",
    )
    add_list("--dtype", f"{', '.join(DTYPES)} (default: bf16, or a capture's own)")
    add_list("--only", f"what to measure beside {PYTORCH}: {', '.join(n for n in CANDIDATES if n != PYTORCH)}")
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="timings behind each median (default: 7)")
    parser.add_argument("--json", action="store_true", help="print JSON, and send the tables to standard error")


@dataclass(frozen=True)
class Arguments:
    inputs: list[Input]
    dtypes: list[str]  # empty without --dtype
    candidates: list[Candidate]
    rounds: int
    captures: list[Path]

    @classmethod
    def parse(cls, given: argparse.Namespace) -> "Arguments":
        if not 1 <= given.rounds <= MAX_ROUNDS:
            raise ValueError(f"--rounds cannot be {given.rounds}. Give a number from 1 to {MAX_ROUNDS}, such as 7.")
        usual = [name for name in CANDIDATES if given.captures or name not in CAPTURES_ONLY]
        names = _choose("--only", [PYTORCH, *(split_list(given.only) or usual)], CANDIDATES)
        return cls(
            inputs=list(map(parse_input, split_list(given.input) or (() if given.captures else DEFAULT_INPUTS))),
            dtypes=_choose("--dtype", split_list(given.dtype), DTYPES),
            candidates=[CANDIDATES[name] for name in names],
            rounds=given.rounds,
            captures=find_captures(given.captures),  # This comes last because it reads the files.
        )


def split_list(given: Iterable[str]) -> list[str]:
    """The items of a repeatable, comma-separated option, each once."""
    return list(dict.fromkeys(",".join(given).replace(",", " ").lower().split()))


def _choose(flag: str, items: list[str], known: Collection[str]) -> list[str]:
    for item in items:
        if item not in known:
            raise ValueError(f"{flag} cannot be {item!r}. Choose from: {', '.join(known)}.")
    return [name for name in known if name in items]
