"""SD1.5 and SDXL: the picture attends to itself at several sizes, and to the prompt in calls of their own."""

from torch import nn

from ...sampling.causes import Cause
from ...sampling.layers import Layers, uncompiled
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, grid_of, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model = inputs.model
    # Token merging and tiling, which undo themselves in this patch, can mimic the length of a smaller size.
    regrouped = "attn1_output_patch" in inputs.options.get("patches", {})
    is_video = getattr(model, "use_temporal_resblocks", False)  # Stable Video Diffusion also attends along time
    levels = range(0 if regrouped or is_video else len(model.channel_mult))
    sizes = (TokenLayout(grid=grid_of(inputs.x.shape, 2**level)) for level in levels)
    resolve = by_length(*sizes, others={length_of(inputs.context): Cause.CROSS_ATTENTION})
    # An image prompt can be longer than the picture at its smallest size.
    return lambda q_len, kv_len: resolve(q_len, kv_len) if q_len == kv_len else Cause.CROSS_ATTENTION


def layers(model: nn.Module) -> Layers:
    """Every transformer block that has self-attention, from the input to the output."""
    blocks = (module for module in model.modules() if hasattr(module, "attn1") and module is uncompiled(module))
    return [[block] for block in blocks if not getattr(block, "disable_self_attn", False)]
