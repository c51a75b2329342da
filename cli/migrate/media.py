"""Finds the workflow that ComfyUI or VideoHelperSuite saved inside an image or a video."""

import contextlib
import re
from io import BufferedReader
from typing import Any

from ...migration.parsing import MAX_BYTES, parse_json

SIGNATURES = {"PNG": rb"\x89PNG", "WebP": rb"RIFF....WEBP", "MP4": rb"....ftyp", "WebM": rb"\x1a\x45\xdf\xa3"}
KEYS = ("workflow", "prompt")  # the UI's format first, as it also has the layout


def media_format(head: bytes) -> str | None:
    return next((kind for kind, signature in SIGNATURES.items() if re.match(signature, head, re.DOTALL)), None)


def embedded_workflow(file: BufferedReader, kind: str) -> Any:
    try:
        tags = _png_tags(file) if kind == "PNG" else _webp_tags(file) if kind == "WebP" else _video_tags(file, kind)
    except ImportError as error:
        raise ValueError(f"This Python cannot read {kind} files ({error}). Use ComfyUI's own Python.") from None
    except (SyntaxError, EOFError, OSError, ValueError) as error:
        raise ValueError(f"This {kind} is cut off or damaged ({error}). Copy it again, or give the JSON.") from None
    if found := next(filter(None, map(tags.get, KEYS)), None):
        return parse_json(found) if isinstance(found, str) else found
    raise ValueError(
        f"This {kind} holds no workflow: editors and web sites remove it. Give the file that ComfyUI saved."
    )


def _png_tags(file: BufferedReader) -> dict[Any, Any]:
    from PIL import PngImagePlugin

    PngImagePlugin.MAX_TEXT_CHUNK = MAX_BYTES  # editors compress the text, and Pillow then takes only 1 MB
    image = PngImagePlugin.PngImageFile(file)
    if any(key in image.info for key in KEYS):
        return image.info
    image.seek(image.n_frames - 1)  # an animated one has them after its frames, in chunks of ComfyUI's own
    image.load()
    own = (data.decode("latin-1").partition("\0") for kind, data, *_ in image.private_chunks if kind == b"comf")
    return dict(image.text) | {key: text for key, _, text in own}


def _webp_tags(file: BufferedReader) -> dict[str, Any]:
    """Each is an EXIF field of the form `workflow:{...}`."""
    from PIL import WebPImagePlugin

    fields = (str(field).partition(":") for field in WebPImagePlugin.WebPImageFile(file).getexif().values())
    return {key.lower(): text for key, _, text in fields}


def _video_tags(file: BufferedReader, kind: str) -> dict[str, Any]:
    import av

    try:
        with av.open(file, "r", format=kind.lower(), metadata_errors="replace") as video:
            tags: dict[str, Any] = {key.lower(): text for key, text in video.metadata.items()}
    except av.FFmpegError as error:
        raise ValueError(error.strerror) from None
    with contextlib.suppress(ValueError):  # VideoHelperSuite puts both into the comment, which may also be plain text
        if isinstance(comment := parse_json(tags.get("comment", "")), dict):
            return comment | tags
    return tags
