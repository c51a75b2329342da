"""Winnow: sparse and 8-bit attention, as a library and as a ComfyUI node pack.

The library's names load on first use, so that ComfyUI starts sooner and `winnow migrate` needs no PyTorch.
"""

import contextlib
import importlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .diffusers_adapter.api import patch_diffusers
    from .kernels.library.api import (
        Sparsity,
        attention,
        block_sparse_attention,
        merge_attention,
        quantize_fp8,
        sink_attention,
        unsupported_reason,
    )
    from .kernels.library.module import FusedSelfAttention
    from .kernels.spec.precision import Quantized
    from .kernels.spec.sparsity import Plan
    from .migration import Migration, migrate_workflow
    from .nodes import WinnowExtension
    from .sampling.api import SamplingRun

__all__ = [
    "FusedSelfAttention",
    "Migration",
    "Plan",
    "Quantized",
    "SamplingRun",
    "Sparsity",
    "attention",
    "block_sparse_attention",
    "comfy_entrypoint",
    "merge_attention",
    "migrate_workflow",
    "patch_diffusers",
    "quantize_fp8",
    "sink_attention",
    "unsupported_reason",
]
_HOMES = {
    ".diffusers_adapter.api": ("patch_diffusers",),
    ".kernels.library.api": (
        "Sparsity",
        "attention",
        "block_sparse_attention",
        "merge_attention",
        "quantize_fp8",
        "sink_attention",
        "unsupported_reason",
    ),
    ".kernels.library.module": ("FusedSelfAttention",),
    ".kernels.spec.precision": ("Quantized",),
    ".kernels.spec.sparsity": ("Plan",),
    ".migration": ("Migration", "migrate_workflow"),
    ".sampling.api": ("SamplingRun",),
}

WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    for home, names in _HOMES.items():
        if name in names:
            return globals().setdefault(name, getattr(importlib.import_module(home, __name__), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def comfy_entrypoint() -> "WinnowExtension":
    """ComfyUI calls this. The nodes import ComfyUI, so they load only here, and the library works without it."""
    from .patches.environment import why_too_old

    if reason := why_too_old():
        raise RuntimeError(reason)  # the loader logs it as one line, and lists the pack as failed
    from .nodes import WinnowExtension

    return WinnowExtension()


if hasattr(sys.modules.get("nodes"), "load_custom_node"):  # ComfyUI is loading the pack
    from .patches.environment import warn_if_entrypoint_is_unknown

    warn_if_entrypoint_is_unknown()
elif Path(*sys.argv[:1]).stem != "winnow" and importlib.util.find_spec("torch"):  # a command imports what it needs
    with contextlib.suppress(ImportError, OSError):  # a damaged PyTorch raises again where it is needed
        from .kernels.library import ops  # noqa: F401  (a graph from torch.export names these operators)
