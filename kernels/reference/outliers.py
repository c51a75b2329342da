"""What finds a head's sinks and outlier keys."""

import math

import torch
from torch import Tensor

from ..spec.constants import CHANNEL_GROUP, LOG2_E, PLAN_ROWS, RIDGE, TINY
from .quantize import finite, widened


def mass_and_leverage(k: Tensor, sample: Tensor, probes: Tensor) -> tuple[Tensor, Tensor]:
    """For each key: its softmax mass, summed over the probes, and its squared norm once the keys are whitened.

    `sample` is PLAN_ROWS of the keys, which stand for all in each softmax's sum. The probes are scaled to log2 units.
    """
    mean = sample.float().mean(2, keepdim=True)
    largest = sample.float().abs().amax((2, 3), keepdim=True).clamp_min(TINY)
    k, sample = finite(k) - mean, sample - mean
    lse = (probes @ sample.mT / LOG2_E).logsumexp(3) * LOG2_E + math.log2(k.shape[2] / PLAN_ROWS)
    mass = (k @ probes.mT - lse[:, :, None]).exp2().clamp_max(1).sum(3)

    leverage = torch.zeros_like(mass)
    for x, y in zip(*(widened(t / largest).split(CHANNEL_GROUP, 3) for t in (k, sample)), strict=True):
        covariance = y.mT @ y / PLAN_ROWS
        diagonal = covariance.diagonal(dim1=2, dim2=3)
        diagonal += (RIDGE * diagonal.mean(2, keepdim=True)).clamp_min(1e-20)
        white = torch.linalg.solve_triangular(torch.linalg.cholesky_ex(covariance).L, x.mT, upper=False)
        leverage += white.square().sum(2)
    return mass.nan_to_num(0), leverage.nan_to_num(0).clamp_max(1e38)
