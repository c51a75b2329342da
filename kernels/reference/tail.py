"""The parts of the tail."""

import itertools
import math

import torch
from torch import Tensor

from ..spec.constants import COVARIANCE_ROWS, LOG2_E
from ..spec.layout import for_heads, spread_rows, take_rows
from ..spec.operands import KeyMoments, Keys, Operands
from .quantize import finite
from .queries import as_operand
from .softmax import FloatKV


def tail_bias(
    operands: Operands, pooled: Keys, q_mean: Tensor, q_variance: Tensor, k_variance: Tensor, protected: int
) -> tuple[Tensor, Tensor]:
    """The pooled keys' bias, and `Tail.lift`.

    With that bias, a block's mean query gives each pooled key the true mass of its block, lifted by half the variance
    that the queries' spread gives the logits. The lift is at most the log of the block's size. The first `protected`
    query blocks skip nothing, so theirs is -inf.
    """
    block, q = operands.block_size[1], as_operand(q_mean, operands)
    lift = q_variance * (operands.scale**2 / LOG2_E / 2) @ for_heads(k_variance, q.shape[1]).mT
    lift = lift.nan_to_num_(math.inf).clamp_max_(math.log2(block))  # huge inputs give NaN
    bias, key_blocks = q.new_full((*q.shape[:3], pooled.k.length), -math.inf), lift.shape[3]
    for at in itertools.product(*map(range, q.shape[:2])):
        keys, means = (FloatKV(source, operands, *at) for source in (operands.keys, pooled))
        logits = (q[at] @ keys.k.T).add_(keys.bias).unflatten(1, (-1, block))
        mass = (logits / LOG2_E).logsumexp(2) * LOG2_E
        bias[at][:, :key_blocks] = mass + lift[at] - q[at] @ means.k[:key_blocks].T
    bias[:, :, :protected] = -math.inf
    return bias, lift.mT


def covariance(
    k: Tensor, v: Tensor, order: Tensor, bias: Tensor | None, moments: KeyMoments, length: int, block: int
) -> Tensor:
    """Of k and v about their blocks' means, from some blocks among the first `length` keys of `order`."""
    assert moments.k_mean is not None and moments.v_mean is not None
    count = min(length, COVARIANCE_ROWS)
    blocks = spread_rows(count // block, length // block, k.device)
    slots = (blocks[:, None] * block + torch.arange(block, device=k.device)).flatten()
    k, v = (
        finite(take_rows(x, order[:, :, slots])) - mean[:, :, slots // block]
        for x, mean in ((k, moments.k_mean), (v, moments.v_mean))
    )
    if bias is not None:
        k, v = (x.where(bias[:, :, 0, slots, None] > -math.inf, 0) for x in (k, v))
    return (k.mT @ v / max(count, 1))[:, :, None]
