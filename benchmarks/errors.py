"""The error and the density of single calls. Nothing here is timed."""

import argparse

from ..cli.bench.candidates import SparseRun
from ..cli.bench.measure import exact_sample
from .clips.scoring import audit_of
from .session import Session
from .speed.activations import activations, add_choices

ROWS = 4096
NOTE = f"A run's first call. The heads' detail errors on {ROWS:,} queries: their root mean square, mean and highest."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_choices(parser, ["balanced", "spark-20"])


def run(session: Session, args: argparse.Namespace) -> None:
    with session.table("errors", NOTE) as table:
        for source in args.input:
            with table.guard(input=source):
                (q, k, v), options = activations(session, source)
                exact = exact_sample((q, k, v), options, ROWS)
                for candidate in args.only:
                    with table.row(input=source, name=candidate.name) as row:
                        attend = candidate.start(options)
                        errors = exact.error_of(attend(q, k.clone(), v).transpose(1, 2))
                        row |= {"rms": float(errors.square().mean().sqrt()), "mean": float(errors.mean())}
                        row["highest"] = float(errors.max())
                        if isinstance(attend, SparseRun):
                            attend.run.record.close()
                            row |= audit_of(attend.run.record)
