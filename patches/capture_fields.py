"""The fields of a capture's metadata, and what each may hold."""

import math
from collections.abc import Callable
from typing import Any, get_args

from ..sampling.tokens import Kind


def is_whole(value: Any, least: int) -> bool:
    return type(value) is int and least <= value < 2**63


def _is_scale(value: Any) -> bool:
    return (isinstance(value, float) and math.isfinite(value)) or is_whole(value, 0)


def _is_triple(value: Any) -> bool:
    return isinstance(value, list | tuple) and len(value) == 3


def _is_grid(value: Any) -> bool:
    return _is_triple(value) and all(is_whole(n, 1) for n in value)


def _is_span(value: Any) -> bool:
    return _is_triple(value) and is_whole(value[0], 0) and is_whole(value[1], 0) and value[2] in get_args(Kind)


def _are_spans(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(map(_is_span, value))


def _or_none(is_valid: Callable[[Any], bool]) -> Callable[[Any], bool]:
    return lambda value: value is None or is_valid(value)


_NAME = _or_none(lambda value: isinstance(value, str) and value.isprintable()), "a line of text"
_INDEX = _or_none(lambda value: is_whole(value, 0)), "a whole number from 0"
_COUNT = _or_none(lambda value: is_whole(value, 1)), "a whole number from 1"
# The metadata, each value as JSON: a test of it, and what the test asks for.
FIELDS: dict[str, tuple[Callable[[Any], bool], str]] = {
    "scale": (_or_none(_is_scale), "a finite number"),
    "spans": (_are_spans, "a list of [start, stop, kind]"),
    "grid": (_or_none(_is_grid), "[frames, rows, columns]"),
    "may_quantize": (lambda value: isinstance(value, bool), "true or false"),
    "family": _NAME,
    "model": _NAME,
    "layer": _INDEX,
    "layers": _COUNT,
    "step": _INDEX,
    "steps": _COUNT,
    "source_batch": _COUNT,
    "source_heads": _COUNT,
}
