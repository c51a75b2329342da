"""Sorts tokens into blocks of similar ones, by halving each group along its main direction."""

import torch
from torch import Tensor

from ..spec.constants import TINY
from ..spec.layout import take_rows
from ..spec.operands import cdiv


def bisect(features: Tensor, order: Tensor, block: int) -> Tensor:
    """`order`, which lists some of the tokens, rearranged. The kernels estimate each direction and median."""
    return torch.cat(_blocks(features, order, block), 2)


def _blocks(features: Tensor, tokens: Tensor, block: int) -> list[Tensor]:
    if tokens.shape[2] <= block:
        return [tokens]
    y = take_rows(features, tokens)
    y = y - y.mean(2, keepdim=True)
    covariance = y.mT @ y
    for _ in range(3):  # squaring leaves the main direction in every column
        covariance = covariance / covariance.abs().amax((2, 3), keepdim=True).clamp_min(TINY)
        covariance = covariance @ covariance
    direction = take_rows(covariance, covariance.diagonal(dim1=2, dim2=3).argmax(2, keepdim=True))
    tokens = tokens.gather(2, (y * direction).sum(3).argsort(dim=2, stable=True))
    middle = cdiv(tokens.shape[2], block) // 2 * block
    return _blocks(features, tokens[:, :, :middle], block) + _blocks(features, tokens[:, :, middle:], block)
