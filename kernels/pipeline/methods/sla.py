"""Block selection from SLA (Zhang et al., 2025), as LightX2V runs it and as SLA-distilled LoRAs expect it."""

import torch
from torch import Tensor

from ...spec.operands import Operands
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..prepare import Moments

MOMENTS = Moments(q=(1,), k=(1,))


def rank(backend: KernelSet, operands: Operands, sparsity: SparsityConfig) -> tuple[Operands, Tensor, int]:
    """Scores are the mean query times the mean key. A hidden block comes last."""
    k = operands.keys.k
    scores = backend.block_products(operands.q.mean, k.mean)
    if operands.keys.bias is not None:
        assert k.log_weight is not None
        # A block's weight counts against its size, so that a mask of zeros changes nothing.
        block = operands.block_size[1]
        sizes = torch.arange(k.length, 0, -block, device=scores.device).clamp_max(block)
        lift = (k.log_weight - sizes.log2()) / operands.scale
        scores.unflatten(1, (lift.shape[1], -1)).add_(lift[:, :, None, None])
    return operands, scores, max(1, int(sparsity.density * scores.shape[3]))
