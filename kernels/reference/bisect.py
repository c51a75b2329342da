"""Sorts tokens into blocks of similar ones, by halving each group along its main direction, and refining that."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import PAIRINGS, POWER_ROUNDS, QUERY_BLOCK, RECUTS, REFINING_PASSES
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


def refine(features: Tensor, order: Tensor) -> Tensor:
    """Balanced k-means on the whole query blocks of `order`, which mends what the tree's early cuts have parted.

    Each pass takes the blocks' means. Then pairs of blocks trade tokens, so that each has those nearer to its mean. Two
    blocks can meet only in the round that is the XOR of their numbers, modulo PAIRINGS, and do if each is the other's
    nearest in it. So no block is in two pairs at once.
    """
    order, count = order.clone(), order.shape[2] // QUERY_BLOCK
    own = torch.arange(count, device=order.device)
    rounds = (own[:, None] ^ own) % PAIRINGS
    for y, tokens in zip(features.flatten(0, 1), order.flatten(0, 1), strict=True):
        blocks = tokens[: count * QUERY_BLOCK].view(count, QUERY_BLOCK)
        for _ in range(REFINING_PASSES * (count > 1)):
            means = y[blocks].float().mean(1).round()
            distances = means.square().sum(1) - 2 * means @ means.T
            for this_round in range(1, PAIRINGS):
                other = distances.where(rounds == this_round, torch.inf).argmin(1)
                meet = (rounds[own, other] == this_round) & (other[other] == own) & (own < other)
                pairs = torch.stack([own, other], 1)[meet]
                both = blocks[pairs].flatten(1)
                along = (y[both] * means[pairs].diff(dim=1)).sum(2)
                blocks[pairs] = both.gather(1, along.argsort(dim=1, stable=True)).unflatten(1, (2, QUERY_BLOCK))
    return order
