"""A prefix and a window as the main loop's two sources. The window is the first, as `causal` hides only its keys."""

from torch import Tensor

from .backend import Backend
from .call import Sink
from .groups import Group
from .operands import LOG2_E, Keys, Operands, Recipe, blocks_in
from .prepare import Inputs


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
