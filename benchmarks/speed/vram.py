"""What `save_vram` saves and costs, and how many tokens fit under a cap, with random weights at real widths."""

import argparse
import gc
import os
import subprocess
import time
from collections.abc import Sequence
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
TURNS = 3, 2  # at each of those lengths; short runs vary more
CAP = 6 * 2**30
ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}  # ComfyUI's default
CASES = ("h3", "wan14b", "ltx2", "h3-int8", "wan14b-cap", "h3-cap", "ltx2-cap", "h3-lowvram")
WEIGHTS = {"int8": "int8", "lowvram": "offloaded"}
NOTE = (
    "Two layers, CFG 1, under ComfyUI's default allocator. kib is the peak's slope in KiB for each further token, and "
    "fixed_gb where that line starts. time is a step's with save_vram over that without, scaled to the model's depth, "
    "at 35,000 and 75,000 tokens, each the best of a few runs. fits is the most tokens that sample in 6 GiB beyond "
    "the weights."
)


class Line(NamedTuple):
    """A pass's peak bytes beyond the weights, by its latent frames."""

    slope: float
    start: float

    @classmethod
    def through(cls, rows: Sequence[Row]) -> "Line":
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
    lines: dict[str, tuple[Line, Line]] = {}  # of each model: whole, and in pieces
    with session.table("vram", NOTE) as table:
        for name in args.only:
            started, (family, _, case) = time.perf_counter(), name.partition("-")
            with table.row(name=name) as row:
                size = MODELS[family]
                model = RandomModel(size if session.on_gpu else size.tiny(), LAYERS, WEIGHTS.get(case, "bf16"))
                try:
                    if case != "cap" or family not in lines:
                        row["time_35k"], row["time_75k"], peaks = _times_and_peaks(model, session.on_gpu)
                        if peaks is not None:
                            row |= peaks[0].figures("_whole") | peaks[1].figures("")
                            lines[family if case == "cap" else name] = peaks
                    if case == "cap" and session.on_gpu:
                        row["fits_unpatched"] = _most_tokens(model, size, model.patcher, lines[family][0])
                        row["fits"] = _most_tokens(model, size, _patched(model, True), lines[family][1])
                finally:
                    model.unload()
            print(table.rows[-1], f"{time.perf_counter() - started:.1f} s", flush=True)


def _patched(model: "RandomModel", save_vram: bool) -> Any:
    from ...nodes import WinnowAttention

    return WinnowAttention.execute(model.patcher, **FIXED_DENSITY, save_vram=save_vram)[0]


def _times_and_peaks(model: "RandomModel", on_gpu: bool) -> tuple[float, float, tuple[Line, Line] | None]:
    """The ratio of the steps' times at each length, and on a GPU the peaks, whole and in pieces."""
    from ...patches.install import last_record

    # Both live until the end: when any clone is collected, ComfyUI unpins the offloaded weights for good.
    patchers = {save_vram: _patched(model, save_vram) for save_vram in (False, True)}

    def sample(frames: int, save_vram: bool) -> Row:
        patched = patchers[save_vram]
        row = model.sample(patched, (frames, *FRAME) if on_gpu else (frames // 8, 4, 4))
        _require_served(last_record(patched), in_pieces=save_vram and on_gpu)
        return row

    def best(frames: int, count: int) -> list[Row]:
        """Whole, and in pieces. The two take turns, and the first turn loads the kernels for this length."""
        turns = [[sample(frames, save_vram) for save_vram in patchers] for _ in range(count)]
        return [rows[-1] | {"seconds": min(row["seconds"] for row in rows)} for rows in zip(*turns, strict=True)]

    whole, pieces = zip(*map(best, FRAMES, TURNS), strict=True)
    short, long = (ours["seconds"] / due["seconds"] for ours, due in zip(pieces, whole, strict=True))
    return short, long, (Line.through(whole), Line.through(pieces)) if on_gpu else None


def _most_tokens(model: "RandomModel", size: ModelSize, patcher: Any, line: Line) -> int:
    """Starts at the length where the line meets the cap, and steps towards the limit until it has crossed it.

    A pass in which the kernels ran out of memory and fell back does not count as fitting.
    """
    from ...patches.install import last_record

    def fits(frames: int) -> bool:
        try:
            model.sample(patcher, (frames, *FRAME), steps=2)
        except torch.OutOfMemoryError:
            return False
        return (record := last_record(patcher)) is None or len(record.on(Route.SPARSE)) == 2 * LAYERS

    frames = int((CAP - line.start) / line.slope)
    gc.collect()
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_allocated() + CAP) / torch.cuda.mem_get_info()[1])
    try:
        if fits(frames):
            frames = next(more for more in range(frames, 2 * frames) if not fits(more + 1))
        else:
            frames = next(filter(fits, range(frames - 1, 0, -1)))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    return size._replace(grid=(frames, *FRAME)).tokens


def _require_served(record: Any, in_pieces: bool) -> None:
    served(record, LAYERS)
    if in_pieces and (record.saved_vram is None or record.saved_vram.whole):
        raise RuntimeError(f"It did not run in pieces: {record.saved_vram}")
