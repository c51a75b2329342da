"""What compiling costs on the node's default path, with an empty Triton cache."""

import argparse
import os
import tempfile
from pathlib import Path

import torch

from ...cli.bench.candidates import CANDIDATES
from ...cli.bench.measure import now
from ...sampling.plan_cache import LONGEST_LIFETIME
from ..clips.jobs import GRID, Grid, Job
from ..session import Session

HEADS, HEAD_DIM = 12, 128  # Wan 1.3B
# Shorter and longer. Their tokens are odd, a power of two, and multiples of 4 and of 16.
NEW_GRIDS = ((13, 27, 35), (16, 32, 32), (21, 39, 60), (21, 45, 80))


def run(session: Session, args: argparse.Namespace) -> None:
    note = f"A run's calls up to its second plan, on {os.cpu_count()} cores; then {len(NEW_GRIDS)} new lengths."
    with tempfile.TemporaryDirectory() as cache, session.table("first run", note) as table, table.row() as row:
        os.environ["TRITON_CACHE_DIR"] = cache
        os.environ.pop("TRITON_DISABLE_LINE_INFO", None)  # Users have line information on, and it takes time.
        row["seconds"] = _seconds(session, GRID) - _seconds(session, GRID)
        row["compiled"] = len(list(Path(cache).rglob("*.cubin")))
        if session.on_gpu and not row["compiled"]:
            raise RuntimeError("The first call put no kernel in the empty cache.")
        before = set(Path(cache).rglob("*.cubin"))
        for grid in NEW_GRIDS:
            _seconds(session, grid)
        new = [path.stem for path in Path(cache).rglob("*.cubin") if path not in before]
        row |= {"for_new_lengths": len(new), "which": " ".join(sorted(set(new)))}


def _seconds(session: Session, grid: Grid) -> float:
    job = Job("toy", 1, grid=grid).fitted(session)
    shape = (3, 1, job.tokens, HEADS if session.on_gpu else 1, HEAD_DIM)
    qkv = torch.randn(shape, device=session.device, dtype=torch.bfloat16)
    attend, start = CANDIDATES["balanced"].start(job.options), now(session.device)
    for _ in range(LONGEST_LIFETIME + 1):
        attend(*qkv)
    return now(session.device) - start
