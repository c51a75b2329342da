"""Each kernel against its PyTorch reference, and the reference against float64."""

import math

import pytest
import torch
from numerics import DEVICE, GPU, PRECISIONS, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline.prepare import in_key_order
from winnow_attention.kernels.spec.operands import PackSpec, Ranking


def hiding_bias(length):
    bias = -gaussian(1, 2, length, seed=5, dtype=torch.float32).abs()
    return bias.masked_fill(torch.arange(length, device=DEVICE) % 150 < 70, -math.inf)


@pytest.mark.parametrize("masked", [False, True])
def test_the_channel_statistics_agree(jit, masked):
    q, k, v = qkv(700, 333, heads=4, kv_heads=2, dim=80)
    bias = hiding_bias(333) if masked else None
    torch.testing.assert_close(
        jit.smoothing_stats(q, k + 2, bias), reference.smoothing_stats(q, k + 2, bias), rtol=1e-4, atol=1e-4
    )
    assert torch.equal(jit.channel_amax(v, bias), reference.channel_amax(v, bias))


@pytest.mark.parametrize("scale_by", ["row", "block"])
def test_packing_agrees(jit, scale_by):
    x = gaussian(1, 2, 300, 80)
    order = gaussian(1, 2, 300, seed=1, dtype=torch.float32).argsort(2).int()
    k_mean, channel_scale, lse_k_mean = (gaussian(1, 1, 80, seed=seed, dtype=torch.float32) for seed in (2, 3, 4))
    bias = in_key_order(hiding_bias(300), 2, None, 64) if scale_by == "block" else None
    spec = PackSpec(
        64, torch.int8, order, k_mean, channel_scale, bias, scale_by, (1, 2), lse_k_mean if bias is None else None
    )
    ours, due = jit.pack(x, spec), reference.pack(x, spec)
    assert (ours.values[..., :80].int() - due.values.int()).abs().float().mean() < 1e-3
    assert not ours.values[..., 80:].any()
    for name in ("scale", "mean", "mean_sq", "log_weight"):
        torch.testing.assert_close(getattr(ours, name), getattr(due, name), rtol=1e-4, atol=1e-5, msg=name)
    if bias is None:
        torch.testing.assert_close(ours.lse_correction[:, :, :300], due.lse_correction, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dim", [40, 128])
def test_rotating_agrees_and_keeps_every_product(jit, dim):
    x, spec = gaussian(1, 2, 128, dim, dtype=torch.float32), PackSpec(64, torch.float16, rotate=True)
    ours = jit.pack(x, spec).values.float()
    torch.testing.assert_close(ours, reference.pack(x, spec).values.float(), rtol=2e-3, atol=2e-3)
    torch.testing.assert_close(ours @ ours.mT, x @ x.mT, rtol=1e-2, atol=0.05)


def test_block_products_agree(jit):
    a, b = gaussian(2, 4, 70, 80, dtype=torch.float32), gaussian(2, 2, 130, 80, seed=1, dtype=torch.float32)
    torch.testing.assert_close(jit.block_products(a, b), reference.block_products(a, b), rtol=1e-4, atol=1e-4)


def test_the_tails_biases_agree_where_products_are_capped_or_overflow(jit):
    mean_sq, variance = gaussian(1, 4, 70, 80, dtype=torch.float32) ** 2, gaussian(1, 2, 130, 80, dtype=torch.float32)
    mean_sq[0, 0, 3], log_weight = math.inf, hiding_bias(130)
    ours, due = (backend.tail_bias(mean_sq, variance, log_weight, 0.3, 32) for backend in (jit, reference))
    lift = (due[0, 0, :, 70:130] - log_weight[0, 0, 70:]).round(decimals=3)
    assert ours.shape == (1, 4, 70, 160) and (lift.min(), lift.max()) == (0, 5)
    torch.testing.assert_close(ours, due, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count", [1, 17, 300, 600])
def test_selection_agrees_ties_and_infinities_included(jit, count):
    scores = gaussian(1, 1, 4, 600, dtype=torch.float32)
    scores[..., 1, :] = scores[..., 1, :].round()
    scores[..., 2, 5], scores[..., 2, 9], scores[..., 3, :] = math.inf, -math.inf, math.inf
    ours, due = (backend.select_and_mask_tail(Ranking(scores, count), None, None) for backend in (jit, reference))
    assert ours.counts.tolist() == due.counts.tolist() == [[[count, count, count, 600]]]
    used = torch.arange(600, device=DEVICE) < due.counts[..., None]
    assert torch.equal(ours.blocks[used], due.blocks[used])
    assert torch.equal(due.blocks[0, 0, 0, :count].long(), scores[0, 0, 0].topk(count).indices.sort().values)


@pytest.mark.parametrize("precision", PRECISIONS)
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
