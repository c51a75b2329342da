"""Reads a workflow from JSON or a PNG, and writes one."""

import os
import shutil
import uuid
from io import BufferedReader
from pathlib import Path
from typing import Any

from ...migration.parsing import MAX_BYTES, parse_json

PNG_SIGNATURE = b"\x89PNG"
PNG_KEYS = ("workflow", "prompt")  # the UI's format first, as it also has the layout


def read_workflow(path: Path) -> Any:
    try:
        with path.open("rb") as file:
            return parse_json(_png_text(file) if file.peek().startswith(PNG_SIGNATURE) else file.read(MAX_BYTES + 1))
    except OSError as error:
        raise ValueError(f"It cannot be read ({error.strerror or error}). Name a JSON or PNG file.") from None


def _png_text(file: BufferedReader) -> str:
    from PIL import PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = MAX_BYTES  # editors compress the text, and Pillow then takes only 1 MB
    try:
        image = PngImagePlugin.PngImageFile(file)
        texts: dict[Any, Any] = image.info
        if not any(key in texts for key in PNG_KEYS):  # an animated one has them after its frames, in ComfyUI's chunks
            image.seek(image.n_frames - 1)
            image.load()
            texts = dict(image.text)
            own = (data.decode("latin-1").partition("\0") for kind, data, *_ in image.private_chunks if kind == b"comf")
            texts.update((key, text) for key, _, text in own)
    except (SyntaxError, EOFError, OSError, ValueError) as error:
        raise ValueError(f"This PNG is cut off or damaged ({error}). Copy it again, or give the JSON.") from None
    if text := next(filter(None, map(texts.get, PNG_KEYS)), None):
        return str(text)
    raise ValueError("This PNG holds no workflow: editors and web sites remove it. Give the file that ComfyUI saved.")


def check_destination(path: Path, source: Path) -> None:
    if path.exists() and source.exists() and path.samefile(source):
        raise ValueError(f"{path} is the original, which is never changed. Give -o another name.")
    if path.suffix.lower() == ".png" or (path.exists() and not path.is_file()):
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
