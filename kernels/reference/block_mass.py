"""How a query block's softmax is spread over a source's keys."""

import itertools

from torch import Tensor

from ..spec.constants import LOG2_E, MASS_ROWS
from ..spec.layout import in_blocks, unpacked
from ..spec.operands import Operands
from .attend import CHUNK_SCORES, FloatKV


def block_mass(operands: Operands) -> Tensor:
    """The softmax summed over evenly spaced rows of each block: (batch, heads, query blocks, padded keys)."""
    block = operands.block_size[0]
    q = unpacked(operands.q)[:, :, : operands.q.length] * operands.scale
    step = max(1, block // MASS_ROWS)
    q, in_bounds = (in_blocks(x, block)[..., ::step, :] for x in (q, q.new_ones(q.shape[2], 1)))
    source = FloatKV(operands.keys, operands, q.shape[1])
    out = q.new_empty(*q.shape[:3], source.k.shape[2])
    chunk = max(1, CHUNK_SCORES // (MASS_ROWS * out.shape[3]))
    for item, head, first in itertools.product(*map(range, q.shape[:2]), range(0, q.shape[2], chunk)):
        blocks = slice(first, first + chunk)
        k, _, bias = source.at(item, head, blocks)
        logits = q[item, head, blocks] @ k.mT + bias[:, None]
        out[item, head, blocks] = ((logits / LOG2_E).softmax(2).nan_to_num() * in_bounds[blocks]).sum(1)
    return out
