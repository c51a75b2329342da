"""A tensor that is computed each time that it is read, for large ones that a model would keep for a whole forward."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

Compute = Callable[[tuple[slice, ...], torch.dtype], Tensor]  # takes a slice of each axis


class Deferred(Tensor):
    """Slicing it computes that slice alone, and casting it computes nothing. Any other use computes all of it.

    Once it is written to, or a kernel asks for its address, it keeps its values as any tensor does.
    """

    _compute: Compute
    _stored: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, shape: Sequence[int], dtype: torch.dtype, device: torch.device, compute: Compute) -> "Deferred":
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._compute, self._stored = compute, None
        return self

    def __getitem__(self, index: Any) -> Tensor:
        slices = index if isinstance(index, tuple) else (index,)
        if self._stored is not None or not all(isinstance(one, slice) for one in slices):
            return self._read()[index]
        return self._compute((*slices, *[slice(None)] * (self.ndim - len(slices))), self.dtype)

    def __setitem__(self, index: Any, value: Any) -> None:
        self._kept()[index] = value

    def to(self, *args: Any, **kwargs: Any) -> Tensor:
        if self._stored is None and len(args) == 1 and not kwargs and isinstance(args[0], torch.dtype):
            return Deferred(self.shape, args[0], self.device, self._compute)
        return self._read().to(*args, **kwargs)

    def data_ptr(self) -> int:
        return self._kept().data_ptr()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        values = cls._kept if func._schema.is_mutable and isinstance(args[0], cls) else cls._read
        args, kwargs = tree_map_only(cls, values, (args, kwargs or {}))
        return func(*args, **kwargs)

    def _read(self) -> Tensor:
        return self[:] if self._stored is None else self._stored

    def _kept(self) -> Tensor:
        self._stored = self._read()
        return self._stored


def gathered(table: Tensor, axis: int, rows: Tensor) -> Deferred:
    """`table.index_select(axis, rows)`, in the memory of the table."""

    def compute(index: tuple[slice, ...], dtype: torch.dtype) -> Tensor:
        return table[(*index[:axis], slice(None), *index[axis + 1 :])].index_select(axis, rows[index[axis]]).to(dtype)

    return Deferred((*table.shape[:axis], len(rows), *table.shape[axis + 1 :]), table.dtype, table.device, compute)
