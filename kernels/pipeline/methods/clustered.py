"""Ranking and the tail, on tokens that `planner` has ordered so that each block holds similar ones.

The tail's first-order term is the idea of PISA (Li et al., 2026).
"""

import math

import torch.nn.functional as F
from torch import Tensor

from ...spec.constants import OUTLIERS, SINKS
from ...spec.operands import Keys, PackSpec, Tail, cdiv
from ...spec.spans import total
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..inputs import HeadChunkInputs
from ..prepare import Prepared

MOMENTS = frozenset({"k_mean", "k_variance", "v_mean"})


def clustered_keys(sparsity: SparsityConfig, kv_len: int) -> int:
    """The keys that may be skipped. They fill whole blocks: what is left over joins the outliers."""
    block = sparsity.block_size[1]
    return max(0, kv_len - total(sparsity.key_spans(kv_len)) - SINKS - OUTLIERS) // block * block


def count(sparsity: SparsityConfig, kv_len: int) -> int:
    """The sinks and outliers are part of the density."""
    block = sparsity.block_size[1]
    blocks = cdiv(kv_len - total(sparsity.key_spans(kv_len)), block)
    return max(0, round(sparsity.density * blocks) - (SINKS + OUTLIERS) // block)


def rank(
    backend: KernelSet, inputs: HeadChunkInputs, prepared: Prepared, sparsity: SparsityConfig
) -> tuple[Tensor, Tail]:
    """Scores are each key block's estimated share of the query block's softmax."""
    operands, moments, (block_q, block_k) = prepared.operands, prepared.moments, sparsity.block_size
    assert prepared.stats is not None
    kv_len = operands.keys.k.length
    q_mean, q_variance = backend.query_moments(operands.q, block_q)
    pooled = _pooled_keys(backend, prepared)
    protected = cdiv(total(sparsity.query_spans(operands.q.values.shape[2])), block_q)
    bias, lift = backend.tail_bias(operands, pooled, q_mean, q_variance, moments.k_variance, protected)
    pooled = pooled._replace(bias=bias)
    covariance = backend.covariance(
        inputs.k, inputs.v, inputs.k_order, operands.keys.bias, moments, clustered_keys(sparsity, kv_len), block_k
    )
    scores = backend.block_mass(operands, pooled, q_mean)[..., : cdiv(kv_len, block_k)]
    return scores, Tail(pooled, q_mean, lift, covariance, prepared.stats.v_amax)


def _pooled_keys(backend: KernelSet, prepared: Prepared) -> Keys:
    """Each block's mean key and value, packed as the keys are. The bias that they will get hides their padding."""
    (k, v, bias), moments, spec = prepared.operands.keys, prepared.moments, prepared.spec
    assert prepared.stats is not None and spec is not None and moments.log_weight is not None
    padded = cdiv(moments.log_weight.shape[2], spec.block) * spec.block
    if bias is not None:
        bias = F.pad(moments.log_weight, (0, padded - moments.log_weight.shape[2]), value=-math.inf)[:, :, None]
    spec = PackSpec(spec.block, k.dtype, v.dtype, bias=bias, rotate=spec.rotate, centre_v=spec.centre_v)
    stats = prepared.stats._replace(v_amax=None, non_finite=None)
    k, v, _ = backend.pack(moments.k_mean, moments.v_mean, stats, spec)
    return Keys(k._replace(length=padded), v._replace(length=padded))
