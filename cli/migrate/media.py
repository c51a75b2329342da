"""Finds the workflow that ComfyUI or VideoHelperSuite saved inside an image or a video. It decodes no picture."""

import contextlib
import os
import re
import struct
import warnings
from io import BufferedReader
from typing import Any

from ...migration.parsing import MAX_BYTES, check_size, parse_json

SIGNATURES = {"PNG": rb"\x89PNG", "WebP": rb"RIFF....WEBP", "MP4": rb"....ftyp", "WebM": rb"\x1a\x45\xdf\xa3"}
KEYS = ("workflow", "prompt")  # the UI's format first, as it also has the layout


def media_format(head: bytes) -> str | None:
    return next((kind for kind, signature in SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def embedded_workflow(file: BufferedReader, kind: str) -> Any:
    try:
        tags = _png_tags(file) if kind == "PNG" else _webp_tags(file) if kind == "WebP" else _video_tags(file, kind)
    except ImportError as error:
        raise ValueError(f"This Python cannot read {kind} files ({error}). Use ComfyUI's own Python.") from None
    except (SyntaxError, EOFError, struct.error, OSError, ValueError) as error:
        raise ValueError(f"This {kind} is cut off or damaged ({error}). Copy it again, or give the JSON.") from None
    for found in map(tags.get, KEYS):
        for _ in range(2):  # some releases of VideoHelperSuite wrote JSON text inside JSON text
            found = parse_json(found) if found and isinstance(found, str) else found
        if found:
            return found
    raise ValueError(
        f"This {kind} holds no workflow: editors and web sites remove it. Give the file that ComfyUI saved."
    )


def _png_tags(file: BufferedReader) -> dict[Any, Any]:
    """Steps from chunk to chunk, since the text may come after the pixels."""
    from PIL import PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = MAX_BYTES  # editors compress the text, and Pillow then takes only 1 MB
    file.seek(8)
    chunks = PngImagePlugin.PngStream(file)
    while not chunks.im_text.get(KEYS[0]):
        kind, start, length = chunks.read()
        if kind == b"IEND":
            break
        if kind in (b"tEXt", b"zTXt", b"iTXt", b"comf"):  # the last is ComfyUI's tEXt in an animated PNG
            check_size(length)
            chunks.crc(kind, chunks.call(b"tEXt" if kind == b"comf" else kind, start, length))
        else:
            file.seek(length + 4, os.SEEK_CUR)
    return chunks.im_text


def _webp_tags(file: BufferedReader) -> dict[str, Any]:
    """Each is a field of the form `workflow:{...}` in the EXIF chunk."""
    from PIL import Image

    exif, end = Image.Exif(), 8 + struct.unpack("<4xI4x", file.read(12))[0]
    if os.fstat(file.fileno()).st_size < end:
        raise EOFError("it is shorter than its header says")
    while file.tell() < end:
        kind, length = struct.unpack("<4sI", file.read(8))
        if kind == b"EXIF":
            check_size(length)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # Pillow warns of a damaged field, and leaves it out
                exif.load(file.read(length))
                fields = [str(field).partition(":") for field in exif.values()]
            return {key.lower(): text for key, _, text in fields}
        file.seek(length + length % 2, os.SEEK_CUR)
    return {}


def _video_tags(file: BufferedReader, kind: str) -> dict[str, Any]:
    import av

    # Before 19, PyAV refuses the whole file over one tag that is not UTF-8. From 19 it has no such option.
    lenient: dict[str, Any] = {"metadata_errors": "replace"} if int(av.__version__.partition(".")[0]) < 19 else {}
    try:
        with av.open(file, "r", format=kind.lower(), **lenient) as video:
            tags: dict[str, Any] = {key.lower(): text for key, text in video.metadata.items()}
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    with contextlib.suppress(ValueError):  # VideoHelperSuite puts both into the comment, which may also be plain text
        if isinstance(comment := parse_json(tags.get("comment", "")), dict):
            return comment | tags
    return tags
