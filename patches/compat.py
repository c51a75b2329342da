"""Newer ComfyUI has a memory compiler, which records each block's allocations and replays them."""

import contextlib
import sys
import threading

try:
    from comfy.model_prefetch import pause_malloc_graph
except ImportError:
    pause_malloc_graph = contextlib.nullcontext

__all__ = ["pause_malloc_graph", "survives_out_of_memory"]


def survives_out_of_memory() -> bool:
    """False while the memory compiler is recording this thread: after one failed allocation, all its calls raise."""
    graphs = getattr(sys.modules.get("comfy.model_prefetch"), "MALLOC_GRAPHS", {})
    return not getattr(graphs.get(threading.get_ident()), "_comfy_active", False)
