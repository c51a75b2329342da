"""The ladder finds a rung within the device's shared memory."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from numerics import DEVICE, DTYPES, PRECISIONS, TOLERANCE, error, exact, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import ladder
from winnow_attention.kernels.sparsity import BLOCK_SIZES, METHODS

triton = pytest.importorskip("triton")


@pytest.fixture
def main_loop(monkeypatch):
    monkeypatch.setattr(ladder, "_fitted", {})
    return sys.modules["winnow_attention.kernels.jit.attend"]._attend


def refuse_launches(monkeypatch, kernel, count):
    """Returns the warps and stages of each launch that is tried."""
    tried, run = [], kernel.run

    def refusing(*args, warmup, **options):
        if not warmup:
            tried.append((options["num_warps"], options["num_stages"]))
            if len(tried) <= count:
                raise triton.OutOfResources(200_000, 101_376, "shared memory")
        return run(*args, warmup=warmup, **options)

    monkeypatch.setattr(kernel, "run", refusing)
    return tried


def test_a_refused_launch_steps_down_and_the_rung_is_remembered(kernels, main_loop, monkeypatch):
    tried = refuse_launches(monkeypatch, main_loop, 2)
    q, k, v = qkv(150)
    for _ in range(2):
        assert error(attention(q, k, v), exact(q, k, v)) < TOLERANCE["16-bit"]
    assert len(tried) == 4 and kernels[0] == kernels[1]


def test_when_every_rung_is_refused_the_error_says_so(jit, main_loop, monkeypatch):
    refuse_launches(monkeypatch, main_loop, 99)
    with ladder.pretend(ladder.Hardware(False, False, 1)), pytest.raises(ladder.NoRungFits, match="shared memory"):
        attention(*qkv(150))


@pytest.mark.parametrize("rung", ladder.LAST_RESORTS, ids=str)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_tile_may_be_a_fraction_of_a_block(kernels, main_loop, monkeypatch, rung, precision):
    q, k, v = qkv(50, 200, heads=1)
    options = {"precision": precision, "sparsity": Sparsity("sla", 0.8)}
    whole = attention(q, k, v, **options)
    monkeypatch.setattr(ladder, "_fitted", {})
    monkeypatch.setattr(ladder, "rungs", lambda *args: [rung])
    assert error(attention(q, k, v, **options), whole) < TOLERANCE[precision] / 2
    assert kernels[-1] == rung


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("dim", [128, 256])
def test_each_mode_runs_within_a_geforce_cards_shared_memory(kernels, main_loop, monkeypatch, precision, dim):
    used, run = [], main_loop.run

    def noting(*args, warmup, **options):
        compiled = run(*args, warmup=warmup, **options)
        used.extend([] if warmup else [compiled.metadata.shared])
        return compiled

    monkeypatch.setattr(main_loop, "run", noting)
    q, k, v = qkv(1001, dim=dim, dtype=DTYPES[-1])
    with ladder.pretend(ladder.hardware_of(torch.device(DEVICE))._replace(shared=ladder.GEFORCE_SHARED)):
        out = attention(q, k, v, precision=precision, sparsity=Sparsity("sla", 1))
    assert error(out, exact(q, k, v)) < TOLERANCE[precision]
    assert 0 < max(used) <= ladder.GEFORCE_SHARED


def check_that_cases_compile_and_fit(arch, cases):
    cases = [case for case in cases if arch >= 89 or case["precision"] != "fp8"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("offline.py"), str(arch), json.dumps(cases)]
    report = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    for case, compiled in zip(cases, json.loads(report), strict=True):
        assert "_attend" in [kernel["name"] for kernel in compiled], case
        assert max(kernel["shared"] for kernel in compiled) <= ladder.GEFORCE_SHARED, case


each_architecture = pytest.mark.parametrize("arch", [86, 89, 90, 120])


@each_architecture
def test_the_default_block_and_the_largest_case_compile_to_fit_geforce(arch):
    default, largest = ({"method": "sla", "block_size": size} for size in ((128, 64), (128, 128)))
    sizes = [{"dim": 128, "sparsity": default}, {"dim": 256, "sparsity": largest}]
    cases = [{"precision": p, **size} for p in PRECISIONS for size in sizes]
    clustered = [{"precision": "int8", "dim": 128, "sparsity": {}}] if arch != 89 else []  # sm_86's code, in int8
    check_that_cases_compile_and_fit(arch, cases + clustered)


@pytest.mark.exhaustive
@each_architecture
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_every_block_size_and_head_dim_compiles_to_fit_geforce(arch, dim):
    patterns = [None, *({"method": method, "block_size": size} for method in METHODS for size in BLOCK_SIZES)]
    cases = [{"precision": p, "dim": dim, "sparsity": sparsity} for p in PRECISIONS for sparsity in patterns]
    check_that_cases_compile_and_fit(arch, [*cases, {"precision": "16-bit", "dim": dim, "dtype": "float16"}])
