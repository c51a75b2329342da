"""Newer hosts record each block's allocations and replay them, so that its memory is reused when the block ends."""

import contextlib
from collections.abc import Callable

try:
    from comfy.model_prefetch import pause_malloc_graph
except ImportError:
    pause_malloc_graph = contextlib.nullcontext

# The context for tensors that outlive their call, and for work that only some steps do.
unrecorded: Callable[[], contextlib.AbstractContextManager[object]] = pause_malloc_graph
