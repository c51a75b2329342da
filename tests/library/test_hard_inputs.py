"""Inputs on which attention kernels are known to go wrong, against float64.

On a GPU they have their full sizes. The interpreter takes fewer tokens, and bfloat16 goes to the reference.
"""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import Sparsity, attention, unsupported_reason
from winnow_attention.kernels import reference
from winnow_attention.kernels.device.ladder import geforce_proxy
from winnow_attention.kernels.spec.constants import SMOOTHING_ROWS
from winnow_attention.kernels.spec.layout import spread_rows
from winnow_attention.kernels.spec.operands import PackSpec
from winnow_attention.kernels.spec.precision import FP8, P_MAX, QK_MAX
from winnow_attention.kernels.spec.sparsity import METHODS

each_precision = pytest.mark.parametrize("precision", MODES)
LONG, MEDIUM = (4096, 1024) if GPU else (300, 256)


def check(q, k, v, precision, times=1, **options):
    out = attention(q, k, v, precision=precision, **options)
    assert out.dtype == q.dtype and out.isfinite().all()
    assert error(out, exact(q, k, v, **options)) < times * TOLERANCE[precision]
    return out


@each_precision
def test_float16_sums_that_would_overflow(kernels, precision):
    q, k, v = qkv(LONG, dim=128)
    check(0 * q, k, torch.full_like(v, 100), precision)
    check(0 * q, k, torch.full_like(v, 65504), precision)
    check(torch.full_like(q, 30), torch.full_like(k, 30), v, precision)
    check(torch.full_like(q, 65504), torch.full_like(k, -65504), v, precision)


@each_precision
@pytest.mark.parametrize("factor", [1e5, 1e30, 1e-30])
def test_bfloat16_values_beyond_float16s_range(full_speed, precision, factor):
    q, k, v = qkv(LONG, dim=128, dtype=torch.bfloat16)
    check(q, k, v * factor, precision)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.04), ("int8-full", 0.04), ("fp8", 0.1)])
@pytest.mark.parametrize("on", ["kernels", "full_speed"])  # the interpreter does not round to FP8, and the reference do
def test_outlier_channels(request, on, precision, most):
    request.getfixturevalue(on)
    q, k, v = qkv(1024 if on == "full_speed" else MEDIUM, dim=128)
    for channels in (slice(0, 4), slice(5, None, 32)):
        loud = torch.zeros(128, dtype=q.dtype, device=DEVICE)
        loud[channels] = 1
        for inputs in ((q, k + 100 * loud, v), (q, k * (1 + 29 * loud), v), (q * (1 + 29 * loud), k, v)):
            assert error(attention(*inputs, precision=precision), exact(*inputs)) < most


@pytest.mark.parametrize("precision", ["int8", "int8-full", "fp8"])
@pytest.mark.parametrize("sparsity", [None, Sparsity(density=0.9, error_limit=0)], ids=["dense", "clustered"])
def test_a_sink_that_has_a_channel_to_itself_and_is_not_sampled(full_speed, precision, sparsity):
    q, k, v = qkv(2048, heads=4, dim=128)
    sink = min(set(range(2048)) - set(spread_rows(SMOOTHING_ROWS, 2048, q.device).tolist()))
    q[..., 0], k[..., 0] = 4, 0
    k[:, :, sink, 0] = 8 * 128**0.5 / 4  # it takes about half of each row
    out = attention(q, k, v, precision=precision, sparsity=sparsity)
    assert error(out, exact(q, k, v)) < 1.5 * TOLERANCE[precision]


@each_precision
def test_zeros_give_no_nan_and_zero_channels_stay_zero(kernels, precision):
    q, k, v = qkv(MEDIUM + 50, dim=128)
    assert not attention(q, k, 0 * v, precision=precision).any()
    v[..., 5], q[:, :, 128:256], k[:, :, :128], k[..., 9], q[..., 11] = 0, 0, 0, 0, 0
    assert not check(q, k, v, precision)[..., 5].any()
    check(0 * q, 0 * k, v, precision)


@each_precision
@pytest.mark.parametrize("method", METHODS)
def test_zero_channels_stay_zero_in_sparse_calls(full_speed, precision, method):
    q, k, v = qkv(1100, dim=128)
    v[..., 5], q[:, :, 128:256], k[:, :, :128] = 0, 0, 0
    out = attention(q, k, v, precision=precision, sparsity=Sparsity(method, error_limit=0))
    assert out.isfinite().all() and out[..., 4].any() and not out[..., 5].any()


@each_precision
@pytest.mark.parametrize("hiding", [False, -math.inf, -65504.0, -10000.0])
def test_padding_masks_run_on_the_kernels_whatever_the_hidden_keys_hold(kernels, precision, hiding):
    q, k, v = qkv(70, 200, batch=2)
    visible = (torch.arange(200, device=DEVICE) < torch.tensor([[160], [193]], device=DEVICE))[:, None, None]
    mask = visible if hiding is False else torch.where(visible, 0.0, hiding).half()
    spoiled = [x.masked_fill(~visible.mT, 3000) for x in (k, v)]
    assert (
        error(attention(q, *spoiled, mask=mask, precision=precision), exact(q, k, v, mask=visible))
        < TOLERANCE[precision]
    )


def test_a_bias_for_each_query_is_honoured_in_pytorch():
    q, k, v = qkv(70, 200, batch=2)
    bias = 2 * gaussian(70, 200, seed=9)
    assert "mask" in unsupported_reason(q, k, v, mask=bias)
    out = attention(q, k, v, mask=bias, precision="int8", sparsity=Sparsity())
    assert error(out, exact(q, k, v, mask=bias)) < TOLERANCE["16-bit"]


@each_precision
@pytest.mark.parametrize("dim", [40, 80, 96, 160])
def test_head_dims_that_are_no_power_of_two_run_on_the_kernels(kernels, precision, dim):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(131, 200, dim=dim))
    check(q, k, v, precision)


@pytest.mark.parametrize("dim", [40, 160])
def test_head_dims_that_are_no_power_of_two_run_sparse(full_speed, dim):
    q, k, v = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in qkv(1100, dim=dim))
    out = attention(q, k, v, precision="int8", sparsity=Sparsity(error_limit=0.1), strict=True)
    assert error(out, exact(q, k, v)) < 0.15


def test_a_head_dim_past_the_kernels_runs_in_pytorch():
    q, k, v = qkv(70, dim=512)
    assert "512" in unsupported_reason(q, k, v)
    check(q, k, v, "16-bit")


@each_precision
def test_float32_is_never_quantised(precision):
    q, k, v = qkv(200, dtype=torch.float32)
    out = attention(q, k, v, precision=precision, sparsity=Sparsity())
    assert out.dtype == torch.float32 and error(out, exact(q, k, v)) < 1e-5


@each_precision
@pytest.mark.parametrize("kv_heads", [4, 1])
def test_each_head_reads_its_own_kv_head(kernels, precision, kv_heads):
    q, k, v = qkv(*((300, 500) if GPU else (9, 70)), heads=28, kv_heads=kv_heads)
    out = attention(q, k, v + torch.arange(kv_heads, device=DEVICE)[:, None, None], precision=precision)
    assert out.mean((0, 2, 3)).round().tolist() == [head // 7 % kv_heads for head in range(28)]
    check(q, k, v, precision)


@pytest.mark.parametrize("method", METHODS)
def test_shared_kv_heads_in_sparse_calls(full_speed, method):
    q, k, v = qkv(700, heads=6, kv_heads=2, dim=128)
    out = attention(q, k, v, precision="int8", sparsity=Sparsity(method, error_limit=0.03), strict=True)
    assert error(out, exact(q, k, v)) < 0.04


def amid_nan(x):
    room = x.new_full((x.shape[0], x.shape[2] + 300, x.shape[1], x.shape[3]), math.nan)
    return room[:, 128 : 128 + x.shape[2]].transpose(1, 2).copy_(x)


@each_precision
@pytest.mark.parametrize("lengths", [(9, 9), (1, 300), (1001, 503), (4096, 77)], ids=str)
def test_any_length_runs_and_nothing_past_its_end_is_read(kernels, precision, lengths):
    q_len, kv_len = lengths if GPU else (lengths[0] % 200, lengths[1])
    check(*map(amid_nan, qkv(q_len, kv_len, heads=16 if q_len == 1 else 2)), precision)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("length", [1, 9, 129, 1001])
def test_any_length_runs_sparse(full_speed, method, length):
    q, k, v = map(amid_nan, qkv(length, dim=128))
    out = attention(q, k, v, precision="int8", sparsity=Sparsity(method, error_limit=0.03), strict=True)
    assert error(out, exact(q, k, v)) < 0.04


def extreme(x, exponent, kind):
    """x at a size of 10**exponent, as far as its type reaches."""
    wide, largest = x.float() * 10.0**exponent, torch.finfo(x.dtype).max
    if kind == "one row":
        wide = torch.where(torch.arange(x.shape[2], device=DEVICE)[:, None] == x.shape[2] // 2, wide, x)
    elif kind == "one channel":
        wide = torch.where(torch.arange(x.shape[3], device=DEVICE) == 3, wide, x)
    elif kind == "an offset":
        wide = x.float() + 10.0**exponent
    return wide.clamp(-largest, largest).to(x.dtype)


def extremes(lowest, highest):
    kinds = st.sampled_from(["all", "one row", "one channel", "an offset"])
    return st.tuples(*[st.tuples(st.sampled_from([0, lowest, -3, 2, 4, highest]), kinds)] * 3)


def check_extremes(sizes, length, dtype, masked, scale, **options):
    q, k, v = (extreme(x, *size) for x, size in zip(qkv(length, dim=128, dtype=dtype), sizes, strict=True))
    mask = gaussian(length, seed=7) > -1 if masked else None
    out = attention(q, k, v, mask=mask, scale=scale, strict=True, **options)
    assert exact_logits(q, k, scale=scale).float().isfinite().all()
    assert out.isfinite().all()
    assert out.abs().max() <= 4 * v.abs().max().double()  # a mean of v's rows, and at most one difference of two such


@each_precision
@settings(max_examples=60 if GPU else 8)
@given(extremes(-7, 5), st.integers(1, 200), st.booleans(), st.sampled_from([None, 1e-6, 30.0]))
def test_float16_gives_finite_results_wherever_float32_does(kernels, precision, sizes, length, masked, scale):
    check_extremes(sizes, length, torch.float16, masked, scale, precision=precision)


@each_precision
@settings(max_examples=40)
@given(
    extremes(-30, 15),
    st.integers(1, 700),
    st.sampled_from([None, *METHODS]),
    st.sampled_from([0, 0.2]),
    st.sampled_from([None, 1e-6, 30.0]),
    st.sampled_from([torch.bfloat16, torch.float16]),
)
def test_bfloat16_and_sparse_calls_give_finite_results_wherever_float32_does(
    full_speed, precision, sizes, length, method, limit, scale, dtype
):
    sparsity = method and Sparsity(method, error_limit=limit)
    check_extremes(sizes, length, dtype, False, scale, precision=precision, sparsity=sparsity)


@pytest.mark.parametrize(("precision", "most"), [("int8", 0.04), ("int8-full", 0.04), ("fp8", 0.1)])
def test_loud_key_channels_that_vary_together(full_speed, precision, most):
    """As in MiniMax-H3's text. The queries all but cancel them, so their rounding is nearly all that is left."""
    q, k, v = qkv(1024, dim=128)
    k[..., :4] += 30 * gaussian(1, 2, 1024, 1, seed=8)
    q[..., :4] = q[..., :1] * torch.tensor([1, -1, 1, -1], device=DEVICE) / 4 + q[..., :4] / 100
    assert error(attention(q, k, v, precision=precision), exact(q, k, v)) < most


def test_float16_sums_of_fp8_products_do_not_overflow_where_every_operand_is_at_its_largest(kernels):
    signs = gaussian(1, 1, 1, 256).sign()
    q, k = signs.expand(1, 1, 16, 256).clone(), torch.cat([signs, -signs], 2).repeat_interleave(128, 2)
    with geforce_proxy():
        for precision in ("fp8", "fp8-qk"):
            check(q / 16, k / 16, 5 * k, precision)


def test_the_references_fp8_operands_sum_within_float16():
    """What an RTX 40 computes: each tile's products summed in float16, at the widest head and the longest tile."""
    q, k, v = qkv(128, 256, heads=1, dim=256, device="cpu")
    stats = reference.channel_stats(q, k, v, None, True)
    packed, _ = reference.pack(k, v, None, stats, PackSpec(128, FP8, FP8, rotate=True, centre_v=True))
    k8, v8 = (x.values[0, 0, :128].float() for x in (packed.k, packed.v))
    p8 = torch.full((1, 128), P_MAX[FP8])
    for a, b in ((QK_MAX[FP8] * k8.sign(), k8.T), (p8, v8)):
        assert (a.abs().amax() * b.abs().amax() * len(b)).half().isfinite()
        total = torch.zeros(len(a), b.shape[1], dtype=torch.float16)
        for a_part, b_part in zip(a.split(32, 1), b.split(32), strict=True):  # an instruction adds 32 products
            total = (total + a_part @ b_part).half()
        assert error(total, a @ b) < 0.002
