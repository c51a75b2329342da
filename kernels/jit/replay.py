"""Repeats a function's kernel launches from a recording, without the Python that worked out their arguments.

A sparse call is some twenty launches, and that Python takes longer than a short clip's kernels do. From one call to
the next, only the addresses change.

A replay cannot differ from the function. Its key holds every argument, and the function can see nothing else. A
recording that meets any PyTorch operation other than an allocation or a view is never replayed.
"""

import copy
import logging
import traceback
from collections.abc import Callable, Hashable, Iterable
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import torch
import triton
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from triton.tools.tensor_descriptor import TensorDescriptor

from ..device.ladder import hardware_of
from ..spec.operands import cdiv

MOST_RECORDINGS = 256
SMALL, ALIGNMENT = 32 * 2**20, 256  # bytes
T = TypeVar("T")
logger = logging.getLogger("winnow")


class Address(NamedTuple):
    """Stands for a tensor in a recorded launch."""

    buffer: int  # an index into the function's tensor arguments, followed by what it allocated
    offset: int  # in bytes


class Descriptor(NamedTuple):
    """Stands for a TMA descriptor, which needs a tensor and not an address."""

    without_base: TensorDescriptor
    buffer: int

    def bound(self, tensors: dict[int, Tensor], addresses: list[int]) -> TensorDescriptor:
        descriptor = copy.copy(self.without_base)
        descriptor.base = tensors[self.buffer]
        return descriptor


class Arguments:
    """Stands for a tuple that holds tensors."""

    def __init__(self, values: Iterable[Any]) -> None:
        self._values = list(values)
        self._tensors = [(at, *x) for at, x in enumerate(self._values) if isinstance(x, Address)]
        self._nested = [(at, x) for at, x in enumerate(self._values) if isinstance(x, Descriptor | Arguments)]

    def bound(self, tensors: dict[int, Tensor], addresses: list[int]) -> tuple:
        values = self._values.copy()
        for at, buffer, offset in self._tensors:
            values[at] = addresses[buffer] + offset  # Triton would ask the driver about a tensor, but not about an int
        for at, nested in self._nested:
            values[at] = nested.bound(tensors, addresses)
        return tuple(values)


class Recording(NamedTuple):
    own: dict[int, tuple[torch.Size, torch.dtype]]  # the buffers that get an allocation each
    offsets: list[int | None]  # of the others, which are small, in the one allocation that they share
    shared_bytes: int
    launches: list[tuple[Callable[..., None], Arguments]]  # a compiled kernel on its grid, and all its arguments
    result: Any


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.buffers, self.inputs, self.launches, self.tma_buffers = list(inputs), len(inputs), [], set()
        self.obstacle: str | None = None  # what a replay would get wrong

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        if operation is torch.ops.aten.new_empty.default:
            self.buffers.append(result)
        elif not (operation.is_view and isinstance(result, Tensor) and _share_memory(result, args[0])):
            self.obstacle = f"PyTorch runs {operation}"
        return result

    def add_launch(self, compiled: Any, programs: int, arguments: tuple) -> None:
        if getattr(compiled, "function", None):
            self.launches.append((compiled[(programs, 1, 1)], Arguments(map(self._recorded, arguments))))
        else:
            self.obstacle = "the kernels are interpreted"

    def finish(self, result: Any) -> Recording | str:
        if _holds_tensors(result):
            self.obstacle = "it returns a tensor"
        own, offsets, shared_bytes = {}, [], 0
        for buffer, x in list(enumerate(self.buffers))[self.inputs :]:
            if x.nbytes > SMALL or buffer in self.tma_buffers:
                own[buffer] = x.shape, x.dtype
            offsets.append(None if buffer in own else shared_bytes)
            shared_bytes += 0 if buffer in own else cdiv(x.nbytes, ALIGNMENT) * ALIGNMENT
        return self.obstacle or Recording(own, offsets, shared_bytes, self.launches, result)

    def _recorded(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            return self._address(value)
        if isinstance(value, TensorDescriptor):
            without_base, (buffer, offset) = copy.copy(value), self._address(value.base)
            without_base.base = None
            self.tma_buffers.add(buffer)
            if offset:
                self.obstacle = "a TMA descriptor starts inside a tensor"
            return Descriptor(without_base, buffer)
        if _holds_tensors(value):
            return Arguments(map(self._recorded, value))
        return value

    def _address(self, x: Tensor) -> Address:
        """Arguments may overlap, as q, k and v often do. So only what the function allocated may be sliced."""
        for buffer, known in enumerate(self.buffers):
            if x.data_ptr() == known.data_ptr() or (buffer >= self.inputs and _share_memory(x, known)):
                return Address(buffer, x.data_ptr() - known.data_ptr())
        self.obstacle = "a kernel takes a tensor that is neither an argument nor allocated with new_empty"
        return Address(0, 0)


recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
recordings: dict[Hashable, Recording | str] = {}  # a string says why that work cannot be replayed


def replayed(work: Callable[..., T], backend: object, *arguments: Any) -> T:
    """Returns `work(backend, *arguments)`. The arguments are tensors, hashable values, and tuples of these."""
    assert work.__closure__ is None, "a value from an enclosing scope would be missing from the key"
    inputs: list[Tensor] = []
    described = _flatten(arguments, inputs)
    device = inputs[0].device
    if device.type == "meta":  # precompiling
        return work(backend, *arguments)
    addresses = [x.data_ptr() for x in inputs]
    key = work, described, device, hardware_of(device), *((at % 16, addresses.index(at)) for at in addresses)
    recording = recordings.get(key)
    if recording is None:
        return _record(key, inputs, lambda: work(backend, *arguments))
    if isinstance(recording, Recording):
        try:
            return _replay(recording, inputs, addresses)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # Triton's launcher is not a public interface, and may have changed
            recordings[key] = traceback.format_exc()
            logger.debug("Winnow could not replay its launches:\n%s", traceback.format_exc())
    return work(backend, *arguments)


def _record(key: Hashable, inputs: list[Tensor], work: Callable[[], T]) -> T:
    token = recorder.set(watching := Recorder(inputs))
    try:
        with watching:
            result = work()
    finally:
        recorder.reset(token)
    if len(recordings) >= MOST_RECORDINGS:
        recordings.clear()
    recordings[key] = watching.finish(result)
    return result


def _replay(recording: Recording, inputs: list[Tensor], addresses: list[int]) -> Any:
    tensors = dict(enumerate(inputs))
    tensors |= {buffer: inputs[0].new_empty(shape, dtype=dtype) for buffer, (shape, dtype) in recording.own.items()}
    shared = inputs[0].new_empty(recording.shared_bytes, dtype=torch.uint8)
    base = shared.data_ptr()
    addresses += [
        tensors[buffer].data_ptr() if offset is None else base + offset
        for buffer, offset in enumerate(recording.offsets, len(inputs))
    ]
    stream = triton.runtime.driver.active.get_current_stream(inputs[0].device.index)
    for start, arguments in recording.launches:
        start(*arguments.bound(tensors, addresses), stream=stream)
    return recording.result


def _flatten(value: Any, tensors: list[Tensor]) -> Hashable:
    """`value` with a layout in the place of each tensor. The tensors are added to the list."""
    if isinstance(value, tuple):
        return tuple([_flatten(item, tensors) for item in value])
    if isinstance(value, Tensor):
        tensors.append(value)
        return value.shape, value.stride(), value.dtype
    return value


def _holds_tensors(value: Any) -> bool:
    return any(map(_holds_tensors, value)) if isinstance(value, tuple) else isinstance(value, Tensor)


def _share_memory(a: Tensor, b: Tensor) -> bool:
    return a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
