"""SD3 and SD3.5: text, then the picture. Some blocks of SD3.5 Medium make a second call, on the picture alone."""

from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, grid_of, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model = inputs.model
    grid = grid_of(inputs.x.shape, model.patch_size)
    joint = lay_out([("padding", model.register_length), ("text", length_of(inputs.context))], grid)
    return by_length(joint, TokenLayout(grid=grid), others={})
