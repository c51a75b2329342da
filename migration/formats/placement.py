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
_SMALLEST_CELL = 512
_CROWD = 150  # with more nodes or groups nearby no room is sought, which bounds the work for each node
_FARTHEST = 1e9
_GAP = 10  # around a node that is moved
_REACH = 500
_STEPS = range(-_REACH, _REACH + 1, 50)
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

    def grown(self, margin: float) -> "Box":
        return Box(self.left - margin, self.top - margin, self.right + margin, self.bottom + margin)

    def moved(self, right: float, down: float) -> "Box":
        return Box(self.left + right, self.top + down, self.right + right, self.bottom + down)

    def cells(self, side: int) -> Iterator[tuple[int, int]]:
        columns = range(int(self.left // side), int(self.right // side) + 1)
        return itertools.product(columns, range(int(self.top // side), int(self.bottom // side) + 1))


class Grid:
    """A hierarchical grid: each box is filed in cells that are at least its size, so in no more than four."""

    def __init__(self) -> None:
        self._levels: dict[int, dict[tuple[int, int], dict[int, Box]]] = defaultdict(lambda: defaultdict(dict))

    def add(self, owner: object, box: Box) -> None:
        for cell in self._cells(box):
            cell[id(owner)] = box

    def remove(self, owner: object, box: Box) -> None:
        for cell in self._cells(box):
            cell.pop(id(owner), None)

    def near(self, box: Box) -> list[Box] | None:
        """The boxes that overlap `box`, or None in a crowd."""
        found: dict[int, Box] = {}
        for side, cells in self._levels.items():
            for cell in box.cells(side):
                found.update(itertools.islice(cells.get(cell, {}).items(), _CROWD + 1))
                if len(found) > _CROWD:
                    return None
        return list(filter(box.overlaps, found.values()))

    def _cells(self, box: Box) -> list[dict[int, Box]]:
        side = 2 ** math.ceil(math.log2(max(box.right - box.left, box.bottom - box.top, _SMALLEST_CELL)))
        return [self._levels[side][cell] for cell in box.cells(side)]


class Canvas:
    def __init__(self, graph: dict[str, Any]) -> None:
        self._nodes, self._groups = Grid(), Grid()
        for node in objects(graph, "nodes"):
            self._nodes.add(node, _box(node))
        for group in objects(graph, "groups"):
            x, y, width, height = _numbers(group, "bounding", 4)
            self._groups.add(group, Box(x, y, x + width, y + height))

    def resize(self, node: dict[str, Any]) -> None:
        """Give a converted node its size. If it does not fit there, it is moved a little, or else collapsed."""
        old = _box(node)
        self._nodes.remove(node, old)
        node["size"] = [min(max(_numbers(node, "size", 2)[0], SIZE[0]), 4 * SIZE[0]), SIZE[1]]
        if not self._move(node, old, [(0, 0)], 0) and not self._move(node, old, _SHORT_OFFSETS, _GAP):
            _collapse(node)
        self._nodes.add(node, _box(node))

    def place_beside(self, node: dict[str, Any], loader: dict[str, Any]) -> None:
        """Put a new node on the nearest free spot. In a crowd it is collapsed, and may cover others."""
        x, y = _numbers(loader, "pos", 2)
        node.update(pos=[x, y - _TITLE_HEIGHT], size=list(SIZE))
        if not self._move(node, _box(loader), _OFFSETS, _GAP):
            _collapse(node)
            self._move(node, _box(loader), _OFFSETS, _GAP)
        self._nodes.add(node, _box(node))

    def _move(self, node: dict[str, Any], home: Box, offsets: list[tuple[int, int]], gap: int) -> bool:
        """Move the node to the first free spot in the same groups as `home`: people bypass nodes by their group."""
        box, (x, y) = _box(node), _numbers(node, "pos", 2)
        area = box.grown(_REACH + _GAP)
        others, groups = self._nodes.near(area), self._groups.near(area)
        if others is None or groups is None:
            return False
        own_groups = [group.holds_centre_of(home) for group in groups]
        room, blocker = box.grown(gap), None
        for right, down in offsets:
            spot = room.moved(right, down)
            if blocker is None or not spot.overlaps(blocker):  # what was in the way at the last spot often still is
                blocker = next(filter(spot.overlaps, others), None)
            if blocker is None and [group.holds_centre_of(spot) for group in groups] == own_groups:
                if right or down:
                    node["pos"] = [x + right, y + down]
                return True
        return False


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
