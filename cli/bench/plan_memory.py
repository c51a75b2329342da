"""The most VRAM that kept plans take: the node's own store, offered far more than it may hold there."""

import torch

from ...kernels.library.api import Sparsity
from ...kernels.spec.sparsity import Plan
from ...sampling.plan_cache import PlanCache
from .results import PlanMemoryTable

PLANS, ORDER = 2 * 40, (1, 40, 75600)  # Wan 14B at 720p: two conditions of 40 layers; batch, heads, tokens
MEGABYTE = 1e6


def measure_plan_memory(device: torch.device) -> PlanMemoryTable:
    """On a GPU it is the allocator's peak, with the plan that is on its way to the host. Else, the store's count."""
    store, on_gpu = PlanCache(), device.type == "cuda"
    if on_gpu:
        torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated() if on_gpu else 0
    for place in range(PLANS):
        store.keep(place, Plan(Sparsity(), *(torch.empty(ORDER, dtype=torch.int32, device=device) for _ in "qk")))
    if on_gpu:
        torch.cuda.synchronize()
    peak = torch.cuda.max_memory_allocated() - before if on_gpu else store.device_bytes
    return PlanMemoryTable(PLANS, ORDER[1], ORDER[2], store.total_bytes / MEGABYTE, peak / MEGABYTE)
