"""The output of a clustered call: against the reference, on odd inputs, and to the same bits."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from clustered_calls import SLOW_ON_THE_CPU, assert_alike, clumped, on_both, run, shuffled
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.device.ladder import geforce_proxy
from winnow_attention.kernels.pipeline import chunking
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.constants import LIST_WINDOW
from winnow_attention.kernels.spec.sparsity import BLOCK_SIZES

MASKS = {
    "no mask": lambda batch, heads, keys: None,
    "padding": lambda batch, heads, keys: (
        (gaussian(batch, 1, 1, keys, seed=3) > -0.7) & (torch.arange(keys, device=DEVICE) < keys - 99)
    ),
    "bias": lambda batch, heads, keys: gaussian(batch, heads, 1, keys, seed=3),
}


@pytest.mark.parametrize(
    ("precision", "dim", "mask", "dtype"),
    [  # each row compiles its own kernels, so together they cover the pairs that matter and not the whole grid
        ("int8-full", 128, "padding", torch.bfloat16),
        ("16-bit", 40, "bias", torch.float16),
        pytest.param("16-bit", 128, "no mask", torch.bfloat16, marks=SLOW_ON_THE_CPU),
        pytest.param("16-bit", 256, "padding", torch.bfloat16, marks=SLOW_ON_THE_CPU),
        pytest.param("int8", 64, "bias", torch.bfloat16, marks=SLOW_ON_THE_CPU),
        pytest.param("int8", 256, "no mask", torch.float16, marks=SLOW_ON_THE_CPU),
        pytest.param("int8-full", 64, "no mask", torch.float16, marks=SLOW_ON_THE_CPU),
        pytest.param("int8-full", 160, "bias", torch.float16, marks=SLOW_ON_THE_CPU),
        ("fp8", 160, "no mask", torch.bfloat16),
        pytest.param("fp8-qk", 96, "padding", torch.float16, marks=SLOW_ON_THE_CPU),
    ],
    ids=str,
)
def test_the_kernels_agree_with_their_reference(request, precision, dim, mask, dtype):
    """With shared k/v heads and protected spans, and a mean in k and in v."""
    (batch, heads, q_len, kv_len), dtype = ((2, 4, 1100, 2900), dtype) if GPU else ((1, 2, 140, 700), torch.float16)
    q, k, v = qkv(q_len, kv_len, batch=batch, heads=heads, kv_heads=heads // 2, dim=dim, dtype=dtype)
    q, k, v = q / 2 + q[:, :, :1] / 2, k + 1, v + k / 4 + 0.1
    sparsity = Sparsity(density=0.3, error_limit=0, protected=[(5, 9), (120, 130)], protected_keys=[(300, 333)])
    mask = MASKS[mask](batch, heads, kv_len)
    options = {"mask": mask, "precision": precision, "return_lse": True}
    found, due = on_both(request, q, k, v, sparsity=natural_plan(sparsity, q, k), **options)
    assert_alike(found, due, precision)
    assert error(found.out[:, :, 120:130], exact(q[:, :, 120:130], k, v, mask=mask)) < TOLERANCE[precision]
    assert due.stats.density.max() < 0.7 and due.stats.error.min() > 0.05


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=SLOW_ON_THE_CPU), "int8-full"])
def test_a_list_may_be_longer_than_its_window(request, precision):
    """On a GPU, so are the tail's pools and each part of a dense block."""
    q, k, v = qkv(*((200, 132 * LIST_WINDOW) if GPU else (15, LIST_WINDOW + 700)), heads=1, dim=128)
    sparsity = Sparsity(density=0.03 if GPU else 0.85, error_limit=0)
    v = v + k  # or the output would be the mean of so many random values, which is nearly zero
    found, due = on_both(request, q / 2 + q[:, :, :1], k, v, sparsity=natural_plan(sparsity, q, k), precision=precision)
    assert LIST_WINDOW < found.stats.density * k.shape[2] < 0.95 * k.shape[2]
    assert_alike(found, due, precision)


def test_block_size_changes_nothing():
    q, k, v = clumped(700, heads=1, device="cpu")
    first, *others = (attention(q, k, v, sparsity=Sparsity(block_size=size)) for size in BLOCK_SIZES)
    assert all(torch.equal(first, other) for other in others)


@settings(max_examples=10 if GPU else 2)
@given(q_len=st.integers(1, 200), kv_len=st.integers(1, 260), seed=st.integers(0, 99))
def test_with_every_key_kept_any_plan_gives_dense_attention(kernels, q_len, kv_len, seed):
    q, k, v = qkv(q_len, kv_len, kv_heads=1, heads=2 if GPU else 1, seed=seed, dim=128 if GPU else 32)
    mask = gaussian(kv_len, seed=seed)
    out, lse = attention(q, k, v, mask=mask, precision="int8", sparsity=Sparsity(density=1), return_lse=True)
    assert error(out, exact(q, k, v, mask=mask)) < TOLERANCE["int8"]
    assert (lse - exact_logits(q, k, mask=mask).logsumexp(3)).abs().max() < 0.05


WITHOUT_STRUCTURE = {
    "gaussian": lambda x: x,
    "all equal": torch.ones_like,
    "all zero": torch.zeros_like,
    "one huge outlier": lambda x: x.index_fill(2, torch.tensor([333], device=DEVICE), 60_000),
}


@pytest.mark.parametrize("kind", WITHOUT_STRUCTURE)
@pytest.mark.parametrize("precision", MODES)
def test_inputs_without_structure_give_a_finite_result_and_audit(full_speed, kind, precision):
    q, k, v = map(WITHOUT_STRUCTURE[kind], qkv(2000, dim=128))
    result = run(q, k, v, Sparsity(), precision=precision)
    assert result.out.isfinite().all() and result.stats.error.isfinite().all()
    if kind != "one huge outlier":
        assert error(result.out, exact(q, k, v)) < 0.25
        assert (result.stats.density > 0.8).all() == (kind == "gaussian")


@pytest.mark.exhaustive
@pytest.mark.skipif(GPU, reason="the test above runs the kernels")
@pytest.mark.parametrize("kind", ["all equal", "all zero"])
@pytest.mark.parametrize("precision", ["16-bit", "int8", "int8-full"])
def test_the_kernels_leave_keys_whose_scores_all_tie_to_the_tail(kernels, kind, precision):
    q, k, v = qkv(64, 700, heads=1, dim=32)
    q, k = map(WITHOUT_STRUCTURE[kind], (q, k))
    result = run(q, k, v, Sparsity(), precision=precision)
    assert error(result.out, exact(q, k, v)) < TOLERANCE[precision] and result.stats.density < 0.5


@pytest.mark.parametrize("method", ["clustered", "sla"])
def test_protected_queries_are_dense_and_protected_keys_are_kept(full_speed, method):
    q, k, v = qkv(2000, dim=128)
    spans = [(1500, 1530), (3, 70)]
    k[:, :, 1510] = 0
    q[..., 0], k[..., 0], k[:, :, 1510, 0], k[:, :, 1511, 0] = 8, 0, 20, -20  # a sink that its block's mean hides
    out, due = attention(q, k, v, sparsity=Sparsity(method, 0.05, 0, protected=spans)), exact(q, k, v)
    assert error(out, due) < 0.02
    q, k, v = qkv(2000, dim=128)
    out, due = attention(q, k, v, sparsity=Sparsity(method, 0.05, 0, protected=spans)), exact(q, k, v)
    assert error(out, due) > 0.3
    for start, stop in spans:
        assert error(out[:, :, start:stop], due[:, :, start:stop]) < TOLERANCE["16-bit"]


def test_hidden_keys_join_no_mean(full_speed):
    q, k, v = clumped(2000, dim=128)
    visible = torch.arange(2000, device=DEVICE) % 3 > 0
    v[:, :, ~visible] = 1000
    out = attention(q, k, v, mask=visible, precision="int8", sparsity=Sparsity(density=0.3, error_limit=0))
    assert error(out, exact(q, k, v, mask=visible)) < 0.1


@pytest.mark.parametrize("on", ["full_speed", pytest.param("kernels", marks=pytest.mark.exhaustive)][: 2 - GPU])
def test_a_head_has_the_same_bits_alone_among_others_and_in_any_grouping(request, monkeypatch, on):
    request.getfixturevalue(on)
    q, k, v = clumped(5000 if GPU else 500 if on == "kernels" else 1500, batch=2, heads=3, dim=128, sharpness=0.2)
    q[0, 1] *= 4  # a neighbour that needs more rounds
    options = {"precision": "auto", "sparsity": Sparsity(error_limit=0.05)}
    together = attention(q, k, v, **options)
    assert torch.equal(attention(q[1:, 2:], k[1:, 2:], v[1:, 2:], **options), together[1:, 2:])
    assert torch.equal(attention(*(x.flip(0, 1) for x in (q, k, v)), **options), together.flip(0, 1))
    monkeypatch.setattr(chunking, "SMALL_WORKSPACE", 0)
    monkeypatch.setattr(chunking, "WORKSPACE_PER_Q", 0)
    assert torch.equal(attention(q, k, v, **options), together)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu(kernels):
    q, k, v = clumped(5000, dim=128)
    sparsity = Sparsity(protected=[(5, 99)])
    due = attention(q, k, v, precision="auto", sparsity=sparsity)
    torch.cuda.set_sync_debug_mode("error")
    try:
        plan = sparsity.plan(q, k, v, precision="auto").to("cpu", non_blocking=True)
        out = attention(q, k, v, precision="auto", sparsity=plan)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, due)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "int8-full"])
def test_250_repeats_give_the_same_bits(kernels, precision):
    """Each plans afresh. Some heads run again, one has values that are packed twice, and the GPU is full."""
    q, k, v = clumped(9000, heads=16, dim=128, sharpness=0.2)
    q[:, ::3], v[0, 1, 77, 5] = qkv(9000, heads=6, dim=128, seed=1)[0] / 2, 30_000
    k[:, ::3] = qkv(9000, heads=6, dim=128, seed=1)[1]
    options = {"precision": precision, "sparsity": Sparsity(protected=[(0, 99)]), "strict": True}
    first = attention(q, k, v, **options)
    assert sum(not torch.equal(attention(q, k, v, **options), first) for _ in range(250)) == 0


def seeded_call():
    with geforce_proxy() if os.environ.get("DISABLE_MMA_V3") else contextlib.nullcontext():  # as with --geforce
        return attention(*clumped(3000, dim=128), precision="auto", sparsity=Sparsity())


def test_a_new_process_gives_the_same_bits(full_speed, tmp_path):
    here = Path(__file__).parent
    script = (
        "import runpy, sys, torch; sys.path[:0] = sys.argv[2:]; runpy.run_path(sys.argv[2] + '/conftest.py');"
        "import test_clustered; torch.save(test_clustered.seeded_call(), sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", script, tmp_path / "out.pt", here.parent, here], check=True)
    assert torch.equal(torch.load(tmp_path / "out.pt"), seeded_call())


@pytest.mark.parametrize("method", ["clustered", "sla"])
def test_protected_keys_are_kept_and_make_no_query_dense(full_speed, method):
    q, k, v = qkv(1000, 2000, dim=128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, :600:2, 0], k[:, :, 1:600:2, 0] = 12, -12  # they take nearly all the softmax, which their means hide
    out, stats = attention(q, k, v, sparsity=Sparsity(method, 0.05, 0, protected_keys=[(0, 600)]), return_stats=True)
    assert error(out, exact(q, k, v)) < 0.02 and stats.density.max() < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize(("layout", "precision"), [("channel-major", "int8-full"), ("40 channels", "int8")])
def test_any_layout_gives_the_references_result(request, precision, layout):
    inputs = (
        clumped(1500, dim=40) if layout == "40 channels" else [x.mT.contiguous().mT for x in clumped(1500, dim=128)]
    )
    plan = shuffled(*inputs[:2], Sparsity(density=0.3, error_limit=0))
    assert_alike(*on_both(request, *inputs, sparsity=plan, precision=precision), precision)
