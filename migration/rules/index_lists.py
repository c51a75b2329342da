"""Writes dense_steps and dense_layers from the old nodes' lists and counts."""

import re

from ..text import one_line
from .saved import SavedValues, Unconvertible

_ITEM = re.compile(r"(-?[0-9]{1,9})(?:-(-?[0-9]{1,9}))?")
_SPELLED_OUT = 4  # `-2, -1` reads better than `-2--1`


def read_list(old: SavedValues, name: str, base: int = 0) -> str:
    """The old list `name`, whose first index is `base`, counted from 0. Negative indices count from the end."""
    text = " ".join(old.text(name).split())
    items = []
    for item in re.sub(r"(?<=[0-9]) ?- ", "-", text).replace(",", " ").replace(";", " ").split():
        match = _ITEM.fullmatch(item)
        if match is None:
            raise Unconvertible(f"{name} is '{one_line(text)}', which is not a list of numbers and ranges")
        low, high = sorted((int(match[1]), int(match[2] or match[1])), key=lambda index: (index < 0, index))
        if 0 <= high < base:
            continue
        low, high = (index if index < 0 else max(index - base, 0) for index in (low, high))
        items.append(_span(low, high))
    return joined(*items)


def first(count: int) -> str:
    return _span(0, count - 1) if count else ""


def last(count: int) -> str:
    return _span(-count, -1) if count > _SPELLED_OUT else joined(*map(str, range(-count, 0)))


def joined(*lists: str) -> str:
    return ", ".join(filter(None, lists))


def _span(low: int, high: int) -> str:
    return str(low) if low == high else f"{low}-{high}"
