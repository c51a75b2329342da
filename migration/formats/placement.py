"""Finds room on the canvas for a WinnowAttention, which is larger than most of the nodes that it replaces."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .ui_graph import by_name, listed, objects

SIZE = (270, 370)  # the least that shows every widget
_COLLAPSED_WIDTH = 200
_TITLE_HEIGHT = 30  # the title bar is drawn above a node's position
_CELL = 500  # of the grid that indexes the nodes
_LARGEST = 5000  # a side counts up to this length, which bounds the work for each node
_FARTHEST = 1e9
_GAP = 10  # around a node that is moved
_STEPS = range(-500, 501, 50)
_OFFSETS = sorted(itertools.product(_STEPS, _STEPS), key=lambda offset: math.hypot(*offset))
_SHORT_OFFSETS = [offset for offset in _OFFSETS if math.hypot(*offset) <= 200]  # farther, and the user would lose it


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box") -> bool:
        across = self.left < other.right and other.left < self.right
        return across and self.top < other.bottom and other.top < self.bottom

    def holds_centre_of(self, other: "Box") -> bool:
        x, y = (other.left + other.right) / 2, (other.top + other.bottom) / 2
        return self.left <= x < self.right and self.top <= y < self.bottom

    def with_gap(self) -> "Box":
        return Box(self.left - _GAP, self.top - _GAP, self.right + _GAP, self.bottom + _GAP)

    def cells(self) -> Iterator[tuple[int, int]]:
        columns = range(int(self.left // _CELL), int(min(self.right, self.left + _LARGEST) // _CELL) + 1)
        rows = range(int(self.top // _CELL), int(min(self.bottom, self.top + _LARGEST) // _CELL) + 1)
        return itertools.product(columns, rows)


class Canvas:
    def __init__(self, graph: dict[str, Any]) -> None:
        bounds = (_numbers(group, "bounding", 4) for group in objects(graph, "groups"))
        self._groups = [Box(x, y, x + width, y + height) for x, y, width, height in bounds]
        self._boxes: dict[tuple[int, int], dict[int, Box]] = defaultdict(dict)  # in each cell, by id() of the node
        for node in objects(graph, "nodes"):
            self._add(node)

    def resize(self, node: dict[str, Any]) -> None:
        """Give a converted node its size. If it does not fit there, it is moved a little, or else collapsed."""
        old = _box(node)
        for cell in old.cells():
            self._boxes[cell].pop(id(node), None)
        node["size"] = [max(_numbers(node, "size", 2)[0], SIZE[0]), SIZE[1]]
        new = _box(node)
        fits = not any(map(new.overlaps, self._near(new))) and self._groups_of(new) == self._groups_of(old)
        if not fits and not self._move(node, old, _SHORT_OFFSETS):
            _collapse(node)
        self._add(node)

    def place_beside(self, node: dict[str, Any], loader: dict[str, Any]) -> None:
        """Put a new node on the nearest free spot. In a crowd it is collapsed, and may cover others."""
        x, y = _numbers(loader, "pos", 2)
        node.update(pos=[x, y - _TITLE_HEIGHT], size=list(SIZE))
        if not self._move(node, _box(loader), _OFFSETS):
            _collapse(node)
            self._move(node, _box(loader), _OFFSETS)
        self._add(node)

    def _move(self, node: dict[str, Any], home: Box, offsets: list[tuple[int, int]]) -> bool:
        """Move the node to the first free spot in the same groups as `home`: people bypass nodes by their group."""
        groups, (x, y) = self._groups_of(home), _numbers(node, "pos", 2)
        for right, down in offsets:
            box = _box(node | {"pos": [x + right, y + down]})
            room = box.with_gap()
            if not any(map(room.overlaps, self._near(room))) and self._groups_of(box) == groups:
                node["pos"] = [x + right, y + down]
                return True
        return False

    def _add(self, node: dict[str, Any]) -> None:
        box = _box(node)
        for cell in box.cells():
            self._boxes[cell][id(node)] = box

    def _near(self, box: Box) -> Iterator[Box]:
        return (other for cell in box.cells() for other in self._boxes[cell].values())

    def _groups_of(self, box: Box) -> list[Box]:
        return [group for group in self._groups if group.holds_centre_of(box)]


def _box(node: dict[str, Any]) -> Box:
    (x, y), (width, height) = _numbers(node, "pos", 2), _numbers(node, "size", 2)
    if by_name(node, "flags").get("collapsed"):
        width, height = min(width, _COLLAPSED_WIDTH), 0
    return Box(x, y - _TITLE_HEIGHT, x + width, y + height)


def _collapse(node: dict[str, Any]) -> None:
    node["flags"] = by_name(node, "flags") | {"collapsed": True}


def _numbers(owner: dict[str, Any], key: str, count: int) -> list[float]:
    """Old saves hold a list of numbers as {"0": x, "1": y}."""
    value = owner.get(key)
    numbers = [*(value.values() if isinstance(value, dict) else listed(owner, key)), *[0] * count][:count]
    usable = all(isinstance(number, (int, float)) and abs(number) < _FARTHEST for number in numbers)
    return numbers if usable else [0] * count
