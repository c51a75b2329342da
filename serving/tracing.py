"""Lets an op in a compiled graph reach a Python object, so that the graph holds nothing of a run or a step.

The op takes a marker, which is a tensor that holds the object's number. torch.compile would bake an int into the graph
and trace again for each object, whereas a tensor is an input.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..kernels.library.ops import NAMESPACE

_numbers = itertools.count()
_owners: "weakref.WeakValueDictionary[int, Any]" = weakref.WeakValueDictionary()


def marker_for(owner: object) -> Tensor:
    _owners[number := next(_numbers)] = owner
    with torch.inference_mode(False):
        return torch.tensor(number, device="cpu")


def owner_of(marker: Tensor) -> Any:
    return _owners[int(marker)]


def stateful_op(name: str) -> Callable[[Callable[..., Any]], Any]:
    """Makes an op of a function that has a `marker` argument.

    The op claims to write to its marker, so the compiler keeps the ops of one owner in order, and drops none. It is
    kept out of CUDA graphs, which would replay one step's route.
    """
    return torch.library.custom_op(f"{NAMESPACE}::{name}", mutates_args=("marker",), tags=(torch.Tag.cudagraph_unsafe,))
