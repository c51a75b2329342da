"""Runs each call once while Nsight Compute counts. `projection` starts this, and pairs its rows with the counters."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ...cli.bench.measure import now, require_finite
from ..session import Session
from .activations import activations, add_choices
from .calls import USUAL

MARK = "erfinv"  # Nothing else launches this kernel, so it can end each row's part of the profile.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, USUAL)


def run(session: Session, args: argparse.Namespace) -> None:
    with session.table("counted") as table:
        for source in args.input:
            with table.guard(input=source):
                qkv, options = activations(session, source)
                for candidate in args.only:
                    with table.row(input=source, name=candidate.name) as row:
                        q, k, v = qkv
                        k = k.clone() if candidate.overwrites_k else k
                        require_finite(candidate.start(options)(q, k, v))  # The first call compiles.
                        attend = candidate.start(options)
                        row |= {"tokens": q.shape[1], "heads": q.shape[2], "calls": candidate.period}
                        with counting(session.device) if session.on_gpu else nullcontext():
                            for _ in range(candidate.period):
                                attend(q, k, v)


@contextmanager
def counting(device: torch.device) -> Iterator[None]:
    mark = torch.zeros(1, device=device).erfinv_()
    now(device)
    torch.cuda.empty_cache()  # Nsight Compute saves all allocated memory before it replays a kernel.
    torch.cuda.profiler.start()
    try:
        yield
        mark.erfinv_()
        now(device)
    except Exception as error:  # Its kernels have no mark, and would be counted for the next row.
        raise SystemExit(f"A counted call failed: {error}") from error
    finally:
        torch.cuda.profiler.stop()
