"""The attentions that a benchmark can be asked for: those of `winnow bench`, and any DENSITY:LIMIT."""

import argparse
from collections.abc import Sequence

from ..cli.bench.candidates import CALLS_PER_PLAN, CANDIDATES, Candidate, sparse_candidate


def candidate_named(name: str) -> Candidate:
    if name in CANDIDATES:
        return CANDIDATES[name]
    density, limit = map(float, name.split(":"))  # argparse reports the ValueError of any other name
    return sparse_candidate(name, name, CALLS_PER_PLAN, quality="custom", density=density, error_limit=limit)


def add_only(parser: argparse.ArgumentParser, usual: Sequence[str]) -> None:
    known = f"{', '.join(CANDIDATES)}, or a DENSITY:LIMIT such as 0.05:0.2 (default: {' '.join(usual)})"
    default = list(map(candidate_named, usual))
    parser.add_argument("--only", nargs="+", type=candidate_named, default=default, metavar="NAME", help=known)
