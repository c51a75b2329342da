"""What `save_vram` saves and costs, and how many tokens fit under a cap, with random weights at real widths."""

import argparse
import bisect
import gc
import os
import subprocess
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from ...cli.host import start_comfyui
from ...sampling.record import Route
from ..session import Row, Session
from .model_sizes import FIXED_DENSITY, MODELS, ModelSize, served

if TYPE_CHECKING:
    from .random_model import RandomModel

LAYERS = 2
FRAME = 30, 52  # the tokens of one latent frame: 832x480 for Wan
FRAMES = 22, 48  # about 35,000 and 75,000 tokens
ROUNDS = 2  # for the cases with a target, which come first and may compile; the faster one counts
CAP = 6 * 2**30
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}  # ComfyUI's default
CASES = {"h3": "bf16", "wan14b": "bf16", "ltx2": "bf16", "h3-int8": "int8", "h3-lowvram": "offloaded"}
NOTE = (
    "Two layers, CFG 1, under ComfyUI's default allocator. kib is the peak's slope in KiB for each further token, and "
    "fixed_gb where that line starts. time is a step's with save_vram over that without, scaled to the model's depth, "
    "at 35,000 and 75,000 tokens. fits is the most tokens that sample in 6 GiB beyond the weights."
)


class Line(NamedTuple):
    """A pass's peak bytes beyond the weights, by its latent frames."""

    slope: float
    start: float

    @classmethod
    def through(cls, rows: list[Row]) -> "Line":
        short, long = (row["beyond_weights"] * 1e9 for row in rows)
        slope = (long - short) / (FRAMES[1] - FRAMES[0])
        return cls(slope, short - slope * FRAMES[0])

    def figures(self, suffix: str) -> Row:
        return {f"kib{suffix}": self.slope / FRAME[0] / FRAME[1] / 1024, f"fixed_gb{suffix}": self.start / 1e9}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=CASES, default=list(CASES))


def run(session: Session, args: argparse.Namespace) -> None:
    if session.on_gpu and not ALLOCATOR.keys() <= os.environ.keys():  # PyTorch reads it as it is imported.
        command = session.command("vram", "--only", *args.only)
        session.failed = subprocess.call(command, env=os.environ | ALLOCATOR) != 0
        return
    start_comfyui()
    from .random_model import RandomModel  # It imports ComfyUI.

    gc.freeze()  # Each pass starts with a collection, which would scan every object of ComfyUI's.
    with session.table("vram", NOTE) as table:
        for name in args.only:
            with table.guard(name=name):
                size = MODELS[name.partition("-")[0]]
                model = RandomModel(size if session.on_gpu else size.tiny(), LAYERS, CASES[name])
                with table.row(name=name) as row:
                    row |= _measure(model, size, session.on_gpu, is_target=CASES[name] == "bf16")
                print(table.rows[-1], flush=True)
                model.unload()


def _measure(model: "RandomModel", size: ModelSize, on_gpu: bool, is_target: bool) -> Row:
    from ...nodes import WinnowAttention
    from ...patches.install import last_record

    patched = {on: WinnowAttention.execute(model.patcher, **FIXED_DENSITY, save_vram=on)[0] for on in (False, True)}
    rows: dict[bool, list[Row]] = {False: [], True: []}
    for frames in FRAMES:
        grid = (frames, *FRAME) if on_gpu else (frames // 8, 4, 4)
        rounds = [{on: model.sample(patched[on], grid) for on in patched} for _ in range(ROUNDS if is_target else 1)]
        for on in patched:
            rows[on].append(rounds[-1][on] | {"seconds": min(one[on]["seconds"] for one in rounds)})
            _require_served(last_record(patched[on]), in_pieces=on and on_gpu)
    short, long = (ours["seconds"] / due["seconds"] for ours, due in zip(rows[True], rows[False], strict=True))
    row: Row = {"time_35k": short, "time_75k": long}
    if not on_gpu:
        return row
    whole, pieces = Line.through(rows[False]), Line.through(rows[True])
    row |= whole.figures("_whole") | pieces.figures("")
    if is_target:
        for column, patcher, line in (("fits_unpatched", model.patcher, whole), ("fits", patched[True], pieces)):
            most = _most_frames(model, patcher, line)
            row[column] = most and size._replace(grid=(most, *FRAME)).tokens
    return row


def _most_frames(model: "RandomModel", patcher: Any, line: Line) -> int | None:
    """Bisects around the length at which the line meets the cap. None if the limit is not near there.

    A pass in which the kernels ran out of memory and fell back does not count as fitting.
    """
    from ...patches.install import last_record

    def fails(frames: int) -> bool:
        try:
            model.sample(patcher, (frames, *FRAME), steps=2)
        except torch.OutOfMemoryError:
            return True
        return (record := last_record(patcher)) is not None and len(record.on(Route.SPARSE)) < 2 * LAYERS

    guess = (CAP - line.start) / line.slope
    lengths = range(int(0.85 * guess), int(1.1 * guess))
    gc.collect()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + CAP) / torch.cuda.mem_get_info()[1])
    try:
        fitting = bisect.bisect(lengths, False, key=fails)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return lengths[fitting - 1] if 0 < fitting < len(lengths) else None


def _require_served(record: Any, in_pieces: bool) -> None:
    served(record, LAYERS)
    if in_pieces and (record.saved_vram is None or record.saved_vram.whole):
        raise RuntimeError(f"It did not run in pieces: {record.saved_vram}")
