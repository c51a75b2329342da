"""Checks the arguments that only `sink_attention` has."""

from typing import Any

import torch
from torch import Tensor

from .call import Sink, check_inputs
from .quantized import Quantized


def checked_sink(q: Tensor, k: Tensor, v: Tensor, prefix: Any, bias: Any, normalize: bool) -> Sink:
    if isinstance(q, Quantized) or isinstance(k, Quantized):
        raise ValueError("sink_attention is 16-bit. For Quantized q and k, use attention and merge_attention.")
    check_inputs(q, k, v)
    if not (isinstance(prefix, tuple | list) and len(prefix) == 2 and all(isinstance(x, Tensor) for x in prefix)):
        raise ValueError("prefix must be a pair of tensors, (k, v). For none, give both with no tokens.")
    prefix_k, prefix_v = prefix
    due = [(*x.shape[:2], *prefix_k.shape[2:3], x.shape[3]) for x in (k, v)]
    if [tuple(x.shape) for x in prefix] != due:
        raise ValueError(
            f"The prefix is {tuple(prefix_k.shape)} and {tuple(prefix_v.shape)}, and the window {tuple(k.shape)} and "
            f"{tuple(v.shape)}. They may differ only in their tokens."
        )
    if any((x.dtype, x.device) != (q.dtype, q.device) for x in prefix):
        raise ValueError(f"The prefix's type or device is not the window's. Convert it to {q.dtype} on {q.device}.")
    return Sink(prefix_k, prefix_v, None if bias is None else _checked_bias(bias, q), normalize)


def _checked_bias(bias: Any, q: Tensor) -> Tensor:
    problem = f"bias must be a number, or one for each of the {q.shape[1]} heads: (heads,) or (batch, heads)."
    if isinstance(bias, int | float):  # copying it to a GPU would wait for the GPU
        return q.new_zeros(q.shape[:2], dtype=torch.float32) + bias
    try:
        return torch.as_tensor(bias, dtype=torch.float32).to(q.device).expand(q.shape[:2])
    except (TypeError, ValueError, RuntimeError) as error:
        raise ValueError(problem) from error


def checked_window_length(length: Any) -> int | None:
    """A length past the window's end hides nothing."""
    if not (length is None or isinstance(length, int)) and hasattr(length, "tolist"):  # a tensor's or NumPy's number
        length = length.tolist()
    if not (length is None or (isinstance(length, int) and length >= 0)):
        raise ValueError(f"window_length is {length!r}. Give the number of the window's keys that count, from 0.")
    return length
