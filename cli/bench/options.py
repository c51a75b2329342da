"""The bench's command line, checked."""

import argparse
import importlib.util
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ..find_comfyui import find_comfyui
from .captures import find_captures
from .contenders import BASELINE, CONTENDERS, DEFAULT_PRESET, Contender
from .inputs import DTYPES, NAMED, Input, parse_input
from .schedule import Steps
from .targets import PARTS
from .wan_sizes import DEFAULT_SIZE, SIZES

DEFAULT_INPUTS = ("reference", "h3")
NO_INPUT, DEFAULT_START = "none", "fifth"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    def add_list(flag: str, metavar: str, purpose: str) -> None:
        parser.add_argument(flag, action="append", metavar=f"{metavar}[,...]", help=purpose)

    parser.add_argument(
        "captures", nargs="*", metavar="CAPTURE", help="a file that the Winnow Capture node saved, or a folder of them"
    )
    add_list(
        "--input",
        "NAME",
        f"{', '.join(NAMED)}, or batch x tokens x heads x head size, such as 1x8192x24x128. reference is the toy "
        f"video model's activations; the others are Gaussian. {NO_INPUT} leaves only --clips or --overhead "
        f"(default: {','.join(DEFAULT_INPUTS)}; with a capture, --library or --wan, {NO_INPUT})",
    )
    add_list("--dtype", "NAME", f"{', '.join(DTYPES)} (default: bf16, a capture's own, or with --targets both)")
    add_list(
        "--only", "NAME", f"what to measure beside {BASELINE}: {', '.join(n for n in CONTENDERS if n != BASELINE)}"
    )
    parser.add_argument("--rounds", type=int, default=7, metavar="N", help="timings behind each median (default: 7)")
    parser.add_argument(
        "--library",
        action="store_true",
        help="measure the FP8 modes beside SDPA, and FusedSelfAttention beside nn.MultiheadAttention, causal and not",
    )
    parser.add_argument("--clips", action="store_true", help="also sample toy clips, and give their PSNR")
    add_list("--steps", "N", "with --clips: sampling steps, or such as 2+2 to split them over two models (default: 20)")
    add_list(
        "--start",
        "SHARE",
        f"with --clips: the node's start_percent; step i of n is dense while i/n is below it. {DEFAULT_START} is the "
        f"nearest to a fifth of the steps: 4 of 20, 1 of 6, 1 of 4 (default: {DEFAULT_START})",
    )
    add_list(
        "--early-limit",
        "ERROR",
        f"with --clips: also run {DEFAULT_PRESET} with this error_limit in place of its dense steps, such as 0.05",
    )
    parser.add_argument(
        "--seeds",
        type=int,
        metavar="N",
        help="with --clips or --targets: sample seeds 0 to N-1, as one batch (default: 4)",
    )
    parser.add_argument("--plot", metavar="FILE.png", help="with --clips: draw PSNR against attention time")
    parser.add_argument(
        "--overhead", action="store_true", help="also time, in ComfyUI, what Winnow adds to a call that it hands on"
    )
    parser.add_argument(
        "--proxy", action="store_true", help="on a Hopper GPU, use only the instructions and memory of a GeForce card"
    )
    parser.add_argument("--targets", action="store_true", help="measure and judge every target, on inputs of its own")
    add_list("--part", "NAME", f"with --targets: measure only these of {', '.join(PARTS)}")
    parser.add_argument(
        "--wan",
        nargs="?",
        const=DEFAULT_SIZE,
        metavar="SIZE",
        help=f"time sampling steps of a Wan model with random weights in ComfyUI: {' or '.join(SIZES)} "
        f"(default: {DEFAULT_SIZE})",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, and send the tables to standard error")


@dataclass(frozen=True)
class Options:
    captures: list[Path]
    inputs: list[Input]
    given_dtypes: list[str]  # empty without --dtype
    contenders: list[Contender]
    rounds: int
    library: bool
    clip_steps: list[Steps]  # empty without --clips
    starts: list[float | None]  # None is the default
    early_limits: list[float]
    seeds: int
    plot: Path | None
    overhead: bool
    proxy: bool
    json: bool
    parts: list[str]  # empty without --targets
    wan: str | None

    @classmethod
    def from_arguments(cls, args: argparse.Namespace) -> "Options":
        for name in ("captures", "input", "only", "library", "clips", "overhead", "proxy"):
            if args.targets and getattr(args, name):
                given = "a capture" if name == "captures" else f"--{name}"
                raise ValueError(
                    f"--targets chooses what it measures, so {given} does not apply. Narrow it with --part."
                )
        if args.part and not args.targets:
            raise ValueError("--part applies to --targets only. Add --targets.")
        for name in ("steps", "start", "early_limit", "plot", *["seeds"] * (not args.targets)):
            if not args.clips and getattr(args, name) is not None:
                raise ValueError(f"--{name.replace('_', '-')} applies to clips only. Add --clips.")
        # The node has no fp8-qk, and only a capture brings a grid.
        applies = {"fp8-qk": args.library or args.captures, "window": args.captures, "sage": not args.targets}
        chosen = _choose("--only", _items(args.only, (n for n in CONTENDERS if applies.get(n, True))), CONTENDERS)
        replaces_inputs = args.library or args.targets or bool(args.captures or args.wan)
        inputs = _items(args.input, [NO_INPUT] if replaces_inputs else DEFAULT_INPUTS)
        starts = [_start(item) for item in _items(args.start, [DEFAULT_START])]
        early_limits = [_early_limit(item) for item in _items(args.early_limit, [])] if args.early_limit else []
        if early_limits and DEFAULT_PRESET not in chosen:
            raise ValueError(f"--early-limit applies to {DEFAULT_PRESET} only. Add that to --only.")
        if early_limits and set(starts) == {0}:
            raise ValueError("--start 0 leaves no early steps for --early-limit. Add a later start, such as 0.2.")
        wan = None if args.wan is None else _choose("--wan", [args.wan.upper()], SIZES)[0]
        for name in ("overhead", "wan"):
            if getattr(args, name) and find_comfyui() is None:
                raise ValueError(f"--{name} needs ComfyUI, which was not found. Set COMFYUI_ROOT to its folder.")
        return cls(
            inputs=_inputs(inputs, replaces_inputs or args.clips or args.overhead),
            given_dtypes=_choose("--dtype", _items(args.dtype, []), DTYPES) if args.dtype else [],
            contenders=[contender for name, contender in CONTENDERS.items() if name in (BASELINE, *chosen)],
            rounds=_number("--rounds", args.rounds, lowest=1, example=7),
            library=args.library,
            clip_steps=[_steps(item) for item in _items(args.steps, ["20"])] if args.clips else [],
            starts=starts,
            early_limits=early_limits,
            seeds=_number("--seeds", 4 if args.seeds is None else args.seeds, lowest=1, example=4),
            plot=None if args.plot is None else _plot_path(args.plot),
            overhead=args.overhead,
            proxy=args.proxy,
            json=args.json,
            parts=_choose("--part", _items(args.part, PARTS), PARTS) if args.targets else [],
            wan=wan,
            captures=find_captures(args.captures),  # last, as it reads them
        )

    @property
    def dtypes(self) -> list[str]:
        return self.given_dtypes or (list(DTYPES) if self.parts else ["bf16"])

    def to_arguments(self) -> list[str]:
        """A command line that gives these options."""
        arguments = [f"--dtype={dtype}" for dtype in self.given_dtypes] + [f"--wan={self.wan}"] * bool(self.wan)
        if self.parts:
            arguments += ["--targets", f"--seeds={self.seeds}", *(f"--part={part}" for part in self.parts)]
        else:
            arguments += [f"--input={source.name}" for source in self.inputs] or [f"--input={NO_INPUT}"]
            arguments += [f"--only={contender.name}" for contender in self.contenders]
        if self.clip_steps:
            arguments += ["--clips", f"--seeds={self.seeds}", *(f"--steps={steps}" for steps in self.clip_steps)]
            arguments += [f"--start={DEFAULT_START if start is None else start}" for start in self.starts]
            arguments += [f"--early-limit={limit}" for limit in self.early_limits]
            arguments += [f"--plot={self.plot}"] if self.plot else []
        arguments += ["--library"] * self.library + ["--overhead"] * self.overhead
        arguments += [f"--rounds={self.rounds}", *["--proxy"] * self.proxy, *["--json"] * self.json]
        return [*arguments, "--", *map(str, self.captures)] if self.captures else arguments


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


def _inputs(items: list[str], other_work: bool) -> list[Input]:
    if NO_INPUT not in items:
        return [parse_input(item) for item in items]
    if len(items) > 1:
        raise ValueError(f"--input {NO_INPUT} contradicts the other inputs. Give it alone, or leave it out.")
    if not other_work:
        raise ValueError(f"--input {NO_INPUT} leaves nothing to measure. Add --clips or --overhead.")
    return []


def _steps(text: str) -> Steps:
    if "+" not in text:
        return Steps(_number("--steps", text, lowest=2, example=20))
    if not re.fullmatch(r"[1-9][0-9]{0,2}\+[1-9][0-9]{0,2}", text):
        raise ValueError(f"--steps cannot be {text!r}. Give each of two models from 1 to 999 steps, such as 2+2.")
    first, second = map(int, text.split("+"))
    return Steps(first + second, split=first)


def _start(text: str) -> float | None:
    if text == DEFAULT_START:
        return None
    if not 0 <= _real(text) < 1:
        raise ValueError(
            f"--start cannot be {text!r}. Give a share from 0 to below 1, such as 0.2, or {DEFAULT_START}."
        )
    return float(text)


def _early_limit(text: str) -> float:
    if not 0 < _real(text) <= 1:  # a limit of 0 would turn the guard off
        raise ValueError(f"--early-limit cannot be {text!r}. Give a relative error above 0 and up to 1, such as 0.05.")
    return float(text)


def _real(text: str) -> float:
    """NaN, which lies in no range, for what is not a number."""
    try:
        return float(text)
    except ValueError:
        return math.nan


def _plot_path(text: str) -> Path:
    path = Path(text)
    if path.suffix.lower() != ".png" or path.is_dir():
        raise ValueError(f"--plot cannot be {text!r}. Name a PNG file, such as clips.png.")
    if not path.parent.is_dir():
        raise ValueError(f"--plot cannot be {text!r}, as its folder does not exist. Make it, or choose another.")
    if importlib.util.find_spec("PIL") is None:
        raise ValueError("--plot needs Pillow, which is not installed. Run: pip install pillow")
    return path
