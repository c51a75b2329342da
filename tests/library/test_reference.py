"""Each kernel against its PyTorch reference, and the reference against float64."""

import math

import pytest
import torch
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline.inputs import HeadChunkInputs, in_key_order
from winnow_attention.kernels.pipeline.methods import clustered
from winnow_attention.kernels.pipeline.prepare import prepare
from winnow_attention.kernels.spec import precision as precisions
from winnow_attention.kernels.spec.operands import BlockTables, KeyMoments, PackSpec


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
    bias = in_key_order(hiding_bias(300), 2, None, 64)
    k[0, 0, order[0, 0, 100], 3], v[0, 1, order[0, 1, 120], 5] = math.inf, math.nan
    spec = PackSpec(64, torch.int8, torch.int8, order, bias, centre_v=True, moments=frozenset(KeyMoments._fields))
    stats = [reference.channel_stats(q, k, v, None, True) for _ in range(2)]
    (ours_k, ours_v, ours), (due_k, due_v, due) = jit.pack(k, v, stats[0], spec), reference.pack(k, v, stats[1], spec)
    assert (ours_k.values.int() - due_k.values.int()).abs().float().mean() < 1e-3
    ours_rows = ours_v.values.unflatten(2, (-1, 128))[:, :, :, :80].mT.sort(3).values  # permuted within each block
    assert (ours_rows.int() - due_v.values.unflatten(2, (-1, 64)).sort(3).values.int()).abs().float().mean() < 1e-3
    torch.testing.assert_close(
        (ours_k.scale, ours_v.scale, ours, stats[0]), (due_k.scale, due_v.scale, due, stats[1]), rtol=1e-4, atol=1e-5
    )
    assert (stats[0].non_finite < 300).nonzero().tolist() == [[0, 0, 1, 3], [0, 1, 0, 5]]


@pytest.mark.parametrize("dim", [40, 128])
def test_rotating_agrees_and_keeps_every_product(jit, dim):
    x, spec = gaussian(1, 2, 128, dim, dtype=torch.float32), PackSpec(64, torch.float16, None, rotate=True)
    stats = reference.channel_stats(x, x, x, None, False)
    ours, due = (ops.pack(x, None, stats, spec)[0].values.float() for ops in (jit, reference))
    torch.testing.assert_close(ours, due, rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(ours @ ours.mT, x @ x.mT, rtol=1e-2, atol=0.05)


def test_block_products_agree(jit):
    a, b = gaussian(2, 4, 70, 80, dtype=torch.float32), gaussian(2, 2, 130, 80, seed=1, dtype=torch.float32)
    torch.testing.assert_close(jit.block_products(a, b), reference.block_products(a, b), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("block_size", [(128, 64), (32, 32), (64, 128)], ids=str)
def test_the_scores_and_the_tail_agree(jit, block_size):
    q, k, v = qkv(200, 700, kv_heads=1, dim=48)
    order = gaussian(1, 1, 700, seed=1, dtype=torch.float32).argsort(2).int()
    inputs = HeadChunkInputs(q, k + 1, v + k, 48**-0.5, hiding_bias(700)[:, :1], k_order=order)
    (scores, tail), (due_scores, due) = (
        clustered.rank(
            ops,
            inputs,
            prepare(ops, inputs, precisions.MODES["int8"], block_size, clustered.MOMENTS),
            Sparsity(block_size=block_size),
        )
        for ops in (jit, reference)
    )
    torch.testing.assert_close((scores, tail.q_mean), (due_scores, due.q_mean), rtol=0.02, atol=1e-3)
    torch.testing.assert_close((tail.keys.bias, tail.lift), (due.keys.bias, due.lift), rtol=0, atol=0.02)
    assert error(tail.covariance.float().sum(2)[..., :48, :48], due.covariance[:, :, 0]) < 0.01


@pytest.mark.parametrize("dim", [48, 160])
def test_sinks_and_outliers_are_found_alike(jit, dim):
    q, k, _ = qkv(64, 1100, heads=1, dim=dim)
    k = k * 0.95 ** torch.arange(dim, device=DEVICE).half() + k[..., :1] + 3
    k[0, 0, 1050, 40] += 2  # small beside the first channel, but far beyond this one's spread
    ours, due = (ops.mass_and_leverage(k, k[:, :, :1024], q.float() * 0.2) for ops in (jit, reference))
    torch.testing.assert_close(ours, due, rtol=0.1, atol=1e-3)
    assert ours[1].argmax() == 1050
    torch.testing.assert_close(ours[1], due[1], rtol=0.03, atol=0)


@pytest.mark.parametrize("power", [-80, 80])
def test_sinks_and_outliers_do_not_depend_on_the_size_of_the_keys(jit, power):
    q, k, _ = qkv(64, 1100, heads=1, dim=48, dtype=torch.bfloat16 if GPU else torch.float32)
    k[0, 0, 1050] *= 1e6  # beyond float16, in units of the others
    usual, scaled = (
        jit.mass_and_leverage(k * size, k[:, :, :1024] * size, q.float() * 0.2 / size) for size in (1, 2.0**power)
    )
    torch.testing.assert_close(scaled, usual, rtol=0.01, atol=1e-3)
    assert scaled[1].isfinite().all() and scaled[1].argmax() == 1050


@pytest.mark.parametrize("count", [2, 17, 300, 600, 1100, 1200])
def test_selection_agrees_ties_and_infinities_included(jit, count):
    scores = gaussian(1, 1, 4, 1200, dtype=torch.float32)
    scores[..., 1, :] = scores[..., 1, :].round()
    scores[..., 2, 5], scores[..., 2, 9], scores[..., 0, 1199] = math.inf, -math.inf, 9
    dense, kept = ((torch.arange(n, device=DEVICE) == n - 1).int() for n in (4, 1200))
    ours, due = (ops.select(scores, BlockTables(None, None, dense, kept, 1, 1199, count)) for ops in (jit, reference))
    assert ours.counts.tolist() == due.counts.tolist() == [[[count, count, count, 1200]]]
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
