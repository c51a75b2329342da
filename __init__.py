"""Winnow: sparse and 8-bit attention, as a library and as a ComfyUI node pack."""

from typing import TYPE_CHECKING

from .kernels.api import attention, block_sparse_attention, unsupported_reason
from .kernels.sparsity import Plan, Sparsity

if TYPE_CHECKING:
    from .nodes import WinnowExtension

__all__ = ["Plan", "Sparsity", "attention", "block_sparse_attention", "comfy_entrypoint", "unsupported_reason"]


def comfy_entrypoint() -> "WinnowExtension":
    """ComfyUI's way in. The nodes import the host, so they load here and the library works without it."""
    from .nodes import WinnowExtension

    return WinnowExtension()
