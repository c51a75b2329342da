"""Reads a workflow from JSON, an image or a video, and writes one."""

import contextlib
import os
import shutil
import uuid
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...migration.parsing import MAX_BYTES, parse_json
from .media import embedded_workflow, media_format

MEDIA_SUFFIXES = (".png", ".webp", ".mp4", ".mov", ".webm", ".mkv")


def read_workflow(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            kind = media_format(file.peek())
            return embedded_workflow(file, kind) if kind else parse_json(file.read(MAX_BYTES + 1))
    except OSError as error:
        cause = error.strerror or error
        raise ValueError(f"It cannot be read ({cause}). Name a JSON, PNG, WebP, MP4 or WebM file.") from None


def destinations(inputs: list[Path], folder: Path) -> dict[Path, Path]:
    """The file in `folder` for each of `inputs`, and for each file under those that are folders."""
    if folder.is_file():
        raise ValueError(f"{folder} is a file, and several workflows need a folder. Give -o another name.")
    names = {}
    for source in inputs:
        if not source.is_dir():
            names[source] = Path(source.name)
            continue
        found = [path for path in sorted(source.rglob("*")) if path.suffix.lower() in (".json", *MEDIA_SUFFIXES)]
        found = [path for path in found if path.is_file() and not path.name.startswith(".")]
        if source.resolve() in folder.resolve().parents:  # which holds the results of an earlier run
            found = [path for path in found if folder.resolve() not in path.resolve().parents]
        if not found:
            raise ValueError(f"{source} has no JSON, PNG, WebP, MP4 or WebM file in it. Name another folder.")
        names |= {path: path.relative_to(source) for path in found}
    # A video and its picture often have the same stem, so each keeps its suffix.
    return {path: folder / (name if name.suffix.lower() == ".json" else f"{name}.json") for path, name in names.items()}


def check_destinations(targets: Mapping[Path, Path]) -> None:
    """Refuses, before anything is written, to replace an input or to write one file twice."""
    originals = {_identity(source) for source in targets if source.exists()}
    sources: dict[str, Path] = {}
    for source, path in targets.items():
        if path.exists() and _identity(path) in originals:
            raise ValueError(f"{path} is the original, which is never changed. Give -o another name.")
        if path.suffix.lower() in MEDIA_SUFFIXES or (path.exists() and not path.is_file()):
            raise ValueError(f"{path} is no JSON file. Give -o a name such as converted.json, or leave it out.")
        other = sources.setdefault(str(path).casefold(), source)  # as most disks on Windows and macOS compare names
        if other.resolve() != source.resolve():
            raise ValueError(f"{other} and {source} would both become {path}. Convert them into different folders.")


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name and link of a file."""
    status = path.stat()
    return status.st_dev, status.st_ino


def write_whole(path: Path, text: str, make_folder: bool = False) -> None:
    """A file that was there stays as it was until the new one is complete."""
    target = path.resolve()
    draft = target.with_name(f".winnow-{uuid.uuid4().hex}")
    try:
        if make_folder:
            target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("x", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        draft.replace(target)
    except OSError as error:
        raise ValueError(f"{path} was not written ({error.strerror}). Choose a writable folder with room.") from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()
