"""Cosmos Predict2 and Anima: the video attends to itself, and to the prompt in calls of their own."""

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, grid_of, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model = inputs.model
    grid = grid_of(inputs.x.shape, (model.patch_temporal, model.patch_spatial, model.patch_spatial))
    return by_length(TokenLayout(grid=grid), others={length_of(inputs.context): Cause.CROSS_ATTENTION})
