"""The clustered method's machinery: plans, the guard, protection, and inputs without structure."""

import contextlib
import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Plan, Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.device.ladder import geforce_proxy
from winnow_attention.kernels.pipeline import attend, chunking, planner
from winnow_attention.kernels.spec.call import make_call
from winnow_attention.kernels.spec.sparsity import BLOCK_SIZES


def clumped(q_len, kv_len=None, *, sharpness=0.6, **options):
    """Each token is near one of six centres, in no order."""
    q, k, v = qkv(q_len, kv_len, **options)
    centres = gaussian(6, q.shape[3], seed=9, dtype=q.dtype, device=q.device)
    q, k, v = (centres[torch.arange(x.shape[2]) ** 2 % 11 % 6] + 0.3 * x for x in (q, k, v))
    return sharpness * q, k, v


def shuffled(q, k, sparsity):
    """A plan that costs nothing to make."""
    return Plan(sparsity, *(gaussian(*x.shape[:3], seed=7, dtype=torch.float32).argsort(2).int() for x in (q, k)))


def run(q, k, v, sparsity, **options):
    return attend.run(make_call(q, k, v, sparsity=sparsity, **options))


OTHER_BLOCKS = [
    pytest.param("int8-full", size, marks=() if GPU else pytest.mark.exhaustive) for size in BLOCK_SIZES[1:]
]


@pytest.mark.parametrize(
    ("precision", "block_size"), [*((p, BLOCK_SIZES[0]) for p in MODES if GPU or p != "int8"), *OTHER_BLOCKS]
)
def test_the_tail_and_the_guard_agree_with_their_reference(request, precision, block_size):
    q, k, v = qkv(*((1100, 1500) if GPU else (140, 500)), kv_heads=1, dim=128 if GPU else 48)
    q[:, 0] /= 4  # one head holds the limit, and the other is raised
    k, v = k + 1, v + (1.6 / math.sqrt(v.shape[2]))
    plan = shuffled(q, k, Sparsity(density=0.2, error_limit=0.3, block_size=block_size))
    options = {"precision": precision, "return_lse": True}
    due = run(q.cpu(), k.cpu(), v.cpu(), Plan(plan.sparsity, plan.q_order.cpu(), plan.k_order.cpu()), **options)
    request.getfixturevalue("kernels")
    found = run(q, k, v, plan, **options)
    assert due.stats.guard_level[0, 0] == 0 < due.stats.guard_level[0, 1]
    assert torch.equal(found.stats.guard_level.cpu(), due.stats.guard_level)
    torch.testing.assert_close(found.stats.density.cpu(), due.stats.density)
    unrounded = TOLERANCE["fp8"] if precision == "fp8" and not GPU else 0.001  # the interpreter does not round to FP8
    torch.testing.assert_close(found.stats.error.cpu(), due.stats.error, rtol=0.1, atol=unrounded)
    # A near tie between two blocks may fall either way, so compare the typical row.
    for ours, theirs in ((found.out, due.out), (found.lse[..., None], due.lse[..., None])):
        gaps = (ours.cpu().float() - theirs.float()).norm(dim=3) / theirs.float().norm(dim=3)
        assert gaps.median() < TOLERANCE[precision]


def test_a_tile_of_protected_blocks_alone_changes_nothing_for_the_others(request):
    """The kernels that take a row for each query block skip such a tile."""
    block, blocks = 32, 128 if GPU else 64
    q, k, v = qkv(9 + block * blocks, 500, heads=1, dim=128 if GPU else 32)
    sparsity = Sparsity(density=0.5, error_limit=0, block_size=(block, block), protected=[(0, 9)])
    plan = sparsity.plan(q.cpu(), k.cpu(), v.cpu())
    due = run(q.cpu(), k.cpu(), v.cpu(), plan, precision="int8")
    request.getfixturevalue("kernels")
    found = run(q, k, v, plan, precision="int8")
    gaps = (found.out.cpu().float() - due.out.float()).norm(dim=3) / due.out.float().norm(dim=3)
    assert gaps[..., :9].max() < TOLERANCE["int8"] and gaps[..., 9:].median() < TOLERANCE["int8"]
    torch.testing.assert_close(found.stats.expected_error.cpu(), due.stats.expected_error, rtol=0.1, atol=0)


@settings(max_examples=10 if GPU else 2)
@given(q_len=st.integers(1, 200), kv_len=st.integers(1, 260), seed=st.integers(0, 99))
def test_with_every_block_kept_any_plan_gives_dense_attention(kernels, q_len, kv_len, seed):
    q, k, v = qkv(q_len, kv_len, kv_heads=1, heads=2 if GPU else 1, seed=seed, dim=128 if GPU else 32)
    mask = gaussian(kv_len, seed=seed)
    out, lse = attention(q, k, v, mask=mask, precision="int8", sparsity=Sparsity(density=1), return_lse=True)
    assert error(out, exact(q, k, v, mask=mask)) < TOLERANCE["int8"]
    assert (lse - exact_logits(q, k, mask=mask).logsumexp(3)).abs().max() < 0.05


@pytest.mark.parametrize("fill", [None, 0.0, math.nan])
def test_bisecting_permutes_and_finds_the_clumps(jit, fill):
    length = 40_000 if GPU else 1300
    features = gaussian(1, 1, length, 16, dtype=torch.float32)
    features[..., 3] += 9 * (torch.arange(length, device=DEVICE) % 4)
    order = torch.arange(length, dtype=torch.int32, device=DEVICE).flip(0)[None, None]
    stored = features if fill is None else torch.full_like(features, fill)
    order = order[..., 64:]
    found = jit.bisect(stored.bfloat16() if GPU else stored, order, 128)
    assert torch.equal(found.sort().values, order.flip(2))
    if fill is None:
        ours, due = (
            sum(block.var(0).sum() for block in features[0, 0, x[0, 0]].split(128))
            for x in (found, reference.bisect(features, order, 128))
        )
        assert ours < 1.1 * due


def test_features_keep_the_same_distances_as_their_reference(jit):
    x, other = (gaussian(1, 1, 1024, 48, seed=seed) * 0.85 ** torch.arange(48, device=DEVICE).half() for seed in (0, 1))
    ours, due = (ops.project(x + 1, *ops.pca_basis(x + 1, other))[0, 0, :200].float() for ops in (jit, reference))
    assert error(torch.cdist(ours, ours), torch.cdist(due, due)) < 0.02


def test_a_plan_finds_structure_that_the_natural_order_hides_and_can_be_kept(kernels):
    q, k, _ = clumped(4000 if GPU else 640, heads=1)
    v = gaussian(*q.shape, seed=1)
    sparsity = Sparsity(density=0.6, error_limit=0, block_size=(64, 64))
    plan = sparsity.plan(q, k, v)
    out = attention(q, k, v, sparsity=plan)
    unordered = attention(q, k, v, sparsity=shuffled(q, k, sparsity))
    assert error(out, exact(q, k, v)) < 0.5 * error(unordered, exact(q, k, v))
    assert torch.equal(attention(q, k, v, sparsity=plan.to("cpu")), out)
    with pytest.raises(ValueError, match="The plan is for a q of"):
        attention(q[:, :, 1:], k, v, sparsity=plan)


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


@pytest.mark.gpu
def test_a_head_has_the_same_bits_alone_among_others_and_in_any_grouping(kernels, monkeypatch):
    q, k, v = clumped(5000, batch=2, heads=3, dim=128, sharpness=0.2)
    options = {"precision": "auto", "sparsity": Sparsity(error_limit=0.05)}
    together = attention(q, k, v, **options)
    assert torch.equal(attention(q[1:, 2:], k[1:, 2:], v[1:, 2:], **options), together[1:, 2:])
    monkeypatch.setattr(chunking, "SMALL_WORKSPACE", 0)
    monkeypatch.setattr(chunking, "WORKSPACE_PER_Q", 0)
    assert torch.equal(attention(q, k, v, **options), together)


@pytest.mark.gpu
def test_nothing_waits_for_the_gpu(kernels):
    q, k, v = clumped(5000, dim=128)
    sparsity = Sparsity(protected=[(5, 99)])
    attention(q, k, v, precision="auto", sparsity=sparsity)
    torch.cuda.set_sync_debug_mode("error")
    try:
        out = attention(q, k, v, precision="auto", sparsity=sparsity.plan(q, k, v).to("cpu", non_blocking=True))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.equal(out, attention(q, k, v, precision="auto", sparsity=sparsity))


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


def test_values_whose_squares_overflow_leave_the_guard_working(full_speed):
    q, k, v = qkv(2000, dim=128, dtype=torch.bfloat16)
    v[:, :, 333, 5] = 1e30
    result = run(q, k, v, Sparsity())
    assert result.stats.error.isfinite().all() and error(result.out, exact(q, k, v)) < 0.3


def test_a_head_that_cannot_be_audited_runs_dense(kernels):
    q, k, v = qkv(60, 200, heads=1, dim=128 if GPU else 32)
    visible = torch.arange(200, device=DEVICE) != 99
    due = exact(q, k, v, mask=visible)
    v[:, :, 99] = math.nan
    plan = shuffled(q, k, Sparsity(density=0.5))
    assert error(attention(q, k, v, mask=visible, precision="int8", sparsity=plan), due) < TOLERANCE["int8"]


@pytest.mark.parametrize("sinks", [[], [700, 1500]])
def test_a_local_head_keeps_the_given_order_but_for_its_sinks_and_outliers(sinks):
    x = 4.5 * F.avg_pool2d(gaussian(1, 1, 2048, 64).float(), (9, 1), 1, (4, 0)).half()
    q, k = x.clone(), x.clone()
    q[..., 0], k[..., 0], k[:, :, sinks] = 8, 0, 0
    k[:, :, sinks, 0] = 16
    v = gaussian(1, 1, 2048, 64, seed=1)
    plan = Sparsity(density=0.3).plan(q, k, v)
    assert plan.q_order[0, 0].tolist() == list(range(2048)) and (plan.k_order[0, 0, :-128].diff() > 0).all()
    assert set(sinks) <= set(plan.k_order[0, 0, -128:].tolist())


def test_a_head_that_is_local_in_space_and_time_takes_cubes_and_a_renewed_plan_keeps_them(full_speed):
    grid = 16, 16, 16
    q = k = 5 * F.avg_pool3d(gaussian(1, 128, *grid).float(), 3, 1, 1).flatten(2).mT[None].half()
    v = gaussian(*q.shape, seed=1)
    sparsity = Sparsity(density=0.2, error_limit=0, grid=grid)
    plan = sparsity.plan(q, k, v)
    assert plan.kinds.tolist() == [[planner.CUBES]] and plan.q_order[0, 0, :8].tolist() == [
        0,
        1,
        16,
        17,
        256,
        257,
        272,
        273,
    ]
    with_cubes, without = (attention(q, k, v, sparsity=s) for s in (plan, Sparsity(density=0.2, error_limit=0)))
    assert error(with_cubes, exact(q, k, v)) < 0.8 * error(without, exact(q, k, v))
    other = clumped(4096, heads=1)
    assert sparsity.plan(*other).kinds.tolist() == [[planner.CLUSTERED]]
    assert torch.equal(planner.make_plan(make_call(*other, sparsity=plan)).q_order, plan.q_order)


@settings(max_examples=15)
@given(
    lengths=st.tuples(st.integers(1, 900), st.integers(1, 900)),
    spans=st.lists(st.tuples(st.integers(0, 900), st.integers(0, 200)).map(lambda x: (x[0], sum(x))), max_size=3),
    block_size=st.sampled_from(BLOCK_SIZES[:: 5 if GPU else 1]),
)
def test_any_plan_is_a_permutation_with_the_protected_tokens_at_its_ends(lengths, spans, block_size):
    q, k, v = qkv(*lengths, kv_heads=1, dim=128 if GPU else 32)
    sparsity = Sparsity(block_size=block_size, protected=spans[:2], protected_keys=spans[2:], grid=(1, 1, lengths[0]))
    plan = sparsity.plan(q, k, v)
    for order, length, own in ((plan.q_order, lengths[0], spans[:2]), (plan.k_order.flip(2), lengths[1], spans)):
        protected = {token for start, stop in own for token in range(start, min(stop, length))}
        assert order.sort().values.tolist() == [[list(range(length))] * order.shape[1]]
        assert set(order[0, -1, : len(protected)].tolist()) == protected


def test_one_items_plan_serves_a_batch(full_speed):
    q, k, v = clumped(1500, batch=4, dim=128)
    plan = Sparsity(density=0.3).plan(q[:2], k[:2], v[:2])
    out = attention(q, k, v, sparsity=plan)
    assert torch.equal(out[2:], attention(q[2:], k[2:], v[2:], sparsity=plan))
    with pytest.raises(ValueError, match="The plan is for a q of"):
        attention(q[:3], k[:3], v[:3], sparsity=plan)


def test_a_plan_serves_the_same_latent_beside_a_longer_prompt_with_the_same_blocks(full_speed):
    long = clumped(1700, dim=128)
    short = [torch.cat([x[:, :, :30], x[:, :, 200:]], 2) for x in long]
    plan = Sparsity(density=0.3, error_limit=0, protected=[(0, 30)]).plan(*short)
    sparsity = Sparsity(density=0.3, error_limit=0, protected=[(0, 200)])
    assert plan.serving(sparsity, 1701, 1701) is None
    out = attention(
        *long, mask=(torch.arange(1700, device=DEVICE) - 30) % 1700 >= 170, sparsity=plan.serving(sparsity, 1700, 1700)
    )
    due = attention(*short, sparsity=plan)[:, :, 30:]
    assert error(out[:, :, 200:], due) < 0.1 * error(due, exact(*short)[:, :, 30:])


@pytest.mark.parametrize("method", ["clustered", "sla"])
def test_protected_keys_are_kept_and_make_no_query_dense(full_speed, method):
    q, k, v = qkv(1000, 1600, dim=128)
    q[..., 0], k[..., 0] = 8, 0
    k[:, :, :600:2, 0], k[:, :, 1:600:2, 0] = 12, -12  # they take nearly all the softmax, which their means hide
    out, stats = attention(q, k, v, sparsity=Sparsity(method, 0.05, 0, protected_keys=[(0, 600)]), return_stats=True)
    assert error(out, exact(q, k, v)) < 0.02 and stats.density.max() < 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["int8", "int8-full"])
@pytest.mark.parametrize("layout", ["channel-major", "40 channels"])
def test_any_layout_gives_the_references_error(request, precision, layout):
    inputs = (
        clumped(1500, dim=40) if layout == "40 channels" else [x.mT.contiguous().mT for x in clumped(1500, dim=128)]
    )
    plan = shuffled(*inputs[:2], Sparsity(density=0.3, error_limit=0))
    due = run(
        *(x.cpu() for x in inputs), Plan(plan.sparsity, plan.q_order.cpu(), plan.k_order.cpu()), precision=precision
    )
    request.getfixturevalue("kernels")
    stats = run(*inputs, plan, precision=precision).stats
    for found in (stats.error, stats.expected_error):
        torch.testing.assert_close(found.cpu(), due.stats.error, rtol=0.1, atol=0)
