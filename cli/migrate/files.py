"""Reads a workflow from JSON, an image or a video, and writes one."""

import os
import shutil
import uuid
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


def check_destination(path: Path, source: Path) -> None:
    if path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"{path} is the original, which is never changed. Give -o another name.")
    if path.suffix.lower() in MEDIA_SUFFIXES or (path.exists() and not path.is_file()):
        raise ValueError(f"{path} is no JSON file. Give -o a name such as converted.json, or leave it out.")


def write_whole(path: Path, text: str) -> None:
    """A file that was there stays as it was until the new one is complete."""
    target = path.resolve()
    draft = target.with_name(f".winnow-{uuid.uuid4().hex}")
    try:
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
        draft.unlink(missing_ok=True)
