"""SD3 and SD3.5: text, then the picture. Some blocks of SD3.5 Medium make a second call, on the picture alone."""

from typing import Any

from ...sampling.tokens import ForwardInputs, LayoutResolver, Stack, TokenLayout
from .layout import grid_of, lay_out, length_of, reader


def read(evaluation: ForwardInputs) -> LayoutResolver:
    model = evaluation.model
    grid = grid_of(evaluation.x.shape, model.patch_size)
    joint = lay_out([("padding", model.register_length), ("text", length_of(evaluation.context))], grid)
    return reader(joint, TokenLayout(grid=grid), others={})


def stack(model: Any) -> Stack:
    blocks = model.joint_blocks
    return Stack(len(blocks), [number for number, block in enumerate(blocks) if block.x_block.x_block_self_attn])
