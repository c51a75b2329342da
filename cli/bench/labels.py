"""Finds room for a plot's labels."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Point = tuple[float, float]

MARKER_ROOM, LINE_ROOM, LABEL_GAP = 8, 2, 3  # pixels kept clear
DISTANCES = range(12, 200, 10)  # from a point to its label, nearest first
DIRECTIONS = ((1, 0), (-1, 0), (0, -1), (0, 1), (1, 1), (-1, -1), (1, -1), (-1, 1))


class Box(NamedTuple):
    left: float
    top: float
    right: float
    bottom: float

    def overlaps(self, other: "Box", gap: float = 0) -> bool:
        across = self.left - gap < other.right and other.left < self.right + gap
        return across and self.top - gap < other.bottom and other.top < self.bottom + gap

    def nearest(self, point: Point) -> Point:
        return min(max(point[0], self.left), self.right), min(max(point[1], self.top), self.bottom)


def place(
    points: Sequence[Point], sizes: Sequence[Point], lines: Sequence[tuple[Point, Point]], area: Box
) -> list[Box]:
    """A box of each size inside `area`, as near its point as it can be without covering a point, a line or a box."""
    taken = [_around(point, MARKER_ROOM) for point in points]
    taken += [_around(point, LINE_ROOM) for line in lines for point in _along(*line)]
    boxes = []
    for point, size in zip(points, sizes, strict=True):
        near = list(_candidates(point, size, area))
        free = (box for box in near if not any(box.overlaps(other, LABEL_GAP) for other in taken))
        boxes.append(next(free, near[0]))
        taken.append(boxes[-1])
    return boxes


def _around(point: Point, room: float) -> Box:
    return Box(point[0] - room, point[1] - room, point[0] + room, point[1] + room)


def _along(start: Point, end: Point) -> Iterator[Point]:
    pieces = 1 + int(math.dist(start, end) / (2 * LINE_ROOM))
    for share in (piece / pieces for piece in range(pieces + 1)):
        yield start[0] + share * (end[0] - start[0]), start[1] + share * (end[1] - start[1])


def _candidates(point: Point, size: Point, area: Box) -> Iterator[Box]:
    width, height = size
    for distance, (across, down) in itertools.product(DISTANCES, DIRECTIONS):
        reach = distance / math.hypot(across, down)
        left = point[0] + across * reach + (across - 1) * width / 2
        top = point[1] + down * reach + (down - 1) * height / 2
        left = min(max(left, area.left + LABEL_GAP), area.right - LABEL_GAP - width)
        top = min(max(top, area.top + LABEL_GAP), area.bottom - LABEL_GAP - height)
        yield Box(left, top, left + width, top + height)
