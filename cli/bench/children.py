"""Measures one part of --targets in a process of its own, which sends each table as soon as it is done."""

import os
import pickle
import subprocess
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence

from ...patches.environment import COMMAND
from .results import Table

MARK = "WINNOW_TARGETS_CHILD"
TAG = "winnow-table:"  # libraries may print to standard output too


def bench_command(arguments: Sequence[str]) -> list[str]:
    return [*COMMAND, "bench", *arguments]


def is_child() -> bool:
    return MARK in os.environ


def send(tables: Iterable[Table]) -> None:
    for table in tables:
        print(TAG + pickle.dumps(table).hex(), flush=True)


def receive(arguments: Sequence[str], environment: Mapping[str, str]) -> Iterator[Table]:
    command, variables = bench_command(arguments), {**environment, MARK: "1"}
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True, errors="replace") as child:
        for line in child.stdout or ():
            said, _, table = line.partition(TAG)
            sys.stderr.write(said)
            if table:
                yield pickle.loads(bytes.fromhex(table))
    if child.returncode:
        raise ValueError(f"its process ended with status {child.returncode}")
