"""Wan 2.1 and 2.2: a reference picture, the video, then Phantom's subjects and in-context references.

The prompt and I2V's CLIP features come by cross-attention. VACE's references are the latent's first frames.
"""

import math
from typing import Any

from torch import Tensor

from ...sampling.tokens import CROSS_ATTENTION, ForwardInputs, LayoutResolver, Stack, TokenLayout
from .layout import count_patches, grid_of, lay_out, length_of, reader

MOST_VACE_REFERENCES = 8


def read(evaluation: ForwardInputs) -> LayoutResolver:
    model, conds = evaluation.model, evaluation.conds
    patch = model.patch_size
    grid = grid_of(evaluation.x.shape, patch)
    prompts = dict.fromkeys((length_of(evaluation.context), length_of(conds.get("clip_fea"))), CROSS_ATTENTION)
    if evaluation.options.get("ar_state") is not None:
        return _read_cached(math.prod(grid), prompts)

    leading = 0
    if (picture := conds.get("reference_latent")) is not None and model.ref_conv is not None:
        leading = (picture.shape[-2] // patch[1]) * (picture.shape[-1] // patch[2])  # this one is not padded
    if (control := conds.get("vace_context")) is not None:
        frames = _reference_frames(control[:, :, :, : min(MOST_VACE_REFERENCES, grid[0] - 1)])
        leading, grid = leading + frames * grid[1] * grid[2], (grid[0] - frames, grid[1], grid[2])
    trailing = count_patches([conds.get("time_dim_concat"), *(conds.get("context_latents") or ())], patch)
    return reader(lay_out([("reference", leading)], grid, [("reference", trailing)]), others=prompts)


def stack(model: Any) -> Stack:
    """A VACE block belongs to the layer that it follows, and runs once for each control video."""
    return Stack(len(model.blocks), tuple(getattr(model, "vace_layers_mapping", ())))


def _reference_frames(control: Tensor) -> int:
    """`control` is (batch, controls, channels, frames, height, width). A reference fills only the first 16 channels.

    This waits for the GPU, just after the forward's sigma has been read.
    """
    blank = control[:, :, 16:].abs().amax((2, 4, 5)) < 1e-2
    return int(blank.any(1).any(0).cumprod(0).sum())


def _read_cached(new_tokens: int, prompts: dict[int, str]) -> LayoutResolver:
    """Autoregressive Wan: new frames attend to all so far. They are the last keys, which a grid cannot say."""

    def read(q_len: int, kv_len: int) -> TokenLayout | str:
        return TokenLayout() if q_len == new_tokens <= kv_len and kv_len not in prompts else CROSS_ATTENTION

    return read
