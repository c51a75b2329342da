"""Block selection from SLA (Zhang et al., 2025), as LightX2V runs it and as SLA-distilled LoRAs expect it."""

from collections.abc import Iterator

from ...spec.operands import Operands, cdiv
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..inputs import ChunkInputs
from ..pack import Packing
from .blocks import highest_blocks


def count(sparsity: SparsityConfig, kv_len: int) -> int:
    return max(1, int(sparsity.density * cdiv(kv_len, sparsity.block_size[1])))


def choices(backend: KernelSet, inputs: ChunkInputs, packing: Packing) -> Iterator[Operands]:
    """Scores are the mean query times the mean key."""
    operands, keys, block = packing.operands, packing.keys, packing.operands.block_size[1]
    log_weight, last_size = (
        None if inputs.bias is None else keys.log_weight,
        (inputs.k.shape[2] % block or block) / block,
    )
    scores = backend.block_products(packing.queries.mean, keys.k_mean, log_weight, operands.q.logit_scale, last_size)
    return highest_blocks(backend, operands, scores)
