"""Winnow: sparse and 8-bit attention, as a library and as a ComfyUI node pack.

The library's names load on first use, so that ComfyUI starts sooner and `winnow migrate` needs no PyTorch.
"""

import contextlib
import importlib.util
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .diffusers_adapter.families import Family
    from .diffusers_adapter.layout import Tokens
    from .diffusers_adapter.patch import DiffusersPatch, patch_diffusers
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
    from .kernels.library.sdpa import scaled_dot_product_attention
    from .kernels.library.stats import Stats
    from .kernels.spec.precision import Quantized
    from .kernels.spec.sparsity import Plan
    from .migration import Migration, migrate_workflow
    from .nodes import WinnowExtension
    from .sampling.record import CallRecord, Route, RunRecord
    from .serving.sampling_run import SamplingRun

__version__ = "0.3.0"
__all__ = [
    "CallRecord",
    "DiffusersPatch",
    "Family",
    "FusedSelfAttention",
    "Migration",
    "Plan",
    "Quantized",
    "Route",
    "RunRecord",
    "SamplingRun",
    "Sparsity",
    "Stats",
    "Tokens",
    "attention",
    "block_sparse_attention",
    "comfy_entrypoint",
    "merge_attention",
    "migrate_workflow",
    "patch_diffusers",
    "quantize_fp8",
    "scaled_dot_product_attention",
    "sink_attention",
    "unsupported_reason",
]
WEB_DIRECTORY = "web"


def __getattr__(name: str) -> Any:
    home: Any
    match name:
        case "Family":
            from .diffusers_adapter import families as home
        case "Tokens":
            from .diffusers_adapter import layout as home
        case "DiffusersPatch" | "patch_diffusers":
            from .diffusers_adapter import patch as home
        case "FusedSelfAttention":
            from .kernels.library import module as home
        case "scaled_dot_product_attention":
            from .kernels.library import sdpa as home
        case "Stats":
            from .kernels.library import stats as home
        case "Quantized":
            from .kernels.spec import precision as home
        case "Plan":
            from .kernels.spec import sparsity as home
        case "Migration" | "migrate_workflow":
            from . import migration as home
        case "CallRecord" | "Route" | "RunRecord":
            from .sampling import record as home
        case "SamplingRun":
            from .serving import sampling_run as home
        case _ if name in __all__:
            from .kernels.library import api as home
        case _:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return globals().setdefault(name, getattr(home, name))


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


def comfy_entrypoint() -> "WinnowExtension":
    """ComfyUI calls this. The nodes import ComfyUI, so they load only here, and the library works without it."""
    from .patches.environment import why_too_old

    if reason := why_too_old():
        raise RuntimeError(reason)  # the loader logs it as one line, and lists the pack as failed
    from .nodes import WinnowExtension

    return WinnowExtension()


if __name__ != "winnow_attention" and importlib.util.find_spec("comfy"):  # ComfyUI names a pack after its folder
    from .patches.environment import warn_if_entrypoint_is_unknown

    warn_if_entrypoint_is_unknown()
elif Path(*sys.argv[:1]).stem != "winnow" and importlib.util.find_spec("torch"):  # a command imports what it needs
    with contextlib.suppress(ImportError, OSError):  # a damaged PyTorch raises again where it is needed
        from .kernels.library import ops  # noqa: F401  (a graph from torch.export names these operators)
