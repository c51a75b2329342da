"""Winnow: sparse and 8-bit attention, as a library and as a ComfyUI node pack."""

from typing import TYPE_CHECKING

from .kernels.api import attention, block_sparse_attention, quantize_fp8, sink_attention, unsupported_reason
from .kernels.merge import merge_attention
from .kernels.module import FusedSelfAttention
from .kernels.quantized import Quantized
from .kernels.sparsity import Plan, Sparsity
from .migration import Migration, migrate_workflow
from .patches import host_version

if TYPE_CHECKING:
    from .nodes import WinnowExtension

__all__ = [
    "FusedSelfAttention",
    "Migration",
    "Plan",
    "Quantized",
    "Sparsity",
    "attention",
    "block_sparse_attention",
    "comfy_entrypoint",
    "merge_attention",
    "migrate_workflow",
    "quantize_fp8",
    "sink_attention",
    "unsupported_reason",
]

WEB_DIRECTORY = "web"


def comfy_entrypoint() -> "WinnowExtension":
    """ComfyUI's way in. The nodes import the host, so they load here and the library works without it."""
    if reason := host_version.why_too_old():
        raise RuntimeError(reason)  # the loader logs it as one line, and lists the pack as failed
    from .nodes import WinnowExtension

    return WinnowExtension()


host_version.warn_if_entrypoint_is_unknown()
