"""Finds ComfyUI. The setup scripts run this file before anything is installed, so it uses the standard library only."""

import os
from pathlib import Path

PACK = Path(os.path.abspath(__file__)).parents[1]  # links are not followed: the pack may be linked into custom_nodes
DOWNLOADED = PACK / ".venv" / "ComfyUI"


def find_comfyui() -> Path | None:
    """The one named by COMFYUI_ROOT, else the one that the pack sits in, else the one that the scripts downloaded."""
    if named := os.environ.get("COMFYUI_ROOT"):
        root = Path(named).expanduser().absolute()
        if not _is_comfyui(root):
            raise ValueError(f"COMFYUI_ROOT is {named}, where there is no ComfyUI. Name the folder with its main.py.")
        return root
    return next(filter(_is_comfyui, [*PACK.parents, DOWNLOADED]), None)


def _is_comfyui(folder: Path) -> bool:
    return (folder / "comfy" / "cli_args.py").is_file()
