"""A sparse call's kernels are compiled side by side before it first runs."""

import json
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from numerics import qkv
from processes import without_interpreter

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.device.support import triton_is_before
from winnow_attention.kernels.pipeline import attend, backend, precompile, retry
from winnow_attention.kernels.pipeline.retry import Recovery
from winnow_attention.kernels.spec.call import Call

pytestmark = pytest.mark.skipif(triton_is_before(3, 6), reason="older Tritons compile one kernel at a time")


def forget_kernels(jit):
    import triton

    jit.replay.recordings.clear()
    for name, module in list(sys.modules.items()):
        for kernel in vars(module).values() if name.startswith(jit.__name__) else ():
            if isinstance(kernel, triton.JITFunction):
                kernel.device_caches.clear()


@pytest.fixture
def compiles(monkeypatch, jit):
    """The thread of each compile, or load from the disk's cache, in a process that has none yet."""
    import triton

    threads = []
    forget_kernels(jit)
    monkeypatch.setattr(precompile, "_precompiled", set())
    monkeypatch.setattr(triton.knobs.compilation, "listener", lambda **_: threads.append(threading.current_thread()))
    return threads


@pytest.mark.gpu
def test_every_kernel_is_compiled_in_the_pool_and_precompiling_changes_no_bit(kernels, compiles, jit, monkeypatch):
    q, k, v = qkv(5000, dim=128)
    options = {"precision": "int8", "sparsity": Sparsity(protected=[(0, 9)]), "mask": k[0, 0, :, 0] > -1}
    first = attention(q, k, v, **options)
    assert len(compiles) > 15 and threading.current_thread() not in compiles

    forget_kernels(jit)
    monkeypatch.setattr(retry, "precompile_once", lambda *_: None)
    assert torch.equal(first, attention(q, k, v, **options))
    assert threading.current_thread() in compiles


@pytest.mark.gpu
def test_after_a_cancelled_precompile_the_next_call_compiles_the_rest(kernels, compiles):
    call = Call(*qkv(5000, dim=128), precision="int8", sparsity=Sparsity())
    with pytest.raises(backend.Cancelled):
        Recovery(cancelled=lambda: bool(compiles)).run_with_retry(attend.run, call)
    stopped_at = len(compiles)
    assert Recovery().run_with_retry(attend.run, call).out.isfinite().all()
    assert 0 < stopped_at < len(compiles) and threading.current_thread() not in compiles


def test_no_step_compiles_after_precompiling_and_a_failed_or_cancelled_compile_is_tried_again():
    pytest.importorskip("triton")
    environment = without_interpreter()
    command = [sys.executable, Path(__file__).with_name("precompile_offline.py")]
    seen = json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)
    # One main loop is the call's own, and the other checks its rounding in 16 bits.
    assert len(seen["with a failure"]) > 15 and seen["after the failure"] == ["_attend", "_attend"]
    assert seen["at any step"] == []
    assert len(seen["cancelled"]) == 1 and "_attend" in seen["after the cancel"]
