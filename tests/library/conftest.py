"""Runs the library on the Triton kernels: compiled on a GPU, else in the interpreter."""

from unittest import mock

import pytest
import torch
from numerics import GPU

from winnow_attention.kernels.spec.kernel_config import KernelConfig


@pytest.fixture
def poisoned(monkeypatch):
    """Fresh memory is full of NaN, or of a wild index, so that a read of what nothing wrote shows."""

    def poisoning(allocate):
        def allocate_and_poison(*args, **kwargs):
            x = allocate(*args, **kwargs)
            if type(x) is not torch.Tensor or x.is_meta:  # fake and meta tensors have no memory
                return x
            with torch._C._DisableTorchDispatch():  # or replay would take this for a write that it must not drop
                x.fill_(float("nan") if x.is_floating_point() else torch.iinfo(x.dtype).max // 2)
            return x

        return allocate_and_poison

    monkeypatch.setattr(torch.Tensor, "new_empty", poisoning(torch.Tensor.new_empty))
    monkeypatch.setattr(torch, "empty_like", poisoning(torch.empty_like))


@pytest.fixture
def kernels(monkeypatch, poisoned):
    """The configs on which the main loop was launched. The test fails if there are none, or if anything else ran."""
    pytest.importorskip("triton")
    from winnow_attention.kernels import jit, reference
    from winnow_attention.kernels.jit import replay
    from winnow_attention.kernels.library import eager
    from winnow_attention.kernels.pipeline import first_use

    launched, by_reference, tail_mismatch = [], reference.attend, first_use._tail_mismatch

    def first_use_may_ask_the_reference(*args):
        with mock.patch.object(reference, "attend", by_reference):
            return tail_mismatch(*args)

    def noted(*args):
        result = replay.replayed(*args)
        if isinstance(result, KernelConfig) and jit.launch.precompiled.get() is None:
            launched.append(result)
        return result

    if not GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(replay, "recordings", {})
    monkeypatch.setattr(jit, "replayed", noted)
    monkeypatch.setattr(eager, "run_in_pytorch", lambda call: pytest.fail("the call ran in PyTorch"))
    monkeypatch.setattr(reference, "attend", lambda *args: pytest.fail("the call ran on the reference"))
    monkeypatch.setattr(first_use, "_tail_mismatch", first_use_may_ask_the_reference)
    yield launched
    assert launched, "the main loop never ran"


@pytest.fixture
def full_speed(request):
    """The kernels on a GPU, else the reference."""
    if GPU:
        request.getfixturevalue("kernels")


@pytest.fixture
def jit(monkeypatch, poisoned):
    """The kernels' operations, to call one by one."""
    if not GPU:
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    return pytest.importorskip("winnow_attention.kernels.jit")
