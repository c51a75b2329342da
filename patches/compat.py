"""Newer ComfyUI has a memory compiler, which records each block's allocations and replays them."""

import contextlib
import threading
from types import SimpleNamespace
from typing import Any

import comfy

UNUSED_STREAM = SimpleNamespace(cuda_stream=2)  # CUDA's handle for the per-thread stream, which PyTorch never uses


def pause_malloc_graph() -> contextlib.AbstractContextManager[object]:
    """The context for tensors that outlive their block, and for work that only some steps do.

    ComfyUI's own pause does not nest: leaving it would also end one that a control patch has opened around the call.
    The compiler records the allocations of one stream only, so pointing it at another has the same effect, and nests.
    """
    if use_stream := getattr(_recording_graph(), "use_stream", None):
        return use_stream(UNUSED_STREAM)
    return _from_prefetch("pause_malloc_graph", contextlib.nullcontext)()


def survives_out_of_memory() -> bool:
    """False while the memory compiler is recording this thread: after one failed allocation, all its calls raise."""
    return _recording_graph() is None


def _recording_graph() -> Any:
    graph = _from_prefetch("MALLOC_GRAPHS", {}).get(threading.get_ident())
    return graph if getattr(graph, "_comfy_active", False) else None


def _from_prefetch(name: str, default: Any) -> Any:
    return getattr(getattr(comfy, "model_prefetch", None), name, default)
