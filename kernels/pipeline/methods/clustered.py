"""Selection and the pooled tail, on tokens that `planner` has ordered so that each block holds similar ones."""

import math

import torch
from torch import Tensor

from ...spec.constants import LOG2_E
from ...spec.operands import Keys, Operands, PackSpec, cdiv
from ...spec.precision import LARGEST
from ...spec.spans import clipped, total
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..prepare import Moments

MOMENTS = Moments(q=(2,), k=(1, 2), v=(1,))


def rank(backend: KernelSet, operands: Operands, sparsity: SparsityConfig) -> tuple[Operands, Tensor, int]:
    """Scores are each key block's estimated share of the query block's softmax."""
    tail = _pooled_keys(backend, operands)
    block_mass = backend.block_mass(operands._replace(keys=tail))
    kv_len, block = operands.keys.k.length, operands.block_size[1]
    key_blocks = cdiv(kv_len, block)
    block_mass[..., : leading_blocks(sparsity, kv_len)] = math.inf
    return operands._replace(extra_kv=tail), block_mass[..., :key_blocks], max(1, round(sparsity.density * key_blocks))


def leading_blocks(sparsity: SparsityConfig, kv_len: int) -> int:
    """The key blocks that are always kept: the protected keys', then one of the keys that draw the most softmax."""
    return cdiv(total(clipped(sparsity.protected, kv_len)), sparsity.block_size[1]) + 1


def _pooled_keys(backend: KernelSet, operands: Operands) -> Keys:
    """Each key block as one key: log sum exp(q.k) is about log n + q.mean(k) + var(q.k) / 2, and at most log n more."""
    q, (k, v, _), block = operands.q, operands.keys, operands.block_size[1]
    assert k.mean is not None and k.mean_sq is not None and k.log_weight is not None
    variance = torch.addcmul(k.mean_sq, k.mean, k.mean, value=-1)
    bias = backend.tail_bias(q.mean_sq, variance, k.log_weight, operands.scale**2 / LOG2_E / 2, block)
    padded = bias.shape[3]
    spec = PackSpec(block, k.dtype, scale_by="block" if k.dtype in LARGEST else None, rotate=k.rotated)
    means = backend.pack(k.mean, spec)
    values = backend.pack_values(v.mean, PackSpec(block, v.dtype))
    return Keys(means._replace(length=padded), values._replace(length=padded), bias)  # the bias hides the padding
