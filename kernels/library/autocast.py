"""Gives attention's inputs the type that `torch.autocast` gives those of PyTorch's own."""

from typing import Any

import torch
from torch import Tensor


def autocast_inputs(*inputs: Any) -> tuple[Any, ...]:
    """Whatever autocast leaves alone comes back as it is: float64, a bool mask, or anything that is no tensor."""
    return tuple(x.to(torch.get_autocast_dtype(x.device.type)) if _is_cast(x) else x for x in inputs)


def _is_cast(x: object) -> bool:
    if not (isinstance(x, Tensor) and x.dtype in (torch.float32, torch.float16, torch.bfloat16)):
        return False
    return not x.is_meta and torch.is_autocast_enabled(x.device.type)
