"""The orders that planning finds, and which calls a plan can serve."""

import pytest
import torch
import torch.nn.functional as F
from clustered_calls import clumped, shuffled
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, error, exact, gaussian, qkv

from winnow_attention import Plan, Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import chunking, planner
from winnow_attention.kernels.pipeline.orders import orders_for
from winnow_attention.kernels.spec.call import make_call
from winnow_attention.kernels.spec.constants import OUTLIERS, PLAN_DIMS, QUERY_BLOCK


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


@pytest.mark.parametrize("fill", [None, 0, 127, -127])
def test_refining_permutes_the_whole_blocks_and_tightens_them_as_its_reference_does(jit, fill):
    blocks = 301 if GPU else 9
    features = (30 * gaussian(1, 1, blocks * QUERY_BLOCK + 20, PLAN_DIMS, dtype=torch.float32)).clamp(-127, 127)
    features = (features if fill is None else torch.full_like(features, fill)).to(torch.int8)
    order = torch.arange(features.shape[2], dtype=torch.int32, device=DEVICE).flip(0)[None, None]
    found, due = (ops.refine(features, order) for ops in (jit, reference))
    assert torch.equal(found.sort().values, order.flip(2)) and torch.equal(found[..., -20:], order[..., -20:])
    if fill is None:
        before, ours, due = (
            float(features[0, 0, x[0, 0, :-20]].float().view(blocks, QUERY_BLOCK, -1).var(1).mean())
            for x in (order, found, due)
        )
        assert before - ours == pytest.approx(before - due, rel=0.1) and ours < 0.95 * before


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


def test_a_plan_is_the_same_however_many_heads_are_tried_at_once(kernels, monkeypatch):
    q, k, v = clumped(400, batch=2, heads=2, dim=128 if GPU else 32)
    call = make_call(q, k, v, mask=gaussian(2, 1, 1, 400) > -1, sparsity=Sparsity())
    tried, errors, plans = planner._try, [], []
    monkeypatch.setattr(planner, "_try", lambda *args: errors.append(tried(*args)) or errors[-1].clone())
    for at_once in (4, 1):
        monkeypatch.setattr(chunking, "for_planning", lambda *_, at_once=at_once: (4, at_once))
        plans.append(planner.make_plan(call))
    together, *apart = (x.flatten() for x in errors)
    assert len(apart) == 4 and torch.equal(torch.cat(apart), together) and len(together.unique()) > 4
    assert torch.equal(plans[0].kinds, plans[1].kinds) and torch.equal(plans[0].q_order, plans[1].q_order)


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
