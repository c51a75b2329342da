"""Cosmos Predict2 and Anima: the video attends to itself, and to the prompt in calls of their own."""

from ...sampling.tokens import CROSS_ATTENTION, ForwardInputs, LayoutResolver, TokenLayout
from .layout import grid_of, length_of, reader


def read(evaluation: ForwardInputs) -> LayoutResolver:
    model = evaluation.model
    grid = grid_of(evaluation.x.shape, (model.patch_temporal, model.patch_spatial, model.patch_spatial))
    return reader(TokenLayout(grid=grid), others={length_of(evaluation.context): CROSS_ATTENTION})
