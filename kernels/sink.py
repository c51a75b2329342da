"""A prefix and a window as the main loop's two sources. The window is the first, as `causal` hides only its keys."""

from typing import Any

import torch
from torch import Tensor

from .backend import Backend
from .call import Sink, check_inputs
from .groups import Group
from .operands import LOG2_E, Keys, Operands, Recipe, blocks_in
from .prepare import Inputs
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


def prepare_sink(backend: Backend, inputs: Inputs, sink: Sink, group: Group, block_size: tuple[int, int]) -> Operands:
    q, (block_q, block_k) = inputs.q, block_size
    window, prefix = (inputs.k, inputs.v), (group.of_kv(sink.k), group.of_kv(sink.v))
    keys, extra = _source(backend, window, prefix, block_k), _source(backend, prefix, window, block_k)
    if sink.bias is not None:
        padded = max(1, blocks_in(keys.k.length, block_k)) * block_k
        keys = keys._replace(bias=(group.of_q(sink.bias) * LOG2_E)[:, :, None, None].repeat(1, 1, 1, padded))
    return Operands(backend.pack(q, Recipe(block_q, q.dtype)), keys, inputs.scale * LOG2_E, block_size, extra=extra)


def _source(backend: Backend, own: tuple[Tensor, Tensor], other: tuple[Tensor, Tensor], block: int) -> Keys:
    """An empty source points at the other's first key and reads none of it, so that it needs no kernel of its own."""
    length = own[0].shape[2]
    tensors = own if length else (x[:, :, :1] for x in other)
    k, v = (backend.pack(x, Recipe(block, x.dtype))._replace(length=length) for x in tensors)
    return Keys(k, v)
