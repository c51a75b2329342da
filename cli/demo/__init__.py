"""winnow demo: one clip from the toy model in real ComfyUI, dense and with each sparse method."""

import argparse
from pathlib import Path

from ..host import start_comfyui


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--out", type=Path, default=Path("winnow-demo"), metavar="DIR", help="where pictures go (default: winnow-demo)"
    )
    parser.add_argument("--steps", type=int, help="sampling steps (default: 20 on a GPU, 10 on the CPU)")
    parser.add_argument("--seed", type=int, default=0, help="picks the clip (default: 0)")


def run(args: argparse.Namespace) -> None:
    if args.steps is not None and not 1 <= args.steps <= 1000:
        raise ValueError(f"--steps is {args.steps}. Give a number from 1 to 1000, such as 20.")
    if not 0 <= args.seed < 2**64:
        raise ValueError(f"--seed is {args.seed}. Give a number from 0 to 2**64 - 1.")
    try:
        args.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise ValueError(f"Cannot make the folder {args.out}: {error.strerror}. Give another --out.") from error
    start_comfyui()
    from .compare import compare  # it imports the host

    compare(args.out, args.steps, args.seed)
