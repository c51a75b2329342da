"""Runs calls while Nsight Compute counts, for `projection`. Alone, it only compiles them and caches their inputs."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from ...cli.bench.measure import now, require_finite
from ..session import Session
from .activations import activations, add_choices
from .calls import USUAL

MARK = "erfinv"  # Nothing else launches this kernel, so it can end each counted call's part of the profile.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, USUAL)


def run(session: Session, args: argparse.Namespace) -> None:
    """Counts the first call of a run, and the last, which stands for all but the first."""
    with session.table("counted") as table:
        for source in args.input:
            with table.guard(input=source):
                (q, k, v), options = activations(session, source)
                for candidate in args.only:
                    with table.row(input=source, name=candidate.name) as row:
                        keys, attend = k.clone() if candidate.overwrites_k else k, candidate.start(options)
                        for _ in range(candidate.period):  # The first run compiles.
                            require_finite(attend(q, keys, v))
                        first, last = candidate.start(options), candidate.start(options)
                        for _ in range(candidate.period - 1):
                            last(q, keys, v)
                        counted = [last] if candidate.period == 1 else [first, last]
                        for attend in counted:
                            with counting(q.device) if q.is_cuda else nullcontext():
                                attend(q, keys, v)
                        row |= {"tokens": q.shape[1], "heads": q.shape[2], "period": candidate.period}
                        row["counted"] = len(counted)


@contextmanager
def counting(device: torch.device) -> Iterator[None]:
    mark = torch.zeros(1, device=device).erfinv_()
    now(device)
    torch.cuda.profiler.start()
    try:
        yield
        mark.erfinv_()
        now(device)
    except Exception as error:  # Its kernels have no mark, and would be counted for the next row.
        raise SystemExit(f"A counted call failed: {error}") from error
    finally:
        torch.cuda.profiler.stop()
