"""Finds room on the canvas for a new node."""

import itertools
from collections.abc import Iterator
from typing import Any

from .ui_graph import listed

SIZE = (300, 370)  # WinnowAttention with every widget showing
_GAP = 60  # more than a title bar, which is drawn above a node's position
_CELL = 50
_LARGEST = 1000  # of a side, as far as other nodes go: it bounds the work for each
_FARTHEST = 1e9


def pair(node: dict[str, Any], key: str) -> tuple[float, float]:
    """`pos` or `size`, which old saves hold as {"0": x, "1": y}."""
    value = node.get(key)
    numbers = list(value.values()) if isinstance(value, dict) else listed(node, key)
    x, y, *_ = [*numbers, 0, 0]
    if all(isinstance(number, (int, float)) and abs(number) < _FARTHEST for number in (x, y)):
        return x, y
    return 0, 0


class Canvas:
    """The cells of a coarse grid that nodes cover."""

    def __init__(self, nodes: list[dict[str, Any]]) -> None:
        self._covered = {cell for node in nodes for cell in _cells(*pair(node, "pos"), *pair(node, "size"))}

    def place_beside(self, node: dict[str, Any]) -> list[float]:
        """The nearest free spot. In a crowd it may cover other nodes, but never `node`."""
        (x, y), (width, height) = pair(node, "pos"), pair(node, "size")
        spots = [
            spot
            for gap in range(_GAP, 12 * _GAP, 2 * _GAP)
            for spot in (
                [x + width + gap, y],
                [x, y + height + gap + _GAP],
                [x, y - SIZE[1] - gap - _GAP],
                [x - SIZE[0] - gap, y],
            )
        ]
        spot = next((spot for spot in spots if self._covered.isdisjoint(_cells(spot[0], spot[1], *SIZE))), spots[0])
        self._covered.update(_cells(spot[0], spot[1], *SIZE))
        return spot


def _cells(x: float, y: float, width: float, height: float) -> Iterator[tuple[int, int]]:
    columns = range(int(x // _CELL), int((x + min(width, _LARGEST)) // _CELL) + 1)
    rows = range(int(y // _CELL) - 1, int((y + min(height, _LARGEST)) // _CELL) + 1)
    return itertools.product(columns, rows)
