"""Launches a piece of work from a cached description of it, in place of the Python that would describe it again.

A sparse call is some twenty launches. Working out their arguments, and Triton's binding of them, takes longer than a
short clip's kernels do. But from one call to the next, only the addresses change.
"""

import copy
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from ..spec.operands import cdiv

MOST_DESCRIPTIONS = 256
SMALL, ALIGNMENT = 32 * 2**20, 256  # bytes
UNSEEN: Any = object()
T = TypeVar("T")


class Slot(NamedTuple):
    """Stands for a tensor."""

    place: int  # among the work's inputs, then its scratch


class Descriptor(NamedTuple):
    """Stands for a TMA descriptor."""

    without_base: TensorDescriptor
    base: Slot

    def bound(self, tensors: dict[int, Tensor], addresses: list[int]) -> TensorDescriptor:
        descriptor = copy.copy(self.without_base)
        descriptor.base = tensors[self.base.place]
        return descriptor


class Arguments:
    """Stands for a tuple that holds tensors."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self._slots = [(at, x.place) for at, x in enumerate(self._values) if isinstance(x, Slot)]
        self._nested = [(at, x) for at, x in enumerate(self._values) if isinstance(x, Descriptor | Arguments)]

    def bound(self, tensors: dict[int, Tensor], addresses: list[int]) -> tuple:
        values = self._values.copy()
        for at, place in self._slots:
            values[at] = addresses[place]  # Triton would ask the driver about a tensor, but takes an int as it is
        for at, nested in self._nested:
            values[at] = nested.bound(tensors, addresses)
        return tuple(values)


class Description(NamedTuple):
    scratch: dict[int, tuple[torch.Size, torch.dtype]]  # by place
    offsets: list[int | None]  # of the other scratch tensors, which are small, and share one allocation
    shared_bytes: int
    launches: list[tuple[Callable[..., None], Arguments]]  # a compiled kernel on its grid, and all its arguments
    result: Any


class Recorder:
    def __init__(self, inputs: Sequence[Tensor]) -> None:
        self.tensors, self.launches, self.descriptor_bases, self.complete = list(inputs), [], [], True

    def add_launch(self, compiled: Any, programs: int, arguments: tuple) -> None:
        self.complete &= bool(getattr(compiled, "function", None))  # the interpreter compiles nothing
        if self.complete:
            self.launches.append((compiled[(programs, 1, 1)], Arguments(map(self.described, arguments))))

    def described(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            addresses = [tensor.data_ptr() for tensor in self.tensors]
            self.complete &= value.data_ptr() in addresses
            return Slot(addresses.index(value.data_ptr()) if self.complete else 0)
        if isinstance(value, TensorDescriptor):
            without_base = copy.copy(value)
            without_base.base = None
            self.descriptor_bases.append(self.described(value.base))
            return Descriptor(without_base, self.descriptor_bases[-1])
        if isinstance(value, tuple) and any(isinstance(item, Tensor) for item in value):
            return Arguments(map(self.described, value))
        return value


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
descriptions: dict[Hashable, Description | None] = {}  # None for work that cannot be replayed


def scratch(beside: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An empty tensor that only kernels write."""
    tensor = beside.new_empty(shape, dtype=dtype)
    if (recording := recorder.get()) is not None:
        recording.tensors.append(tensor)
    return tensor


def replayed(key: Hashable, inputs: Sequence[Tensor], work: Callable[[], T]) -> T:
    """Returns `work()`. `key` and the inputs' layouts must decide every launch, and every argument but the addresses.

    Only launches are repeated, so `work` must not write to `inputs` or `scratch` with PyTorch. If a kernel takes any
    other tensor, the work runs anew each time.
    """
    if inputs[0].is_meta:  # precompiling
        return work()
    addresses = [x.data_ptr() for x in inputs]
    layouts = [
        (x.shape, x.stride(), x.dtype, at % 16, addresses.index(at)) for x, at in zip(inputs, addresses, strict=True)
    ]
    key = key, inputs[0].device, *layouts
    description = descriptions.get(key, UNSEEN)  # in one look, as another GPU's thread may clear them
    if description is UNSEEN:
        return _record(key, inputs, work)
    if description is None:
        return work()

    tensors = dict(enumerate(inputs))
    tensors |= {at: inputs[0].new_empty(shape, dtype=dtype) for at, (shape, dtype) in description.scratch.items()}
    shared = inputs[0].new_empty(description.shared_bytes, dtype=torch.uint8)
    base = shared.data_ptr()
    addresses += [
        tensors[at].data_ptr() if x is None else base + x for at, x in enumerate(description.offsets, len(inputs))
    ]
    stream = triton.runtime.driver.active.get_current_stream(inputs[0].device.index)
    for start, arguments in description.launches:
        start(*arguments.bound(tensors, addresses), stream=stream)
    return tensors[description.result.place] if type(description.result) is Slot else description.result


def _record(key: Hashable, inputs: Sequence[Tensor], work: Callable[[], T]) -> T:
    token = recorder.set(recording := Recorder(inputs))
    try:
        result = work()
    finally:
        recorder.reset(token)
    described, apart, offsets, shared_bytes = recording.described(result), {}, [], 0
    for place, x in list(enumerate(recording.tensors))[len(inputs) :]:
        if x.nbytes > SMALL or Slot(place) in (described, *recording.descriptor_bases):
            apart[place] = x.shape, x.dtype
        offsets.append(None if place in apart else shared_bytes)
        shared_bytes += 0 if place in apart else cdiv(x.nbytes, ALIGNMENT) * ALIGNMENT
    description = Description(apart, offsets, shared_bytes, recording.launches, described)
    if len(descriptions) >= MOST_DESCRIPTIONS:
        descriptions.clear()
    descriptions[key] = description if recording.complete else None
    return result
