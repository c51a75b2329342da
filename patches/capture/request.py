"""What the user asked of one WinnowCapture node, and how much of its limit is left."""

import os
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

import folder_paths  # type: ignore[import-not-found]

from ...sampling.index_list import IndexList

MEGABYTE = 10**6
MOST_MEGABYTES = 10**6

DEFAULT_PREFIX = "winnow/capture"
FORBIDDEN = '<>:"|?*%'  # Windows forbids all but %, which would start a pattern such as %date%
# An empty name, one that Windows would shorten, or one that is a device there. ComfyUI checks for none of these.
BAD_NAME = re.compile(r"|.*[. ]|(con|prn|aux|nul|com\d|lpt\d) *(\..*)?", re.IGNORECASE)
MOST_BYTES = 160  # of the whole prefix: names may have 255


@dataclass(frozen=True)
class Prefix:
    """Folders, then the start of the files' names."""

    parts: tuple[str, ...]

    @classmethod
    def parse(cls, text: object) -> "Prefix":
        """Raises ValueError, naming the input. Both slashes separate, so that a workflow means the same everywhere."""
        if not isinstance(text, str) or not text.strip():
            raise _refusal("is empty")
        if odd := [char for char in text if char in FORBIDDEN or not char.isprintable()]:
            raise _refusal(f"cannot contain {odd[0]!r}")
        if len(text.encode()) > MOST_BYTES:
            raise _refusal(f"is longer than {MOST_BYTES} bytes")
        parts = re.split(r"[/\\]", text.strip())
        if bad := [part for part in parts if BAD_NAME.fullmatch(part)]:
            raise _refusal(f"cannot have {bad[0]!r} as the name of a folder or a file")
        prefix = cls(tuple(parts))
        prefix.folder()
        return prefix

    def folder(self) -> Path:
        """The folder, which may not exist yet. It is checked for links on every use, as ComfyUI 0.18 follows them."""
        output = Path(os.path.realpath(folder_paths.get_output_directory()))
        folder = Path(os.path.realpath(output.joinpath(*self.parts[:-1])))
        if not folder.is_relative_to(output):
            raise _refusal(f"leads through a link to {folder}")
        for place in (folder, *folder.parents):
            if os.path.lexists(place) and not os.path.isdir(place):
                raise _refusal(f"leads through {place}, which is not a folder")
        return folder

    def name(self, number: int, step: int, layer: int) -> str:
        return f"{self.parts[-1]}_{number:05}_step{step:02}_layer{layer:02}.safetensors"

    def next_number(self) -> int:
        """The number after those in the folder, which ComfyUI makes if it is missing."""
        output = os.path.abspath(folder_paths.get_output_directory())
        return folder_paths.get_save_image_path(os.path.join(*self.parts), output)[2]


def _refusal(fault: str) -> ValueError:
    return ValueError(f"filename_prefix {fault}. Give a name inside ComfyUI's output folder, such as {DEFAULT_PREFIX}.")


@dataclass(frozen=True, eq=False)
class CaptureRequest:
    """It lives until ComfyUI runs the node again, which a new seed does not cause. So the limit spans runs."""

    layers: IndexList
    steps: IndexList
    prefix: Prefix
    max_megabytes: float
    node: str | None = None  # its signature, by which the browser's message finds it
    saved: dict[Path, int] = field(default_factory=dict)  # each file's bytes

    @classmethod
    def from_inputs(cls, layers: str, steps: str, filename_prefix: str, max_megabytes: float) -> "CaptureRequest":
        """Raises ValueError, naming the input. ComfyUI checks typed values, but not those that come over a link."""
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
