"""What the methods that keep whole key blocks share."""

import itertools
from collections.abc import Iterator

from torch import Tensor

from ...spec.operands import Operands
from ..backend import KernelSet


def highest_blocks(backend: KernelSet, operands: Operands, scores: Tensor | None) -> Iterator[Operands]:
    for this_round in itertools.count():
        operands = operands._replace(lookup=backend.select(operands, scores, this_round))
        yield operands
