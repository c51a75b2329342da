"""What the user asked of one WinnowCapture node, and how much of its limit is left."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .capture_names import Prefix
from .index_list import IndexList

MEGABYTE = 10**6
MOST_MEGABYTES = 10**6


@dataclass(frozen=True, eq=False)
class CaptureRequest:
    """It lives until the host runs the node again, which a new seed does not cause. So the limit spans runs."""

    layers: IndexList
    steps: IndexList
    prefix: Prefix
    max_megabytes: float
    saved: dict[Path, int] = field(default_factory=dict)  # each file's bytes

    @classmethod
    def from_inputs(cls, layers: str, steps: str, filename_prefix: str, max_megabytes: float) -> "CaptureRequest":
        """Raises ValueError, naming the input. The host checks typed values, but not those that come over a link."""
        if not (isinstance(max_megabytes, int | float) and 0 < max_megabytes <= MOST_MEGABYTES):
            raise ValueError(f"max_megabytes is {max_megabytes!r}. Give a number from 1 to {MOST_MEGABYTES}.")
        return cls(_or_all(layers, "layers"), _or_all(steps, "steps"), Prefix.parse(filename_prefix), max_megabytes)

    @property
    def limit(self) -> float:
        return self.max_megabytes * MEGABYTE

    def room(self) -> float:
        """In bytes. A file that the user has moved or deleted no longer counts."""
        return self.limit - sum(size for path, size in self.saved.items() if os.path.exists(path))


def _or_all(text: str, name: str) -> IndexList:
    named = IndexList.parse(text, name)
    return named if named.ranges else IndexList(((0, sys.maxsize),))
