"""Each kernel against its PyTorch reference, and the reference against float64."""

import math

import pytest
import torch
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import steps
from winnow_attention.kernels.pipeline.inputs import chunks_of, with_unpacked
from winnow_attention.kernels.pipeline.options import options_of
from winnow_attention.kernels.pipeline.orders import natural_plan, orders_for
from winnow_attention.kernels.pipeline.pack import pack
from winnow_attention.kernels.pipeline.tables import tables_for
from winnow_attention.kernels.spec.call import make_call
from winnow_attention.kernels.spec.constants import DENSE_PARTS, EXACT_ROWS, LEAST_SHARE
from winnow_attention.kernels.spec.operands import Operands, Outputs, PackSpec, Queries, Tables


def hiding_bias(length):
    bias = -gaussian(1, 2, length, seed=5, dtype=torch.float32).abs()
    return bias.masked_fill(torch.arange(length, device=DEVICE) % 150 < 70, -math.inf)


@pytest.mark.parametrize("masked", [False, True])
def test_the_channel_statistics_agree(jit, masked):
    q, k, v = qkv(700, 333, heads=4, kv_heads=2, dim=80)
    v[:, :, 1::50, 7] = 500  # trimmed
    ours, due = (
        ops.channel_stats(q, k + 2, v + 1, hiding_bias(333) if masked else None, True) for ops in (jit, reference)
    )
    torch.testing.assert_close(ours, due, rtol=1e-4, atol=1e-4)
    assert ours.v_scale.max() < 1.5


def test_packing_agrees(jit):
    q, k, v = qkv(300, dim=80)
    order = gaussian(1, 2, 300, seed=1, dtype=torch.float32).argsort(2).int()
    bias = hiding_bias(300).gather(2, order.argsort(2))  # so that a whole block is hidden
    k[0, 0, order[0, 0, 100], 3], v[0, 1, order[0, 1, 120], 5] = math.inf, math.nan
    spec = PackSpec(64, torch.int8, torch.int8, centre_v=True, moments=frozenset({"k_mean", "v_mean"}))
    stats = [reference.channel_stats(q, k, v, None, True) for _ in range(2)]
    (ours_k, ours_v, *_), ours = jit.pack(k, v, bias, stats[0], spec, order)
    (due_k, due_v, *_), due = reference.pack(k, v, bias, stats[1], spec, order)
    assert (ours_k.values.int() - due_k.values.int()).abs().float().mean() < 1e-3
    ours_rows = ours_v.values.unflatten(2, (-1, 128)).mT.sort(3).values  # permuted within each block
    assert (ours_rows.int() - due_v.values.unflatten(2, (-1, 64)).sort(3).values.int()).abs().float().mean() < 1e-3
    torch.testing.assert_close(
        (ours_k.scale, ours_v.scale, ours, stats[0]), (due_k.scale, due_v.scale, due, stats[1]), rtol=1e-4, atol=1e-5
    )
    assert (stats[0].non_finite < 300).nonzero().tolist() == [[0, 0, 1, 3], [0, 1, 0, 5]]


@pytest.mark.parametrize("dim", [40, 128])
def test_rotating_agrees_and_keeps_every_product(jit, dim):
    x, spec = gaussian(1, 2, 128, dim, dtype=torch.float32), PackSpec(64, torch.float16, None, rotate=True)
    stats = reference.channel_stats(x, x, x, None, False)
    ours, due = (ops.pack(x, None, None, stats, spec)[0].k.values.float() for ops in (jit, reference))
    torch.testing.assert_close(ours, due, rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(ours @ ours.mT, x @ x.mT, rtol=1e-2, atol=0.05)


@pytest.mark.parametrize("masked", [False, True])
def test_block_products_agree(jit, masked):
    a, b = gaussian(2, 4, 70, 80, dtype=torch.float32), gaussian(2, 2, 130, 80, seed=1, dtype=torch.float32)
    log_weight = hiding_bias(130).repeat(2, 1, 1) if masked else None
    ours, due = (ops.block_products(a, b, log_weight, 0.2, 0.25) for ops in (jit, reference))
    torch.testing.assert_close(ours, due, rtol=1e-4, atol=1e-4)


def first_round(ops, call):
    """What the main loop would be given."""
    options, tables = options_of(call), tables_for(call.sparsity, call.q.shape[2], call.k.shape[2], call.q.device)
    ((chunk, inputs, _),) = chunks_of(call, 1, orders_for(call))
    inputs = with_unpacked(inputs._replace(tables=tables), call, options, chunk)
    packing = pack(ops, options, inputs)
    return packing, next(steps.choose(ops, options, inputs, packing))


def test_the_rows_the_marks_and_the_tail_agree(jit):
    q, k, v = qkv(200, 1500, kv_heads=1, dim=128)
    q, k, v, mask = q + q[:, :, ::64].repeat_interleave(64, 2)[:, :, :200], k + 1, v + k, hiding_bias(1500)[0, 0]
    plan = natural_plan(Sparsity(density=0.2), q, k)
    call = make_call(q, k, v, mask=mask, precision="int8", sparsity=plan)
    (packing, ours), (due_packing, due) = first_round(jit, call), first_round(reference, call)
    torch.testing.assert_close(packing.queries.deviation, due_packing.queries.deviation, rtol=1e-3, atol=1e-5)
    assert error(packing.queries.sketch, due_packing.queries.sketch) < 0.004  # bfloat16
    torch.testing.assert_close(ours.keys.spread, due.keys.spread, rtol=1e-2, atol=0.03)

    rows, due_rows = (x.q.order[..., -EXACT_ROWS:] for x in (ours, due))
    assert (rows[..., None] == due_rows[..., None, :]).any(3).all()
    assert (rows >= 0).sum(2).min() >= due.tables.exact_rows - 2  # the kernel leaves out a near tie for the last place
    (tokens, weights), (due_tokens, due_weights) = (
        ops.draw_rows(x.q, own.queries, x.tables, None)
        for ops, x, own in ((jit, ours, packing), (reference, due, due_packing))
    )
    same = tokens == due_tokens
    assert same[0, 1].float().mean() > 0.95
    torch.testing.assert_close(weights[same], due_weights[same], rtol=1e-2, atol=0)

    marked = (ours.marks.kept[..., None] >> torch.arange(32, device=DEVICE) & 1).flatten(3).bool()
    due_marked = due.marks.kept[..., : due.tables.candidates]
    assert (marked != due_marked).sum() < 0.05 * due_marked.sum()
    assert float(marked.sum(3).float().mean()) == pytest.approx(due.tables.keeps, rel=0.15)

    torch.testing.assert_close(ours.tail.variance, due.tail.variance, rtol=1e-2, atol=1e-4)
    assert error(*(x.tail.slope.values * x.tail.slope.scale[..., None] for x in (ours, due))) < 0.02
    assert error(ours.tail.intercept, due.tail.intercept) < 0.02
    pooled = due.marks.tail_bias.isfinite()
    assert torch.equal(ours.marks.tail_bias.isfinite(), pooled) and not pooled.all()
    assert (ours.marks.tail_bias - due.marks.tail_bias)[pooled].abs().median() < 0.02
    assert error(ours.marks.offset[:, :, :, 0], due.marks.offset[:, :, :, 0]) < 0.1


def test_the_main_loop_lowers_the_risk_of_rows_that_their_kept_keys_cover(jit):
    q, k, v = qkv(200, 1500, heads=1, dim=128)
    q[..., 0], q[:, :, :64, 0], k[:, :, 700, 0] = 0, 8, 40  # the first block attends to one kept key
    call = make_call(q, k, v, precision="int8", sparsity=natural_plan(Sparsity(protected_keys=[(700, 701)]), q, k))
    factors = []
    for ops in (jit, reference):
        operands = first_round(ops, call)[1]
        operands.tail.risk.fill_(1)
        lse = q.new_empty(1, 1, DENSE_PARTS, EXACT_ROWS, dtype=torch.float32)
        ops.attend(operands, Outputs(torch.empty_like(q), dense=lse.new_empty(*lse.shape, 128), dense_lse=lse))
        factors.append(operands.tail.risk.flatten()[:200] ** 3)
    assert (factors[0] - factors[1]).abs().median() < 0.01 and factors[0][64:].median() > 0.4
    assert float(factors[0][:64].median()) == pytest.approx(LEAST_SHARE, rel=0.01)


@pytest.mark.parametrize("dim", [48, 160])
def test_outliers_are_found_alike(jit, dim):
    k = qkv(64, 1100, heads=1, dim=dim)[1]
    k = k * 0.95 ** torch.arange(dim, device=DEVICE).half() + k[..., :1] + 3
    k[0, 0, 1050, 40] += 2  # small beside the first channel, but far beyond this one's spread
    ours, due = (ops.leverage(k, k[:, :, :1024]) for ops in (jit, reference))
    torch.testing.assert_close(ours, due, rtol=0.03, atol=0)
    assert ours.argmax() == 1050


@pytest.mark.parametrize("power", [-80, 80])
def test_outliers_do_not_depend_on_the_size_of_the_keys(jit, power):
    k = qkv(64, 1100, heads=1, dim=48, dtype=torch.bfloat16 if GPU else torch.float32)[1]
    k[0, 0, 1050] *= 1e6  # beyond float16, in units of the others
    usual, scaled = (jit.leverage(k * size, k[:, :, :1024] * size) for size in (1, 2.0**power))
    torch.testing.assert_close(scaled, usual, rtol=0.01, atol=1e-3)
    assert scaled.isfinite().all() and scaled.argmax() == 1050


@pytest.mark.parametrize("count", [2, 17, 300, 600, 1100, 1200])
def test_selection_agrees_ties_and_infinities_included(jit, count):
    scores = gaussian(1, 1, 4, 1200, dtype=torch.float32)
    scores[..., 1, :] = scores[..., 1, :].round()
    scores[..., 2, 5], scores[..., 2, 9], scores[..., 0, 1199] = math.inf, -math.inf, 9
    last_is_kept = (torch.arange(1200, device=DEVICE) == 1199).int()
    tables = Tables(*[None] * len(Tables._fields))._replace(kept_keys=last_is_kept, keeps=count)
    operands = Operands(Queries(scores, 1.0), None, (128, 64), tables=tables)
    ours, due = (ops.select(operands, scores) for ops in (jit, reference))
    assert ours.counts.tolist() == due.counts.tolist() == [[[count] * 4]]
    used = torch.arange(1200, device=DEVICE) < due.counts[..., None]
    assert torch.equal(ours.blocks[used], due.blocks[used])
    assert torch.equal(due.blocks[0, 0, 0, :count].long(), scores[0, 0, 0].topk(count).indices.sort().values)


@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize("causal", [False, True])
def test_the_reference_matches_float64(precision, dtype, causal):
    q, k, v = qkv(200, 333, batch=2, heads=4, kv_heads=2, dtype=dtype, device="cpu")
    options = {"mask": gaussian(2, 1, 1, 333, device="cpu"), "causal": causal}
    out, lse = attention(q, k + 1, v, precision=precision, return_lse=True, strict=True, **options)
    assert error(out, exact(q, k + 1, v, **options)) < TOLERANCE[precision]
    assert (lse - exact_logits(q, k + 1, **options).logsumexp(3)).abs().max() < 5 * TOLERANCE[precision]


@pytest.mark.parametrize("precision", ["16-bit", "int8"])
def test_a_sparse_call_gives_the_same_on_the_reference_and_the_kernels(request, precision):
    q, k, v = qkv(2000 if GPU else 400, device="cpu")
    options = {"precision": precision, "sparsity": Sparsity("sla", 0.4)}
    due = attention(q, k, v, **options)
    request.getfixturevalue("kernels")
    assert error(attention(q.to(DEVICE), k.to(DEVICE), v.to(DEVICE), **options).cpu(), due) < 0.005
