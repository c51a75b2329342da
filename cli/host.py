"""Starts ComfyUI inside this process, without its web server."""

import sys
from pathlib import Path

import torch

from .find_comfyui import find_comfyui


def start_comfyui() -> Path:
    """Make `comfy` importable and return its root. It uses the GPU if there is one, and PyTorch's attention."""
    root = find_comfyui()
    if root is None:
        raise ValueError(
            "ComfyUI was not found. Set COMFYUI_ROOT to its folder. In a clone, scripts/demo downloads it."
        )
    sys.path.insert(0, str(root))
    try:
        from comfy.cli_args import args

        # ComfyUI's other modules read these as they are imported.
        args.cpu = not torch.cuda.is_available()
        args.use_pytorch_cross_attention = True
        import comfy.sd  # noqa: F401
    except ModuleNotFoundError as error:
        raise ValueError(f"ComfyUI needs {error.name}, which this Python lacks. Use ComfyUI's own Python.") from error
    return root
