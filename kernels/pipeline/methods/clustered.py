"""Each block of similar queries keeps its own single keys, and a tail of pooled keys stands in for the others.

`planner` has ordered the tokens, so that each query block and each pool of keys holds similar ones. The tail's
first-order term is the idea of PISA (Li et al., 2026).
"""

import itertools
from collections.abc import Iterator

from ...spec.constants import FEWEST_KEYS, OUTLIERS
from ...spec.operands import Operands, pool_size
from ...spec.sparsity import SparsityConfig
from ..backend import KernelSet
from ..inputs import ChunkInputs
from ..pack import Packing


def candidates(sparsity: SparsityConfig, kv_len: int) -> int:
    """The keys that may be skipped. They fill whole pools: what is left over joins the outliers."""
    keys = sparsity.unprotected(0, kv_len)[1]
    return max(0, keys - OUTLIERS) // pool_size(keys) * pool_size(keys)


def count(sparsity: SparsityConfig, kv_len: int) -> int:
    """In keys. The outliers are part of the density."""
    keys = sparsity.unprotected(0, kv_len)[1]
    return max(FEWEST_KEYS, round(sparsity.density * keys)) - (keys - candidates(sparsity, kv_len))


def choices(backend: KernelSet, inputs: ChunkInputs, packing: Packing) -> Iterator[Operands]:
    operands = packing.operands
    operands = operands._replace(tail=backend.make_tail(operands, packing.stats, packing.keys, packing.queries))
    for this_round in itertools.count():
        marks = backend.mark_keys(operands, packing.queries, this_round)
        operands = operands._replace(marks=marks)
        yield operands
