"""The oldest ComfyUI that the nodes support. This file imports nothing from it that an old one could lack."""

import logging
import os
import re
import shlex
import sys
from pathlib import Path

from ..kernels.device.diagnose import minor_version

OLDEST = (0, 18)  # the oldest that the tests run on

PACK = Path(os.path.abspath(__file__)).parents[1]  # links are not followed: the pack may be linked into custom_nodes


def command_line(*arguments: str | Path) -> str:
    """A `winnow` command for the user to paste into this system's shell. It runs on ComfyUI's own Python."""
    words = [sys.executable, str(PACK / "scripts" / "winnow"), *map(str, arguments)]
    if sys.platform != "win32":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w.:\\/-]+", word) else f'"{word}"' for word in words)


def comfyui_version() -> str | None:
    try:
        from comfyui_version import __version__  # type: ignore[import-not-found]
    except ImportError:
        return None
    return __version__


def why_too_old() -> str | None:
    """A ComfyUI that gives no version, such as a fork, is taken to be new enough."""
    version = comfyui_version() or ""
    numbers = minor_version(version)
    return _needs(f"this is {version}") if numbers and numbers < OLDEST else None


def warn_if_entrypoint_is_unknown() -> None:
    """A loader from before `comfy_entrypoint` never calls it, and blames the pack for having no nodes."""
    try:
        from comfy_api.latest import ComfyExtension  # noqa: F401
    except ImportError:
        logging.getLogger("winnow").error(why_too_old() or _needs("this one is older"))


def _needs(found: str) -> str:
    return f"Winnow needs ComfyUI {OLDEST[0]}.{OLDEST[1]} or newer, and {found}. Update ComfyUI."
