"""Finds room on the canvas for a WinnowAttention, which is larger than most of the nodes that it replaces."""

import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from .ui_graph import by_name, listed, objects

SIZE = (300, 370)  # with every widget showing
_COLLAPSED_WIDTH = 200
_TITLE_HEIGHT = 30  # the title bar is drawn above a node's position
_CELL = 500  # of the grid that indexes the nodes
_LARGEST = 5000  # a side counts up to this length, which bounds the work for each node
_FARTHEST = 1e9
_STEPS = range(-600, 601, 50)
_OFFSETS = sorted(itertools.product(_STEPS, _STEPS), key=lambda offset: offset[0] ** 2 + offset[1] ** 2)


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

    def place(self, node: dict[str, Any], old: dict[str, Any]) -> None:
        """Put `node` on the free spot nearest to `old`, which may be the node itself.

        It stays in the groups of `old`, since people bypass nodes by their group. With no room, it is collapsed.
        """
        groups = self._groups_of(_box(old))
        for cell in _box(node).cells():
            self._boxes[cell].pop(id(node), None)
        x, y = _numbers(old, "pos", 2)
        node["size"] = list(SIZE)
        for collapsed in (True,) if _is_collapsed(node) else (False, True):
            boxes = (_box_at(x + right, y + down, *SIZE, collapsed) for right, down in _OFFSETS)
            if box := next((box for box in boxes if self._is_free(box) and self._groups_of(box) == groups), None):
                break
        if box is None:
            node["pos"] = [x, y if node is old else y - _TITLE_HEIGHT]
        elif node is not old or (box.left, box.top) != (x, y - _TITLE_HEIGHT):
            node["pos"] = [box.left, box.top + _TITLE_HEIGHT]
        if collapsed:
            node["flags"] = by_name(node, "flags") | {"collapsed": True}
        self._add(node)

    def _add(self, node: dict[str, Any]) -> None:
        box = _box(node)
        for cell in box.cells():
            self._boxes[cell][id(node)] = box

    def _is_free(self, box: Box) -> bool:
        return not any(box.overlaps(other) for cell in box.cells() for other in self._boxes[cell].values())

    def _groups_of(self, box: Box) -> list[Box]:
        return [group for group in self._groups if group.holds_centre_of(box)]


def _box(node: dict[str, Any]) -> Box:
    (x, y), (width, height) = _numbers(node, "pos", 2), _numbers(node, "size", 2)
    return _box_at(x, y, width, height, _is_collapsed(node))


def _box_at(x: float, y: float, width: float, height: float, collapsed: bool) -> Box:
    if collapsed:
        width, height = min(width, _COLLAPSED_WIDTH), 0
    return Box(x, y - _TITLE_HEIGHT, x + width, y + height)


def _is_collapsed(node: dict[str, Any]) -> bool:
    return bool(by_name(node, "flags").get("collapsed"))


def _numbers(owner: dict[str, Any], key: str, count: int) -> list[float]:
    """Old saves hold a list of numbers as {"0": x, "1": y}."""
    value = owner.get(key)
    numbers = [*(value.values() if isinstance(value, dict) else listed(owner, key)), *[0] * count][:count]
    usable = all(isinstance(number, (int, float)) and abs(number) < _FARTHEST for number in numbers)
    return numbers if usable else [0] * count
