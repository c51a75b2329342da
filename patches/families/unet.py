"""SD1.5, SD2 and SDXL: the picture attends to itself at each of its sizes, and to the prompt in calls of their own."""

from torch import nn

from ...sampling.tokens import CROSS_ATTENTION, ForwardInputs, LayoutResolver, Stack, TokenLayout
from . import unknown
from .layout import grid_of, length_of, reader


def read(evaluation: ForwardInputs) -> LayoutResolver:
    # Token merging and tiling, which undo themselves in this patch, can mimic the length of a smaller size.
    regrouped = "attn1_output_patch" in evaluation.options.get("patches", {})
    if regrouped or _is_video(evaluation.model):
        return unknown.read(evaluation)
    levels = range(len(evaluation.model.channel_mult))
    sizes = (TokenLayout(grid=grid_of(evaluation.x.shape, 2**level)) for level in levels)
    return reader(*sizes, others={length_of(evaluation.context): CROSS_ATTENTION})


def stack(model: nn.Module) -> Stack:
    """Every transformer block, from the input to the output. The host's index restarts in each transformer."""
    blocks = (module for module in model.modules() if hasattr(module, "attn1"))
    depth = sum(not getattr(block, "disable_self_attn", False) for block in blocks)
    return Stack(0 if _is_video(model) else depth, indexed=False)


def _is_video(model: nn.Module) -> bool:
    """Stable Video Diffusion has the same class, and also attends along time."""
    return bool(getattr(model, "use_temporal_resblocks", False))
