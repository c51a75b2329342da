"""A sparse call's kernels are compiled side by side before it first runs."""

import sys
import threading
from dataclasses import replace

import pytest
import torch
from numerics import qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import backend, pipeline, rehearsal
from winnow_attention.kernels.call import Call
from winnow_attention.kernels.recovery import Recovery

pytestmark = pytest.mark.gpu


@pytest.fixture
def compiles(monkeypatch, jit):
    """The thread of each compile, or load from the disk's cache, in a process that has none yet."""
    import triton

    threads = []
    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith(jit.__name__) else ():
            if isinstance(kernel, triton.JITFunction):
                kernel.device_caches.clear()
    monkeypatch.setattr(rehearsal, "_rehearsed", set())
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread()))
    return threads


def test_every_kernel_is_compiled_in_the_pool_and_the_rehearsal_changes_no_bit(kernels, compiles):
    q, k, v = qkv(5000, dim=128)
    options = {"precision": "int8", "sparsity": Sparsity(protected=[(0, 9)]), "mask": k[0, 0, :, 0] > -1}
    first = attention(q, k, v, **options)
    assert len(compiles) > 15 and threading.current_thread() not in compiles
    assert torch.equal(first, attention(q, k, v, **options))


def test_after_a_cancelled_rehearsal_the_next_call_compiles_the_rest(kernels, compiles):
    call, asked = Call(*qkv(5000, dim=128), precision="int8", sparsity=Sparsity()), []
    with pytest.raises(backend.Cancelled):
        Recovery().attempt(pipeline.run, replace(call, cancelled=lambda: asked.append(1) or len(asked) > 5))
    stopped_at = len(compiles)
    assert Recovery().attempt(pipeline.run, call).out.isfinite().all()
    assert 0 < stopped_at < len(compiles) and threading.current_thread() not in compiles
