"""The bench's command line, checked."""

import argparse
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from .contenders import BASELINE, CONTENDERS, Contender
from .inputs import NAMED, Input, parse_input

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}  # inputs are made in bf16, so it is measured first
DEFAULT_INPUTS = ("reference", "h3")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, metavar: str, purpose: str) -> None:
        parser.add_argument(flag, action="append", metavar=f"{metavar}[,...]", help=purpose)

    add_list(
        "--input",
        "NAME",
        f"{', '.join(NAMED)}, or batch x tokens x heads x head size, such as 1x8192x24x128. reference is the toy "
        f"video model's activations; the others are Gaussian (default: {','.join(DEFAULT_INPUTS)})",
    )
    add_list("--dtype", "NAME", f"{', '.join(DTYPES)} (default: bf16)")
    add_list(
        "--only", "NAME", f"what to measure beside {BASELINE}: {', '.join(n for n in CONTENDERS if n != BASELINE)}"
    )
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="timings behind each median (default: 7)")
    parser.add_argument("--clips", action="store_true", help="also sample toy clips, and give their PSNR")
    add_list("--steps", "N", "with --clips: sampling steps, of which the first fifth are dense (default: 20)")
    parser.add_argument("--seeds", type=int, metavar="N", help="with --clips: use seeds 0 to N-1 (default: 4)")
    parser.add_argument(
        "--proxy", action="store_true", help="on a Hopper GPU, use only the instructions and memory of a GeForce card"
    )
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")


@dataclass(frozen=True)
class Options:
    inputs: list[Input]
    dtypes: list[str]
    contenders: list[Contender]
    rounds: int
    clip_steps: list[int]  # empty without --clips
    seeds: int
    proxy: bool
    json: bool

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Options":
        if not args.clips and (args.steps or args.seeds is not None):
            raise ValueError("--steps and --seeds apply to clips only. Add --clips.")
        chosen = _choose("--only", _items(args.only, CONTENDERS), CONTENDERS)
        steps = [_number("--steps", item, lowest=2, example=20) for item in _items(args.steps, ["20"])]
        return cls(
            inputs=[parse_input(item) for item in _items(args.input, DEFAULT_INPUTS)],
            dtypes=_choose("--dtype", _items(args.dtype, ["bf16"]), DTYPES),
            contenders=[contender for name, contender in CONTENDERS.items() if name in (BASELINE, *chosen)],
            rounds=_number("--rounds", args.rounds, lowest=1, example=7),
            clip_steps=steps if args.clips else [],
            seeds=_number("--seeds", 4 if args.seeds is None else args.seeds, lowest=1, example=4),
            proxy=args.proxy,
            json=args.json,
        )

    def to_arguments(self) -> list[str]:
        """A command line that gives these options."""
        arguments = [f"--input={source.name}" for source in self.inputs]
        arguments += [f"--dtype={dtype}" for dtype in self.dtypes]
        arguments += [f"--only={contender.name}" for contender in self.contenders]
        arguments += [f"--steps={steps}" for steps in self.clip_steps]
        arguments += ["--clips", f"--seeds={self.seeds}"] if self.clip_steps else []
        return [*arguments, f"--rounds={self.rounds}", *["--proxy"] * self.proxy, *["--json"] * self.json]


def _items(given: list[str] | None, default: Iterable[str]) -> list[str]:
    """The items of a repeatable comma list, each once."""
    return list(dict.fromkeys(item.strip().lower() for item in ",".join(given or default).split(",")))


def _choose(flag: str, items: list[str], known: Iterable[str]) -> list[str]:
    for item in items:
        if item not in known:
            raise ValueError(f"{flag} cannot be {item!r}. Choose from: {', '.join(known)}.")
    return [name for name in known if name in items]


def _number(flag: str, value: str | int, lowest: int, example: int) -> int:
    if not str(value).isdecimal() or not lowest <= int(value) <= 1000:
        raise ValueError(f"{flag} cannot be {value!r}. Give a number from {lowest} to 1000, such as {example}.")
    return int(value)
