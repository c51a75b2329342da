"""Runs of tokens or of blocks, as (start, stop) pairs that ascend and never touch."""

import operator
from collections.abc import Iterable
from typing import Any

from .operands import cdiv

Spans = tuple[tuple[int, int], ...]


def checked_spans(spans: Any, name: str = "protected") -> Spans:
    problem = f"{name} is {spans!r}. Give (start, stop) pairs of token numbers from 0, such as [(0, 256)]."
    try:
        pairs = [(operator.index(start), operator.index(stop)) for start, stop in spans]
    except (TypeError, ValueError) as error:
        raise ValueError(problem) from error
    if not all(0 <= start <= stop for start, stop in pairs):
        raise ValueError(problem)
    return merged(pairs)


def merged(pairs: Iterable[tuple[int, int]]) -> Spans:
    spans: list[tuple[int, int]] = []
    for start, stop in sorted(pairs):
        if spans and start <= spans[-1][1]:
            spans[-1] = spans[-1][0], max(stop, spans[-1][1])
        elif start < stop:
            spans.append((start, stop))
    return tuple(spans)


def clipped(spans: Spans, length: int) -> Spans:
    return merged((start, min(stop, length)) for start, stop in spans)


def touched_blocks(spans: Spans, block: int) -> Spans:
    return merged((start // block, cdiv(stop, block)) for start, stop in spans)


def total(spans: Spans) -> int:
    return sum(stop - start for start, stop in spans)
