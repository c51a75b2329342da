"""The tables of --library: each of its shapes, causal and not."""

import itertools
from collections.abc import Collection, Iterator, Sequence

import torch

from ..progress import say
from . import fp8, module
from .inputs import DTYPES, fit, make_tensors
from .results import LibraryTable

TITLES = fp8.TITLES | module.TITLES


def measure_library(
    chosen: Collection[str], device: torch.device, dtypes: Sequence[str], rounds: int
) -> Iterator[LibraryTable]:
    """`chosen` names the contenders whose modes are measured."""
    for wanted in (*fp8.INPUTS, *module.INPUTS):
        source = fit(wanted, device)
        tensors = make_tensors(source, device)
        for dtype, causal in itertools.product(dtypes, (False, True)):
            say(f"Measuring {source.name} at {source.shape}, {dtype}{', causal' * causal}")
            tensors = [x.to(DTYPES[dtype]) for x in tensors]
            if wanted in fp8.INPUTS:
                rows = fp8.measure_fp8(chosen, tensors, causal, rounds)
            else:
                rows = module.measure_module(chosen, tensors[0], causal, rounds)
            yield LibraryTable(source.name, source.shape, source.note, dtype, causal, rows)
        del tensors
