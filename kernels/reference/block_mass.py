"""How a query block's softmax is spread over the pooled keys."""

import itertools

from torch import Tensor

from ..spec.constants import LOG2_E, MASS_ROWS
from ..spec.operands import Keys, Operands
from .quantize import finite
from .queries import as_operand, gathered, tokens_in_blocks
from .softmax import FloatKV


def block_mass(operands: Operands, pooled: Keys, q_mean: Tensor) -> Tensor:
    """The softmax summed over evenly spaced rows of each block: (batch, heads, query blocks, padded keys).

    The rows are moved to have the whole block's mean, or the sample's own would drown what a few rows need.
    """
    block = operands.block_size[0]
    tokens = tokens_in_blocks(operands.q, block)[..., :: block // MASS_ROWS]
    x = finite(gathered(operands.q, tokens))
    q = as_operand(x + (q_mean - x.sum(3) / (tokens >= 0).sum(3, keepdim=True))[:, :, :, None], operands)
    out = q.new_empty(*q.shape[:3], pooled.k.length)
    for at in itertools.product(*map(range, q.shape[:2])):
        keys = FloatKV(pooled, operands, *at)
        shares = ((q[at] @ keys.k.T + keys.bias[:, None]) / LOG2_E).softmax(2).nan_to_num()
        out[at] = (shares * (tokens[at] >= 0)[..., None]).sum(1)
    return out
