"""JSON from the bytes of a file or a request."""

import json
from typing import Any

from .limits import MAX_BYTES


def check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"It is larger than the limit of {MAX_BYTES // 2**20} MB. Give a workflow that ComfyUI saved.")


def parse_json(data: bytes | str) -> Any:
    """Bytes may be UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    check_size(len(data))
    try:
        return json.loads(data)
    except json.JSONDecodeError as error:
        cause = f"line {error.lineno}, column {error.colno}: {error.msg}" if error.doc.strip() else "it is empty"
    except UnicodeDecodeError:
        cause = "it is not UTF-8 or UTF-16 text"
    except (RecursionError, ValueError):
        cause = "it is nested too deeply, or holds a number of thousands of digits"
    raise ValueError(f"It is not a workflow's JSON ({cause}). Use a file from ComfyUI's Export or Export (API).")
