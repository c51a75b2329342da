"""Cosmos Predict2 and Anima: the video attends to itself, and to the prompt in calls of their own."""

from .layout import grid_of, length_of, reader
from .tokens import CROSS_ATTENTION, Evaluation, Reader, Tokens


def read(evaluation: Evaluation) -> Reader:
    model = evaluation.model
    grid = grid_of(evaluation.x.shape, (model.patch_temporal, model.patch_spatial, model.patch_spatial))
    return reader(Tokens(grid=grid), others={length_of(evaluation.context): CROSS_ATTENTION})
