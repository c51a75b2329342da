"""What finds a head's outlier keys."""

import torch
from torch import Tensor

from ..spec.constants import CHANNEL_GROUP, PLAN_ROWS, RIDGE, TINY
from .quantize import finite, widened


def leverage(k: Tensor, sample: Tensor) -> Tensor:
    """Each key's squared norm once the keys are whitened. `sample` is PLAN_ROWS of them."""
    mean = sample.float().mean(2, keepdim=True)
    largest = sample.float().abs().amax((2, 3), keepdim=True).clamp_min(TINY)
    k, sample = finite(k) - mean, sample - mean
    leverage = k.new_zeros(k.shape[:3])
    for x, y in zip(*(widened(t / largest).split(CHANNEL_GROUP, 3) for t in (k, sample)), strict=True):
        covariance = y.mT @ y / PLAN_ROWS
        diagonal = covariance.diagonal(dim1=2, dim2=3)
        diagonal += (RIDGE * diagonal.mean(2, keepdim=True)).clamp_min(1e-20)
        white = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L, x.mT, upper=False)
        leverage += white.square().sum(2)
    return leverage.nan_to_num(0).clamp_max(1e38)
