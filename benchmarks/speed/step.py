"""Whole sampling steps in ComfyUI, with random weights at real sizes: unpatched, with each rival, and with Winnow."""

import argparse

from ...cli.host import start_comfyui
from ..session import Session
from .model_sizes import MODELS

ROWS = ("unpatched", "sage", "kitchen-int8", "kitchen-top20", "winnow", "winnow-dense", "winnow-sla")
NOTE = (
    "Random weights, so this shows speed and not quality; Winnow keeps balanced's density, and its audit runs. "
    "bf16, CFG 1, the mean of four steps after the first. Where fewer layers ran than the model has, their time and "
    "weights are scaled up, but not their plans. VRAM is PyTorch's peak over all five steps, in GB."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
    parser.add_argument("--only", nargs="+", choices=ROWS, default=list(ROWS[:5]))
    parser.add_argument("--layers", type=int, choices=range(1, 100), default=4, metavar="N", help="to run (default: 4)")


def run(session: Session, args: argparse.Namespace) -> None:
    start_comfyui()
    from .random_model import RandomModel  # It imports ComfyUI.

    with session.table("step", NOTE) as table:
        for name in args.models:
            with table.guard(model=name):
                size = MODELS[name] if session.on_gpu else MODELS[name].tiny()
                model, unpatched = RandomModel(size, min(size.layers, args.layers)), None
                for attention in args.only:
                    with table.row(model=name, name=attention) as row:
                        row |= model.measure(attention)
                        unpatched = row["seconds"] if attention == "unpatched" else unpatched
                        row["speed"] = unpatched and unpatched / row["seconds"]
                model.unload()
