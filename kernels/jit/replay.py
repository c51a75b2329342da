"""Repeats a function's kernel launches from a recording, without the Python that worked out their arguments.

A sparse call is some twenty launches, and that Python takes longer than a short clip's kernels do. From one call to
the next, only the addresses change.

A replay cannot differ from the function. Its key holds every argument, and the function can see nothing else. A
recording that meets any PyTorch operation other than an allocation or a view is never replayed.
"""

import copy
import logging
import operator
import traceback
from collections.abc import Callable, Hashable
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


class Recording(NamedTuple):
    """Each argument of each launch has a place in `table`. A buffer is one of the function's tensor arguments, or one
    that it allocated.
    """

    table: list[Any]  # None where a value must be filled in
    addresses: list[tuple[int, int, int]]  # the place, the buffer, and an offset in bytes
    descriptors: list[tuple[int, int, TensorDescriptor]]  # the place, the buffer, and a TMA descriptor without its base
    tuples: list[tuple[int, Callable[[list[Any]], tuple]]]  # the place, and what makes it from earlier places
    launches: list[tuple[Any, int, int]]  # a compiled kernel, its programs, and the place of its arguments
    own: dict[int, tuple[torch.Size, torch.dtype]]  # the buffers that get an allocation each
    offsets: list[int | None]  # of the others, which are small, in the one allocation that they share
    shared_bytes: int = 0
    result: Any = None


class Recorder(TorchDispatchMode):
    def __init__(self, inputs: list[Tensor]) -> None:
        super().__init__()
        self.buffers, self.inputs, self.recording = list(inputs), len(inputs), Recording([], [], [], [], [], {}, [])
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
            self.recording.launches.append((compiled, programs, self._place_of(arguments)))
        else:
            self.obstacle = "the kernels are interpreted"

    def finish(self, result: Any) -> Recording | str:
        if _holds_tensors(result):
            self.obstacle = "it returns a tensor"
        recording, shared_bytes = self.recording, 0
        for buffer, x in list(enumerate(self.buffers))[self.inputs :]:
            if x.nbytes > SMALL or any(buffer == base for _, base, _ in recording.descriptors):
                recording.own[buffer] = x.shape, x.dtype
            recording.offsets.append(None if buffer in recording.own else shared_bytes)
            shared_bytes += 0 if buffer in recording.own else cdiv(x.nbytes, ALIGNMENT) * ALIGNMENT
        return self.obstacle or recording._replace(shared_bytes=shared_bytes, result=result)

    def _place_of(self, value: Any) -> int:
        recording, place = self.recording, len(self.recording.table)
        recording.table.append(None)
        if isinstance(value, Tensor):  # Triton would ask the driver about a tensor, but takes an int as an address
            recording.addresses.append((place, *self._address(value)))
        elif isinstance(value, TensorDescriptor):
            without_base, (buffer, offset) = copy.copy(value), self._address(value.base)
            without_base.base = None
            recording.descriptors.append((place, buffer, without_base))
            if offset:
                self.obstacle = "a TMA descriptor starts inside a tensor"
        elif _holds_tensors(value):
            getter = operator.itemgetter(*map(self._place_of, value))
            recording.tuples.append((place, getter if len(value) > 1 else lambda table: (getter(table),)))
        else:
            recording.table[place] = value
        return place

    def _address(self, x: Tensor) -> tuple[int, int]:
        """Arguments may overlap, as q, k and v often do. So only what the function allocated may be sliced."""
        for buffer, known in enumerate(self.buffers):
            if x.data_ptr() == known.data_ptr() or (buffer >= self.inputs and _share_memory(x, known)):
                return buffer, x.data_ptr() - known.data_ptr()
        self.obstacle = "a kernel takes a tensor that is neither an argument nor allocated with new_empty"
        return 0, 0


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
    table = recording.table.copy()
    for place, buffer, offset in recording.addresses:
        table[place] = addresses[buffer] + offset
    for place, buffer, without_base in recording.descriptors:
        table[place] = copy.copy(without_base)
        table[place].base = tensors[buffer]
    for place, getter in recording.tuples:
        table[place] = getter(table)
    stream = triton.runtime.driver.active.get_current_stream(inputs[0].device.index)
    for kernel, programs, place in recording.launches:  # as `kernel[grid]` does, less its hooks for profilers
        kernel.run(programs, 1, 1, stream, kernel.function, kernel.packed_metadata, None, None, None, *table[place])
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
