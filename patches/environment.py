"""The oldest ComfyUI that the nodes support. This file imports nothing of the host that an old one could lack."""

import importlib
import logging
import os
import sys
from pathlib import Path

from ..kernels.device.diagnose import minor_version

OLDEST = (0, 18)  # the oldest that the tests run on

PACK = Path(os.path.abspath(__file__)).parents[1]  # links are not followed: the pack may be linked into custom_nodes
COMMAND = (sys.executable, str(PACK / "scripts" / "winnow"))


def why_too_old() -> str | None:
    """None also for a host that gives no version, such as a fork: it gets its chance."""
    try:
        version = importlib.import_module("comfyui_version").__version__
    except ImportError:
        return None
    numbers = minor_version(version)
    return _needs(f"this is {version}") if numbers and numbers < OLDEST else None


def warn_if_entrypoint_is_unknown() -> None:
    """A loader from before `comfy_entrypoint` never calls it, and blames the pack for having no nodes."""
    if not hasattr(sys.modules.get("comfy_api.latest"), "ComfyExtension"):
        logging.getLogger("winnow").error(why_too_old() or _needs("this one is older"))


def _needs(found: str) -> str:
    return f"Winnow needs ComfyUI {OLDEST[0]}.{OLDEST[1]} or newer, and {found}. Update ComfyUI."
