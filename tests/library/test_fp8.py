"""The fp8-qk mode, and q and k that were quantised beforehand."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, DTYPES, GPU, TOLERANCE, error, exact, exact_logits, gaussian, qkv, token_mask

from winnow_attention import (
    Quantized,
    Sparsity,
    attention,
    block_sparse_attention,
    quantize_fp8,
    unsupported_reason,
)
from winnow_attention.kernels import reference
from winnow_attention.kernels.device import support
from winnow_attention.kernels.library import eager

each_scaling = pytest.mark.parametrize("granularity", ["token", "head"])
ROUNDING = 0.004  # all that is left once q and k are exact: 16-bit probabilities, v and output


def uneven(x):
    """Rows and heads of different sizes, so that a scale in the wrong place shows."""
    return x * (0.4 * gaussian(*x.shape[:3], 1, seed=7) + 0.3 * gaussian(*x.shape[:2], 1, 1, seed=8)).exp().to(x)


def quantized(q, k, granularity):
    return [quantize_fp8(uneven(x), granularity) for x in (q, k)]


def widened(*tensors):
    return [x.dequantize() for x in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("scaling", ["token", "head", "its own"])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_fp8_qk_has_an_rmse_under_a_hundredth(kernels, record_property, dim, dtype, causal, scaling):
    worst = 0
    for batch, heads, length in itertools.product((1, 2), (8, 16), (999, 1000, 1024)):
        q, k, v = qkv(length, batch=batch, heads=heads, dim=dim, dtype=dtype)
        due = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=causal)
        pair = (q, k) if scaling == "its own" else (quantize_fp8(x, scaling) for x in (q, k))
        out = attention(*pair, v, causal=causal, precision="fp8-qk", strict=True)
        rmse = float((out.float() - due).square().mean().sqrt())
        assert rmse < 0.01 and error(out, due) < TOLERANCE["fp8-qk"], (batch, heads, length)
        worst = max(worst, rmse)
    record_property("rmse", worst)


@pytest.mark.parametrize("sparsity", [None, Sparsity(density=1)], ids=["dense", "sparse"])
def test_fp8_qk_centres_its_own_keys_and_gives_the_lse_of_those_given(kernels, sparsity):
    q, k, v = qkv(70, 200, heads=1)
    k = k + 3 * gaussian(64)
    out, lse = attention(q, k, v, precision="fp8-qk", sparsity=sparsity, return_lse=True)
    assert error(out, exact(q, k, v)) < TOLERANCE["fp8-qk"]
    assert (lse - exact_logits(q, k).logsumexp(3)).abs().max() < 0.1


@each_scaling
@pytest.mark.parametrize("shape", [(2, 3, 70, 64), (1, 2, 1, 80), (1, 1, 600, 256)], ids=str)
def test_the_quantising_kernel_agrees_with_its_reference_and_fills_the_range(jit, monkeypatch, granularity, shape):
    x = uneven(gaussian(*shape)).transpose(1, 2).contiguous().transpose(1, 2)
    due = eager.quantize(reference, x, granularity)
    monkeypatch.setattr(reference, "quantize", lambda *args: pytest.fail("the reference ran"))
    values, scale = ours = quantize_fp8(x, granularity)
    assert (values.dtype, values.shape, scale.dtype) == (torch.float8_e4m3fn, x.shape, torch.float32)
    assert scale.shape == shape[: 3 if granularity == "token" else 2]
    assert values.is_contiguous() and scale.is_contiguous()
    torch.testing.assert_close(scale, due.scale)
    assert (values.float() != due.values.float()).float().mean() < 0.02  # ties may round either way
    assert (values.float().abs().flatten(scale.ndim).amax(-1) == 448).all()
    assert error(ours.dequantize(), x) < 0.03


@each_scaling
def test_zeros_nothing_and_nan_are_quantised_as_themselves(jit, granularity):
    x = gaussian(1, 2, 9, 64)
    x[0, 0], x[0, 1, 4, 5] = 0, math.nan
    back = quantize_fp8(x, granularity).dequantize()
    assert not back[0, 0].any() and back[0, 1, 4, 5].isnan()
    assert quantize_fp8(x[:, :, :0], granularity).dequantize().shape == (1, 2, 0, 64)


@settings(max_examples=10)
@given(
    lengths=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    heads=st.sampled_from([(1, 1), (4, 2)]),
    scalings=st.tuples(*[st.sampled_from(["token", "head"])] * 2),
    causal=st.booleans(),
    masked=st.booleans(),
)
def test_given_bytes_and_scales_are_used_exactly(kernels, lengths, heads, scalings, causal, masked):
    q, k, v = qkv(*lengths, heads=heads[0], kv_heads=heads[1])
    q, k = (quantize_fp8(uneven(x), scaling) for x, scaling in zip((q, k), scalings, strict=True))
    options = {"causal": causal, "mask": gaussian(lengths[1]) if masked else None}
    out, lse = attention(q, k, v, return_lse=True, **options)
    assert out.dtype == v.dtype and error(out, exact(*widened(q, k), v, **options)) < ROUNDING
    torch.testing.assert_close(lse, exact_logits(*widened(q, k), **options).logsumexp(3).float(), rtol=2e-3, atol=0.01)


@each_scaling
def test_a_mask_hides_a_caches_unwritten_end(kernels, granularity):
    q, k, v = qkv(20, 200)
    q, k = quantized(q, k, granularity)
    mask = torch.arange(200, device=DEVICE) < 150
    due = exact(*widened(q, k), v, mask=mask)
    k.values.view(torch.uint8)[:, :, 150:] = 255  # NaN
    if granularity == "token":
        k.scale[:, :, 150:] = math.nan
    assert error(attention(q, k, v, mask=mask), due) < ROUNDING


def test_strided_values_from_another_quantiser_are_read_in_place_or_copied(kernels):
    q, k, v = qkv(1, 150, dim=40)
    for pad in (0, 24):  # to a width that the main loop can read, or not
        rows = [F.pad(x, (0, pad)).transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v)]
        pair = [Quantized((4 * x).to(torch.float8_e4m3fn), torch.full((1, 2), 0.25, device=DEVICE)) for x in rows[:2]]
        assert error(attention(*pair, rows[2]), exact(*widened(*pair), rows[2])) < ROUNDING


@pytest.mark.parametrize(("precision", "v_is_rounded"), [("16-bit", False), ("int8", False), ("fp8", True)])
def test_quantized_inputs_imply_fp8_qk_unless_fp8_is_asked(full_speed, precision, v_is_rounded):
    q, k, v = qkv(200)
    q, k = quantized(q, k, "token")
    out = attention(q, k, v, precision=precision, strict=True)
    assert torch.equal(out, attention(q, k, v, precision="fp8-qk")) != v_is_rounded
    assert error(out, exact(*widened(q, k), v)) < TOLERANCE["fp8"]


@each_scaling
@pytest.mark.parametrize("method", ["sla", "clustered"])
def test_a_sparse_call_keeps_the_given_bytes_and_chooses_as_for_their_values(full_speed, granularity, method):
    q, k, v = qkv(2000 if GPU else 700, heads=2, kv_heads=1)
    q, k = quantized(q, k, granularity)
    plain = [x.to(v.dtype) for x in widened(q, k)]
    assert error(attention(q, k, v, sparsity=Sparsity(method, 1), strict=True), exact(*plain, v)) < ROUNDING
    plan = Sparsity(method, 0.5, error_limit=0).plan(q, k, v)
    due = attention(*plain, v, sparsity=plan)  # near ties may fall either way
    assert error(attention(q, k, v, sparsity=plan, strict=True), due) < 0.5 * error(due, exact(*plain, v))


def test_a_table_takes_quantized_inputs(kernels):
    q, k, v = qkv(130, 200, heads=1)
    q, k = quantized(q, k, "token")
    lut = torch.tensor([[[[3, 1], [0, 2]]]], dtype=torch.int32, device=DEVICE)
    kept = torch.tensor([[[[0, 1, 0, 1], [1, 0, 1, 0]]]], dtype=torch.bool, device=DEVICE)
    due = exact(*widened(q, k), v, mask=token_mask(kept, (128, 64), 130, 200))
    assert error(block_sparse_attention(q, k, v, lut), due) < ROUNDING


@pytest.mark.parametrize("precision", ["16-bit", "fp8", "fp8-qk"])
def test_causal_never_reads_the_blocks_above_the_diagonal(kernels, precision):
    """A masked block that was walked would still spread its NaN, as 0 times NaN."""
    q, k, v = qkv(400, heads=1)
    due = exact(q, k, v, causal=True)
    v[:, :, 256:, 0] = math.nan
    out = attention(q, k, v, causal=True, precision=precision)
    channels = slice(precision == "fp8", None)  # FP8's v has one scale for a whole channel
    assert error(out[:, :, :256, channels], due[:, :, :256, channels]) < TOLERANCE[precision]


def test_without_fp8_hardware_quantising_and_attending_run_in_pytorch(monkeypatch):
    monkeypatch.setattr(support, "has_fp8", lambda device: False)
    q, k, v = qkv(50)
    q, k = quantized(q, k, "token")
    assert "RTX 40" in unsupported_reason(q, k, v)
    assert error(attention(q, k, v), exact(*widened(q, k), v)) < ROUNDING


@settings(max_examples=60)
@given(
    dtype=st.sampled_from([torch.float16, torch.float32]),
    dim=st.sampled_from([64, 264]),
    lengths=st.tuples(st.sampled_from([20, 0]), st.sampled_from([30, 0])),
    given_in_fp8=st.booleans(),
    gradients=st.sampled_from([False, False, True]),
    mask_rows=st.sampled_from([0, 1, 20]),
    options=st.fixed_dictionaries(
        {},
        optional={
            "causal": st.just(True),
            "precision": st.just("fp8-qk"),
            "sparsity": st.just(Sparsity("sla")),
            "scale": st.sampled_from([0.1, 0]),
        },
    ),
)
def test_unsupported_reason_is_what_strict_raises(dtype, dim, lengths, given_in_fp8, gradients, mask_rows, options):
    q, k, v = qkv(*lengths, dtype=dtype, dim=dim, device="cpu")
    q, k = (quantize_fp8(x) if given_in_fp8 else x for x in (q, k))
    mask = gaussian(min(mask_rows, lengths[0]), lengths[1], device="cpu") if mask_rows else None
    arguments, options = (q, k, v.requires_grad_(gradients)), {**options, "mask": mask}
    out, reason = attention(*arguments, **options), unsupported_reason(*arguments, **options)
    if reason is None:
        assert torch.equal(attention(*arguments, strict=True, **options), out)
    else:
        with pytest.raises(ValueError) as raised:
            attention(*arguments, strict=True, **options)
        assert reason in str(raised.value) and out.shape == (1, 2, lengths[0], dim)


NONSENSE = {
    "Only one of q and k": lambda q, k, v: attention(q, k.dequantize(v.dtype), v),
    "FP8 with no scale": lambda q, k, v: attention(q.values, k.values, v),
    "values are torch.float16": lambda q, k, v: attention(q._replace(values=v), k, v),
    "k's scale must be": lambda q, k, v: attention(q, k._replace(scale=k.scale[..., None]), v),
    "q's scale must be": lambda q, k, v: attention(q._replace(scale=1.0), k, v),
    "v is torch.float8": lambda q, k, v: attention(q, k, k.values),
    "granularity cannot be": lambda q, k, v: quantize_fp8(v, "block"),
    "x must be": lambda q, k, v: quantize_fp8(q),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_raises_with_its_cause(message):
    q, k, v = qkv(10, device="cpu")
    with pytest.raises(ValueError, match=message):
        NONSENSE[message](quantize_fp8(q), quantize_fp8(k), v)
