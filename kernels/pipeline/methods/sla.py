"""Block selection from SLA (Zhang et al., 2025), as LightX2V runs it and as SLA-distilled LoRAs expect it."""

import torch
from torch import Tensor

from ...spec.operands import cdiv
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..inputs import HeadChunkInputs
from ..prepare import Prepared

MOMENTS = frozenset({"k_mean"})


def count(sparsity: SparsityConfig, kv_len: int) -> int:
    return max(1, int(sparsity.density * cdiv(kv_len, sparsity.block_size[1])))


def rank(
    backend: KernelSet, inputs: HeadChunkInputs, prepared: Prepared, sparsity: SparsityConfig
) -> tuple[Tensor, None]:
    """Scores are the mean query times the mean key. A hidden block comes last."""
    operands, moments, (block_q, block_k) = prepared.operands, prepared.moments, sparsity.block_size
    scores = backend.block_products(backend.query_moments(operands.q, block_q)[0], moments.k_mean)
    if inputs.bias is not None:
        assert moments.log_weight is not None
        # A block's weight counts against its size, so that a mask of zeros changes nothing.
        sizes = torch.arange(inputs.k.shape[2], 0, -block_k, device=scores.device).clamp_max(block_k)
        lift = (moments.log_weight - sizes.log2()) / operands.scale
        scores.unflatten(1, (lift.shape[1], -1)).add_(lift[:, :, None, None])
    return scores, None
