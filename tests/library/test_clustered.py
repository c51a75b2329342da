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
from winnow_attention.kernels.pipeline.orders import natural_plan, orders_for
from winnow_attention.kernels.spec.call import Execution, make_call
from winnow_attention.kernels.spec.constants import LIST_WINDOW, MOST_FALL, OUTLIERS, PLAN_DIMS, QUERY_BLOCK
from winnow_attention.kernels.spec.sparsity import BLOCK_SIZES

SLOW_ON_THE_CPU = () if GPU else pytest.mark.exhaustive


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


def on_both(request, *inputs, **options):
    """The kernels' result and the reference's."""
    call = make_call(*inputs, **options)
    due = attend.run(call, Execution(reference=True))
    request.getfixturevalue("kernels")
    return attend.run(call), due


def assert_alike(found, due, precision):
    """A key whose score is near the threshold may fall either way, so most rows are held closer than all.

    More do so in a GPU's longer calls, which may differ by a tenth of the method's own error.
    """
    unrounded = precision.startswith("fp8") and not GPU  # the interpreter does not round to FP8, and the reference does
    gaps = (found.out.float() - due.out.float()).norm(dim=3) / due.out.float().norm(dim=3)
    assert gaps.median() < TOLERANCE[precision] + 0.1 * due.stats.error.max() * GPU
    assert error(found.out, due.out) < TOLERANCE[precision] + 0.2 * due.stats.error.max()
    torch.testing.assert_close(found.stats.density, due.stats.density, rtol=0.05, atol=0)
    torch.testing.assert_close(
        found.stats.error, due.stats.error, rtol=0.1, atol=TOLERANCE[precision] if unrounded else 0.002
    )
    if due.lse is not None:
        assert (found.lse - due.lse).abs().median() < TOLERANCE[precision]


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


@pytest.mark.parametrize("precision", MODES if GPU else ["int8-full"])
def test_the_guard_agrees_with_its_reference(request, precision):
    q, k, v = qkv(*((1100, 1500) if GPU else (100, 700)), kv_heads=1, dim=128)
    q[:, 0] /= 4  # one head holds the limit, and the other is raised
    k, v = k + 1, v + (1.6 / math.sqrt(v.shape[2]))
    plan = shuffled(q, k, Sparsity(density=0.2, error_limit=0.3))
    found, due = on_both(request, q, k, v, sparsity=plan, precision=precision)
    assert due.stats.guard_level[0, 0] == found.stats.guard_level[0, 0] == 0 < due.stats.guard_level[0, 1]
    torch.testing.assert_close(found.stats.guard_level, due.stats.guard_level, rtol=0, atol=0.1)
    torch.testing.assert_close(found.stats.history, due.stats.history, rtol=0, atol=0.15)
    assert_alike(found, due, precision)


@pytest.mark.parametrize("precision", [pytest.param("int8", marks=SLOW_ON_THE_CPU), "int8-full"])
def test_a_list_may_be_longer_than_its_window(request, precision):
    """On a GPU, so are the tail's pools and each part of a dense block."""
    q, k, v = qkv(*((200, 132 * LIST_WINDOW) if GPU else (15, LIST_WINDOW + 700)), heads=1, dim=128)
    sparsity = Sparsity(density=0.03 if GPU else 0.85, error_limit=0)
    v = v + k  # or the output would be the mean of so many random values, which is nearly zero
    found, due = on_both(request, q / 2 + q[:, :, :1], k, v, sparsity=natural_plan(sparsity, q, k), precision=precision)
    assert LIST_WINDOW < found.stats.density * k.shape[2] < 0.95 * k.shape[2]
    assert_alike(found, due, precision)


@pytest.mark.parametrize("on", ["full_speed", pytest.param("kernels", marks=pytest.mark.exhaustive)][: 2 - GPU])
def test_a_history_starts_a_head_where_it_ended_and_lets_it_fall_again(request, on):
    request.getfixturevalue(on)
    q, k, v = qkv(*((64, 900) if on == "kernels" else (1000, 3000)), heads=1, dim=128)
    hard, easy = q / 2, q / 16
    plan = natural_plan(Sparsity(density=0.1, error_limit=0.3), q, k)

    def step(q, history):
        return run(q, k, v, plan, precision="int8", history=history).stats

    first = step(hard, None)
    assert first.guard_level > 0.8 and first.history[0, 0, 0] >= first.guard_level
    stats = step(easy, first.history)  # so easy that no try follows the first
    assert float(stats.guard_level) == pytest.approx(float(first.history[0, 0, 0]), abs=0.01)
    levels = [float(stats.guard_level)]
    while levels[-1] > 0 and len(levels) < 12:
        stats = step(easy, stats.history)
        levels.append(float(stats.guard_level))
    assert levels == pytest.approx([max(0, levels[0] + n * math.log2(MOST_FALL)) for n in range(len(levels))], abs=0.02)
    assert levels[-1] == 0 and stats.history[0, 0, 2] == 1 + len(levels)
    again = step(hard, stats.history)
    assert again.error <= 0.3 and float(again.guard_level) == pytest.approx(float(first.guard_level), abs=0.5)


def test_the_audits_rows_move_with_the_step_and_its_rounding_can_be_reused(full_speed):
    q, k, v = qkv(1000, heads=1, dim=128)
    plan = natural_plan(Sparsity(density=1, error_limit=0), q, k)  # so that all of the error is rounding
    first = run(q, k, v, plan, precision="int8")
    measured, reused = (
        run(q, k, v, plan, precision="int8", history=first.stats.history, reuse_rounding=reuse).stats
        for reuse in (False, True)
    )
    true = error(first.out - v.mean(2, keepdim=True).double(), exact(q, k, v) - v.mean(2, keepdim=True))
    assert [float(x.error) for x in (first.stats, measured, reused)] == pytest.approx([true] * 3, rel=0.15)
    assert measured.history[0, 0, 1] != first.stats.history[0, 0, 1] == reused.history[0, 0, 1]


def test_a_plan_of_version_0_2_still_works(full_speed):
    """Its blocks had 128 queries and no halves, 128 outliers ended its keys, and its kinds were by k/v head."""
    q, k, v = clumped(2000, heads=4, kv_heads=2, dim=128)
    clump = torch.arange(40, 2000, device=DEVICE) ** 2 % 11 % 6
    tokens, prompt = 40 + clump.argsort(stable=True), torch.arange(40, device=DEVICE)
    q_order, k_order = torch.cat([prompt, tokens]), torch.cat([tokens[128:], tokens[:128], prompt])
    sparsity = Sparsity("clustered", 0.1, 0.2, (128, 64), protected=[(0, 40)])
    kinds = torch.ones(1, 2, dtype=torch.uint8)
    plan = Plan(sparsity, q_order.int().repeat(1, 4, 1).cpu(), k_order.int().repeat(1, 2, 1).cpu(), kinds)
    out, stats = attention(q, k, v, precision="int8", sparsity=plan, return_stats=True, strict=True)
    assert error(out, exact(q, k, v)) < 0.05 and stats.density.max() < 0.25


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


@pytest.mark.parametrize("fill", [None, 0, 127])
def test_bisecting_permutes_and_finds_the_clumps(jit, fill):
    length = 40_000 if GPU else 1300
    features = gaussian(1, 1, length, PLAN_DIMS, dtype=torch.float32)
    features[..., 3] += 9 * (torch.arange(length, device=DEVICE) % 4)
    features = (4 * features - 50).round()
    order = torch.arange(length, dtype=torch.int32, device=DEVICE).flip(0)[None, None]
    stored = features if fill is None else torch.full_like(features, fill)
    order = order[..., 64:]
    found = jit.bisect(stored.to(torch.int8), order, 128)
    assert torch.equal(found.sort().values, order.flip(2))
    if fill is None:
        ours, due = (
            sum(block.var(0).sum() for block in features[0, 0, x[0, 0]].split(128))
            for x in (found, reference.bisect(features, order, 128))
        )
        assert ours < 1.1 * due


def test_bisecting_within_blocks_moves_no_token_out_of_its_block(jit):
    tokens = torch.arange(3 * QUERY_BLOCK + 40, dtype=torch.int32, device=DEVICE)
    features = (4 * gaussian(1, 1, len(tokens), PLAN_DIMS) + 30 * (tokens[:, None] % 2)).to(torch.int8)
    for ops in (jit, reference):
        found = ops.bisect(features, tokens[None, None], QUERY_BLOCK // 2, QUERY_BLOCK)[0, 0]
        assert torch.equal(found // QUERY_BLOCK, tokens // QUERY_BLOCK) and torch.equal(found.sort().values, tokens)
        assert all(len((half % 2).unique()) == 1 for half in found[: 3 * QUERY_BLOCK].split(QUERY_BLOCK // 2))


def test_features_keep_the_same_distances_as_their_reference(jit):
    x, other = (gaussian(1, 1, 1024, 48, seed=seed) * 0.85 ** torch.arange(48, device=DEVICE).half() for seed in (0, 1))
    ours, due = (ops.project(x + 1, *ops.pca_basis(x + 1, other))[0, 0, :200].float() for ops in (jit, reference))
    assert error(torch.cdist(ours, ours), torch.cdist(due, due)) < 0.02


def test_a_plan_finds_structure_that_the_natural_order_hides_and_can_be_kept(kernels):
    q, k, _ = clumped(4000 if GPU else 640, heads=1, dim=128 if GPU else 64)
    v = gaussian(*q.shape, seed=1)
    sparsity = Sparsity(density=0.6, error_limit=0)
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


@pytest.mark.parametrize("on", ["full_speed", "kernels"][: 2 - GPU])
def test_values_whose_squares_overflow_leave_the_guard_working(request, on):
    request.getfixturevalue(on)
    size = (2000, 2000, torch.bfloat16) if on == "full_speed" else (64, 600, torch.float32)
    q, k, v = qkv(*size[:2], heads=2 if on == "full_speed" else 1, dim=128, dtype=size[2])
    v[:, :, 333, 5] = 1e30
    result = run(q, k, v, natural_plan(Sparsity(), q, k))
    assert result.stats.error.isfinite().all() and error(result.out, exact(q, k, v)) < 0.3


def test_a_head_that_cannot_be_audited_runs_dense(kernels):
    q, k, v = qkv(60, 500, heads=1, dim=128 if GPU else 32)
    visible = torch.arange(500, device=DEVICE) != 99
    due = exact(q, k, v, mask=visible)
    v[:, :, 99] = math.nan
    plan = shuffled(q, k, Sparsity(density=0.5, error_limit=100))
    assert error(attention(q, k, v, mask=visible, precision="int8", sparsity=plan), due) < TOLERANCE["int8"]


@pytest.mark.parametrize("sinks", [[], [700, 1500]])
def test_a_local_head_keeps_its_queries_in_their_blocks_and_its_sinks_among_the_outliers(full_speed, sinks):
    x = 4.5 * F.avg_pool2d(gaussian(1, 1, 2048, 128).float(), (9, 1), 1, (4, 0)).half()
    q, k = x.clone(), x.clone()
    q[..., 0], k[..., 0], k[:, :, sinks] = 8, 0, 0
    k[:, :, sinks, 0] = 16
    plan = Sparsity(density=0.15).plan(q, k, gaussian(1, 1, 2048, 128, seed=1))
    assert (plan.q_order[0, 0] // QUERY_BLOCK).tolist() == [token // QUERY_BLOCK for token in range(2048)]
    assert set(sinks) <= set(plan.k_order[0, 0, -OUTLIERS:].tolist())


def test_a_head_that_is_local_in_space_and_time_takes_cubes_and_a_renewed_plan_keeps_them(full_speed):
    grid = 16, 16, 16
    q = k = 5 * F.avg_pool3d(gaussian(1, 128, *grid).float(), 3, 1, 1).flatten(2).mT[None].half()
    v = gaussian(*q.shape, seed=1)
    sparsity = Sparsity(density=0.2, error_limit=0, grid=grid)
    plan = sparsity.plan(q, k, v)
    first_cube = torch.arange(4096).view(grid)[:4, :4, :4].flatten()
    assert plan.kinds.tolist() == [[planner.CUBES]] and sorted(plan.q_order[0, 0, :64].tolist()) == first_cube.tolist()
    with_cubes, without = (attention(q, k, v, sparsity=s) for s in (plan, Sparsity(density=0.2, error_limit=0)))
    assert error(with_cubes, exact(q, k, v)) < 0.8 * error(without, exact(q, k, v))
    other = clumped(4096, heads=1, dim=128)
    assert sparsity.plan(*other).kinds.tolist() == [[planner.CLUSTERED]]
    renewed = planner.make_plan(make_call(*other, sparsity=plan))
    assert torch.equal(*(x.q_order.view(-1, QUERY_BLOCK).sort().values for x in (renewed, plan)))


@settings(max_examples=15)
@given(
    lengths=st.tuples(st.integers(1, 900), st.integers(1, 900)),
    spans=st.lists(st.tuples(st.integers(0, 900), st.integers(0, 200)).map(lambda x: (x[0], sum(x))), max_size=3),
)
def test_any_plan_is_a_permutation_with_the_protected_tokens_at_its_ends(lengths, spans):
    q, k, v = qkv(*lengths, kv_heads=1, dim=128 if GPU else 32)
    sparsity = Sparsity(protected=spans[:2], protected_keys=spans[2:], grid=(1, 1, lengths[0]))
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
    long = *clumped(1700, dim=128, sharpness=0.2)[:2], gaussian(1, 2, 1700, 128, seed=1)
    short = [torch.cat([x[:, :, :30], x[:, :, 200:]], 2) for x in long]
    plan = Sparsity(density=0.1, error_limit=0, protected=[(0, 30)]).plan(*short)
    sparsity = Sparsity(density=0.1, error_limit=0, protected=[(0, 200)])
    assert plan.serving(sparsity, 1701, 1701) is None
    served = plan.serving(sparsity, 1700, 1700)
    (q_order, k_order), (short_q_order, short_k_order) = (
        orders_for(make_call(*inputs, sparsity=own)) for inputs, own in ((long, served), (short, plan))
    )
    assert torch.equal(q_order[:, :, 4 * QUERY_BLOCK :] - 170, short_q_order[:, :, QUERY_BLOCK:])
    assert torch.equal(k_order[:, :, :1500] - 170, short_k_order[:, :, :1500])
    out = attention(*long, mask=(torch.arange(1700, device=DEVICE) - 30) % 1700 >= 170, sparsity=served)
    due = attention(*short, sparsity=plan)[:, :, 30:]  # its statistics come from other rows, which moves a few keys
    assert error(out[:, :, 200:], due) < 0.4 * error(due, exact(*short)[:, :, 30:])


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
