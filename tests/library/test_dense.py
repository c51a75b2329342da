"""The dense kernels against float64."""

import math
from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, DTYPES, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import attention
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.pipeline import chunking

each_precision = pytest.mark.parametrize("precision", MODES)


@each_precision
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_each_mode_matches_float64_at_awkward_lengths(kernels, precision, dtype, dim):
    for q_len, kv_len in [(9, 9), (1, 300), (131, 257), *([(1001, 503), (4096, 77), (1024, 1024)] if GPU else [])]:
        q, k, v = qkv(q_len, kv_len, dim=dim, dtype=dtype, heads=16 if q_len == 1 else 2)  # enough rows for a mean
        out = attention(q, k, v, precision=precision)
        assert out.dtype == dtype
        assert error(out, exact(q, k, v)) < TOLERANCE[precision], (q_len, kv_len)


def packed_qkv(x):
    batch, heads, tokens, dim = x.shape
    return x.new_full((batch, tokens + 70, 3, heads, dim), math.nan)[:, :tokens, 1].transpose(1, 2).copy_(x)


LAYOUTS = {
    "packed qkv with NaN around it": packed_qkv,
    "channel-major": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: x.new_full((*x.shape[:3], x.shape[3] + 3), math.nan)[..., 1:-2].copy_(x),
    "one head expanded": lambda x: x[:, :1].expand_as(x),
}


@each_precision
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_nothing_and_inputs_stay_unwritten(kernels, precision, layout):
    views = [LAYOUTS[layout](x) for x in qkv(70, 150, batch=2)]
    copies = [x.clone(memory_format=torch.contiguous_format) for x in views]
    out = attention(*views, precision=precision)
    assert error(out, exact(*copies)) < TOLERANCE[precision]
    assert all(map(torch.equal, views, copies))
    assert out.transpose(1, 2).is_contiguous()


@each_precision
@pytest.mark.parametrize(
    ("warpgroups", "tma", "through_tma"),
    [(False, False, ()), (True, False, ()), (False, True, ("16-bit", "fp8")), (True, True, ("16-bit", "int8", "fp8"))],
    ids=["RTX 40", "Hopper without TMA", "RTX 50", "Hopper"],
)
def test_pointers_and_tma_both_stop_at_the_last_key(kernels, monkeypatch, precision, warpgroups, tma, through_tma):
    from winnow_attention.kernels.jit import kv

    hardware = ladder.hardware_of(torch.device(DEVICE))
    if tma and GPU and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("this GPU has no TMA")
    monkeypatch.setattr(kv, "TensorDescriptor", descriptor := mock.Mock(wraps=kv.TensorDescriptor))
    q, k, v = map(packed_qkv, qkv(70, 200, batch=2))
    with ladder.override_hardware(hardware._replace(warpgroups=warpgroups, tma=tma)):
        assert error(attention(q, k, v, precision=precision), exact(q, k, v)) < TOLERANCE[precision]
    assert descriptor.called == (precision in through_tma)


@each_precision
@settings(max_examples=12)
@given(
    lengths=st.tuples(st.integers(1, 280), st.integers(1, 280)),
    heads=st.sampled_from([(1, 1), (2, 2), (4, 2), (3, 1)]),
    causal=st.booleans(),
    mask_kind=st.sampled_from([None, "bool", "float", "float for each head"]),
    scale=st.sampled_from([None, 0.05]),
    seed=st.integers(0, 99),
)
def test_any_mix_of_options_matches_float64(kernels, precision, lengths, heads, causal, mask_kind, scale, seed):
    q, k, v = qkv(*lengths, batch=2, heads=heads[0], kv_heads=heads[1], seed=seed)
    k = k + 3 * gaussian(64, seed=seed)  # a mean for the 8-bit modes to take off, and to give back to the LSE
    noise = gaussian(2, heads[0], 1, lengths[1], seed=seed)
    mask = {None: None, "bool": noise[:, :1] > -0.5, "float": 2 * noise[0, 0], "float for each head": noise}[mask_kind]
    options = {"mask": mask, "causal": causal, "scale": scale}
    out, lse = attention(q, k, v, precision=precision, return_lse=True, **options)
    assert error(out, exact(q, k, v, **options)) < TOLERANCE[precision]
    due = exact_logits(q, k, **options).logsumexp(3).float()
    torch.testing.assert_close(lse, due, rtol=0, atol=4 * TOLERANCE[precision])


@each_precision
def test_a_row_with_no_visible_key_gives_zeros(kernels, precision):
    q, k, v = qkv(40, 200, batch=2)
    mask = torch.ones(2, 1, 1, 200, dtype=torch.bool, device=DEVICE)
    mask[0], mask[1, ..., :140] = False, False
    out, lse = attention(q, k, v, mask=mask, precision=precision, return_lse=True)
    assert not out[0].any() and (lse[0] == -math.inf).all()
    assert error(out, exact(q, k, v, mask=mask)) < TOLERANCE[precision]


@each_precision
def test_a_head_has_the_same_bits_alone_among_others_and_in_any_grouping(kernels, precision, monkeypatch):
    q, k, v = qkv(150, batch=2, heads=3)
    together = attention(q, k, v, precision=precision)
    assert torch.equal(attention(q[1:, 2:], k[1:, 2:], v[1:, 2:], precision=precision), together[1:, 2:])
    monkeypatch.setattr(chunking, "SMALL_WORKSPACE", 0)
    monkeypatch.setattr(chunking, "WORKSPACE_PER_Q", 0)
    kernels.clear()
    assert torch.equal(attention(q, k, v, precision=precision), together)
    assert len(kernels) == 6


@pytest.mark.gpu
@each_precision
def test_a_long_row_keeps_the_mean_of_v(kernels, precision):
    q, k, v = qkv(128, 40_000, dim=128)
    assert error(attention(q, k, v + 3, precision=precision), exact(q, k, v + 3)) < 0.005


@each_precision
@pytest.mark.parametrize("spoiled", [0, 1], ids=["q", "k"])
def test_a_models_nan_is_not_rounded_away(kernels, precision, spoiled):
    inputs = qkv(200)
    inputs[spoiled][0, 0, 150, 3] = math.nan
    out = attention(*inputs, precision=precision)
    assert out[0, 0, 150].isnan().all() and out[0, 1].isfinite().all()


@pytest.mark.parametrize("on", ["kernels", "reference"])
def test_fp8_keeps_the_keys_behind_a_sink(request, on):
    device = DEVICE if on == "kernels" else "cpu"
    if on == "kernels":
        request.getfixturevalue("kernels")
    q, k, v = qkv(16, 2000, device=device)
    bias = torch.zeros(2000, device=device)
    bias[0], v[:, :, 0] = 14, -1
    due = exact(0 * q, k, v + 1, mask=bias)
    assert error(attention(0 * q, k, v + 1, mask=bias, precision="fp8"), due) < 0.1


def test_a_steep_bias_hides_no_key_from_an_early_causal_query(kernels):
    q, k, v = qkv(200)
    options = {"mask": 30.0 * torch.arange(200, device=DEVICE), "causal": True}
    assert error(attention(q, k, v, **options), exact(q, k, v, **options)) < TOLERANCE["16-bit"]
