"""`winnow bench`, as a command that `--geforce` applies to."""

import argparse

from ..cli import bench
from .session import Session

add_arguments = bench.add_arguments


def run(session: Session, args: argparse.Namespace) -> None:
    bench.run(args)
