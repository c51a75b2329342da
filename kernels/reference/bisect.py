"""Sorts tokens into blocks of similar ones, by halving each group along its main direction."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import POWER_ROUNDS, RECUTS
from ..spec.layout import take_rows
from ..spec.operands import cdiv


def bisect(features: Tensor, order: Tensor, block: int, group: int | None = None) -> Tensor:
    """`order`, which lists some of the tokens, rearranged, or only within each run of `group` of them.

    The kernels estimate each direction and median.
    """
    features, group = features.float(), group or order.shape[2]
    whole = order.shape[2] // group * group
    parts = order[:, :, :whole].unflatten(2, (-1, group)), order[:, :, None, whole:]
    return torch.cat([_bisected(features, part, block).flatten(2) for part in parts], 2)


def _bisected(features: Tensor, tokens: Tensor, block: int) -> Tensor:
    """`tokens` is (batch, heads, groups, size)."""
    if tokens.shape[3] <= block or not tokens.numel():
        return tokens
    y = take_rows(features, tokens.flatten(2)).unflatten(2, tokens.shape[2:])
    y = y - y.mean(3, keepdim=True)
    along = (torch.arange(y.shape[3], device=y.device)[:, None] < y.shape[3] / 4).float()
    # Power iteration finds the main direction. Then each step of 2-means turns it from one side's mean to the other's.
    for turn in range(POWER_ROUNDS + RECUTS):
        along = y @ F.normalize(y.mT @ (along if turn < POWER_ROUNDS else (along > 0).float()), dim=3)
    tokens = tokens.gather(3, along[..., 0].argsort(dim=3, stable=True))
    middle = cdiv(tokens.shape[3], block) // 2 * block
    if 2 * middle == tokens.shape[3]:
        return _bisected(features, tokens.unflatten(3, (2, -1)).flatten(2, 3), block).view_as(tokens)
    return torch.cat([_bisected(features, half, block) for half in (tokens[..., :middle], tokens[..., middle:])], 3)
