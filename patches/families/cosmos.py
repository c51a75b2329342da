"""Cosmos Predict2 and Anima: the video attends to itself, and to the prompt in calls of their own."""

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, grid_of, length_of, patch_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    grid = grid_of(inputs.x.shape, patch_of(inputs.model))
    return by_length(TokenLayout(grid=grid), others={length_of(inputs.context): Cause.CROSS_ATTENTION})
