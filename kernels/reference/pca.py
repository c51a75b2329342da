"""PCA of queries or keys, in the metric of the other side: tokens are close if their logits are alike."""

import torch
from torch import Tensor

from ..spec.constants import BASIS_FLOOR, BASIS_ROUNDS, FEATURE_STEP, PLAN_DIMS, PLAN_ROWS, TINY


def pca_basis(sample: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    """A mean and a basis for `project`, from (batch, heads, PLAN_ROWS, head_dim) samples of the two sides.

    With C and O their covariances, subspace iteration finds the leading eigenvectors Z of C O, orthonormal under O.
    The basis is O Z.
    """
    mean, amax = _mean_and_amax(sample)
    other_mean, other_amax = _mean_and_amax(other)
    sample, other = (sample - mean) / amax, (other - other_mean) / other_amax
    z = sample[:, :, :: PLAN_ROWS // PLAN_DIMS].mT
    for _ in range(BASIS_ROUNDS):
        basis = _orthonormal(z, other.mT @ (other @ z) / PLAN_ROWS)
        z = sample.mT @ (sample @ basis) / PLAN_ROWS
    variance = (basis * z).sum(2, keepdim=True).amax(3, keepdim=True).clamp_min(TINY)
    return mean, basis * variance.rsqrt() / FEATURE_STEP / amax


def project(x: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    """INT8 (batch, heads, tokens, PLAN_DIMS). The clamp keeps a loud token from setting any direction."""
    return ((x.nan_to_num(0, 0, 0) - mean) @ basis).nan_to_num(0, 0, 0).clamp(-127, 127).round().to(torch.int8)


def _mean_and_amax(sample: Tensor) -> tuple[Tensor, Tensor]:
    return sample.float().mean(2, keepdim=True), sample.float().abs().amax((2, 3), keepdim=True).clamp_min(TINY)


def _orthonormal(z: Tensor, oz: Tensor) -> Tensor:
    """Gram-Schmidt on Z's columns under O, given O Z; returns the new O Z. A column that cancels stays small."""
    floor = (BASIS_FLOOR * (z * oz).sum(2, keepdim=True)).clamp_min(TINY)
    columns = torch.arange(PLAN_DIMS, device=z.device)
    for j in range(PLAN_DIMS):
        products = (z * oz[..., [j]]).sum(2, keepdim=True)
        overlap = (products / products[..., [j]].maximum(floor[..., [j]])).where(columns > j, 0)
        z, oz = z - z[..., [j]] * overlap, oz - oz[..., [j]] * overlap
    return oz * (z * oz).sum(2, keepdim=True).maximum(floor).rsqrt()
