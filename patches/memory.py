"""Corrects ComfyUI's estimate of a pass's memory: up for Winnow's workspace and plans, and down for `save_vram`."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from typing import Any

import comfy.model_management

from ..kernels.pipeline.chunking import scratch_bytes
from ..sampling.errors import log_and_ignore
from ..sampling.int8_speed import architecture, int8_is_faster
from ..sampling.layers import Layers
from ..sampling.plan_cache import DEVICE_BUDGET
from ..sampling.settings import Settings
from .families import layers_of
from .families.layout import grid_of, patch_of
from .pieces.saver import VramSaver

USUAL_HEAD_DIM = 128
PLAN_BYTES = 8  # a plan holds two int32 for each token and head: its place among the queries and among the keys


@contextlib.contextmanager
def reserving_memory(
    base_model: Any, settings: Settings, saver: VramSaver, latent_shape: Sequence[int], has_mask: bool
) -> Iterator[None]:
    """ComfyUI asks before it applies a model's object patches, so this patch is set directly, for one pass."""
    model, comfyuis_estimate = base_model.diffusion_model, base_model.memory_required
    earlier = {name: value for name, value in vars(base_model).items() if name == "memory_required"}
    layers, sampling = layers_of(model), True

    def estimate(input_shape: Sequence[int], *args: Any, **kwargs: Any) -> float:
        needed = comfyuis_estimate(input_shape, *args, **kwargs)
        with log_and_ignore("estimate its memory"):
            # A latent with audio is flat, and ComfyUI's estimate is then for the whole clip.
            grid = grid_of(input_shape if len(input_shape) > 3 else latent_shape, patch_of(model))
            batch, tokens = input_shape[0], math.prod(grid)
            if sampling and (footprint := saver.footprint(tokens)):
                # It falls as the peak does, but not below what whole modules need: any of them may fail its check.
                values = batch * tokens * (footprint.whole + has_mask * footprint.masked)
                whole = values * base_model.get_dtype_inference().itemsize
                needed = min(needed, max(needed * footprint.in_pieces / footprint.whole, whole))
            needed += _extra_bytes(settings, layers, batch, tokens) if sampling else 0
        return needed

    base_model.memory_required = estimate
    try:
        yield
    finally:
        sampling = False  # another node's object patch may have saved `estimate`, to put it back later
        if vars(base_model).get("memory_required") is estimate:
            del base_model.memory_required
            vars(base_model).update(earlier)


def _extra_bytes(settings: Settings, layers: Layers, batch: int, tokens: int) -> int:
    """Text and audio are left out of `tokens`, so three quarters of `min_tokens` may already make a sparse call."""
    heads, head_dim = _heads_of(layers)
    gpu = architecture(comfy.model_management.get_torch_device())
    auto_acts = int8_is_faster(gpu, batch * heads, tokens, tokens, head_dim)
    is_sparse = settings.sparsity is not None and tokens >= 0.75 * settings.min_tokens
    is_8_bit = any(auto_acts if name == "auto" else name != "16-bit" for name in settings.precisions)
    if not (is_sparse or is_8_bit):
        return 0
    plans = min(DEVICE_BUDGET, len(layers) * batch * tokens * heads * PLAN_BYTES) if is_sparse else 0
    return scratch_bytes(2 * batch * tokens * heads * head_dim) + plans


def _heads_of(layers: Layers) -> tuple[int, int]:
    """The number of heads in the first block's attention, and their head dim."""
    modules = list(layers[0][0].modules()) if layers else []
    heads = _largest(modules, "heads", "num_heads", "n_heads", "n_local_heads")
    return heads, _largest(modules, "head_dim", "dim_head") or USUAL_HEAD_DIM


def _largest(modules: Sequence[object], *names: str) -> int:
    values = (getattr(module, name, 0) for module in modules for name in names)
    return max((value for value in values if isinstance(value, int)), default=0)
