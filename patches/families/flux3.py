"""Flux3: the first blocks attend to the picture alone, and the rest to the picture, its references, then the text."""

from typing import Any

from ...sampling.layers import Layers
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, count_patches, grid_of, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    conds, grid = inputs.conds, grid_of(inputs.x.shape, 1)
    if conds.get("txt_states") is None:
        references, text = count_patches(conds.get("ref_latents"), 1), length_of(inputs.context)
    else:  # ComfyUI has run the text and the references through their own blocks before sampling
        references, text = length_of(conds.get("ref_states")), length_of(conds["txt_states"])
    joint = lay_out([], grid, [("reference", references), ("text", text)])
    return by_length(joint, TokenLayout(grid=grid), others={})


def layers(model: Any) -> Layers:
    return [[block] for block in (*model.content_mode_blocks["image"], *model.single_blocks)]
