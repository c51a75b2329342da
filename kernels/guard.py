"""The audit and the guard: a sample of rows, attended exactly, says how many blocks each head needs."""

from .backend import Backend
from .masks import in_key_order
from .operands import Keys, Operands, Packed, Ranking, Recipe, Verdict
from .prepare import Inputs


def audit(backend: Backend, inputs: Inputs, operands: Operands, ranking: Ranking, limit: float) -> Verdict:
    """The truth comes from the inputs themselves, so the error includes that of 8-bit products."""
    block = operands.block_size[1]
    bias = None if inputs.bias is None else in_key_order(inputs.bias, inputs.k.shape[1], None, block)
    k, v = (backend.pack(x, Recipe(block, x.dtype)) for x in (inputs.k, inputs.v))
    q = Packed(inputs.q, operands.q.length, inputs.q.dtype)
    exact = Operands(q, Keys(k, v, bias), operands.scale, operands.block_size, q_order=operands.q_order)
    return backend.audit(exact, operands, ranking, limit)
