"""One softmax over a prefix and a window."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, DTYPES, GPU, TOLERANCE, error, exact_logits, gaussian, qkv

from winnow_attention import attention, merge_attention, sink_attention

CASES = [(128, 128, 64, 0.5, False), (64, 128, 96, 0.3, True), (64, 64, 40, 0.5, False), (0, 128, 64, 0, False)]


def inputs(q_len, prefix_len, window, **options):
    return *qkv(q_len, window, **options), qkv(1, prefix_len, seed=1, **options)[1:]


def exact_sink(q, k, v, prefix, bias=0.0, window_length=None, causal=False):
    """In float64: the output, the LSE and each row's highest logit."""
    k, v = k[:, :, :window_length], v[:, :, :window_length]
    bias = torch.as_tensor(bias, device=q.device)[..., None, None]
    logits = torch.cat([exact_logits(q, prefix[0]), exact_logits(q, k, causal=causal) + bias], 3)
    values = torch.cat([prefix[1], v], 2).repeat_interleave(q.shape[1] // v.shape[1], 1).double()
    highest = torch.nn.functional.pad(logits, (0, 1), value=-math.inf).amax(3)
    return logits.softmax(3).nan_to_num() @ values, logits.logsumexp(3), highest


def two_attentions(q, k, v, prefix, bias, window_length, causal):
    first, first_lse = attention(q, *prefix, return_lse=True)
    second, second_lse = attention(q, k[:, :, :window_length], v[:, :, :window_length], causal=causal, return_lse=True)
    return merge_attention([first, second], [first_lse, second_lse + torch.as_tensor(bias, device=q.device)[..., None]])


def check(ours, due):
    assert error(ours[0], due[0]) < TOLERANCE["16-bit"]
    torch.testing.assert_close(ours[1], due[1].float(), rtol=1e-5, atol=2e-3)


def check_both_ways(request, q, k, v, prefix, **options):
    merged = two_attentions(q, k, v, prefix, **options)  # first, as an empty part runs in PyTorch
    request.getfixturevalue("kernels")
    ours = sink_attention(q, k, v, prefix=prefix, **options)
    check(ours, exact_sink(q, k, v, prefix, **options))
    check(ours, merged)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("prefix_len", "window", "window_length", "bias", "causal"), CASES)
def test_sink_attention_equals_float64_and_two_merged_attentions(
    request, dtype, prefix_len, window, window_length, bias, causal
):
    tensors = inputs(128, prefix_len, window, dtype=dtype)
    check_both_ways(request, *tensors, bias=bias, window_length=window_length, causal=causal)


@settings(max_examples=40 if GPU else 6)
@given(
    lengths=st.tuples(st.integers(1, 200), st.integers(1, 300), st.integers(1, 300)),
    window_length=st.integers(1, 330),
    heads=st.sampled_from([(2, 2), (4, 2), (3, 1)]),
    dim=st.sampled_from([64, 80]),
    dtype=st.sampled_from(DTYPES),
    causal=st.booleans(),
    seed=st.integers(0, 99),
)
def test_any_case_with_a_bias_for_each_head_equals_float64(
    request, lengths, window_length, heads, dim, dtype, causal, seed
):
    q, k, v, prefix = inputs(*lengths, heads=heads[0], kv_heads=heads[1], dim=dim, dtype=dtype)
    k[:, :, window_length:] = v[:, :, window_length:] = math.nan  # a cache's unwritten end
    bias = 2 * gaussian(heads[0], seed=seed, dtype=torch.float32)
    check_both_ways(request, q, k, v, prefix, bias=bias, window_length=window_length, causal=causal)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("bias", [[-math.inf, 90], [-90, 0]], ids=str)
def test_a_bias_may_hide_either_source(kernels, dtype, bias):
    q, k, v, prefix = inputs(20, 150, 150, dtype=dtype)
    check(sink_attention(q, k, v, prefix=prefix, bias=bias), exact_sink(q, k, v, prefix, bias))


@pytest.mark.parametrize(("prefix_len", "window", "window_length"), [(150, 0, None), (150, 9, 0), (0, 150, None)])
def test_either_source_may_be_empty(kernels, prefix_len, window, window_length):
    q, k, v, prefix = inputs(20, prefix_len, window, batch=2, dtype=DTYPES[-1])
    options = {"bias": gaussian(2, 2, dtype=torch.float32), "window_length": window_length, "causal": True}
    check(sink_attention(q, k, v, prefix=prefix, **options), exact_sink(q, k, v, prefix, **options))


@pytest.mark.parametrize("normalize", [True, False])
@pytest.mark.parametrize("options", [{"window_length": 0}, {"bias": -math.inf}], ids=str)
def test_a_row_with_no_visible_key_gives_zeros_and_minus_infinity(request, options, normalize):
    if "bias" in options:
        request.getfixturevalue("kernels")
    q, k, v, prefix = inputs(20, 0, 150)
    out, lse, *row_sum = sink_attention(q, k, v, prefix=prefix, normalize=normalize, **options)
    assert out.shape == q.shape and not out.any() and (lse == -math.inf).all()
    assert all((x == 1).all() for x in row_sum)


@pytest.mark.parametrize("on", ["kernels", "reference", "PyTorch"])
def test_without_normalizing_the_sums_are_from_each_rows_highest_logit(request, on):
    if on == "kernels":
        request.getfixturevalue("kernels")
    where = {"kernels": {"dtype": DTYPES[-1]}, "reference": {"device": "cpu"}, "PyTorch": {"dtype": torch.float32}}[on]
    q, k, v, prefix = inputs(70, 150, 200, heads=4, kv_heads=2, **where)
    options = {"bias": [0.5, -1, 2, 0], "window_length": 170, "causal": True}
    numerator, lse, row_sum = sink_attention(q, k, v, prefix=prefix, normalize=False, **options)
    out, due_lse, highest = exact_sink(q, k, v, prefix, **options)
    assert numerator.dtype == row_sum.dtype == torch.float32
    check((numerator / row_sum[..., None], lse), (out, due_lse))
    assert error(row_sum, (due_lse - highest).exp()) < 1e-3


def test_both_sources_are_read_where_they_lie(kernels, jit, monkeypatch):
    q, k, v, prefix = inputs(20, 150, 150)
    read, attend = [], jit.attend
    monkeypatch.setattr(jit, "attend", lambda operands, *rest: read.append(operands) or attend(operands, *rest))
    sink_attention(q, k, v, prefix=prefix, window_length=99, bias=0.5)
    (operands,) = read
    packed = operands.keys.k, operands.keys.v, operands.prefix.k, operands.prefix.v
    assert [x.values.data_ptr() for x in packed] == [x.data_ptr() for x in (k, v, *prefix)]


def test_gradients_reach_the_prefix_and_the_bias():
    q, k, v, prefix = inputs(20, 10, 30, dtype=torch.float32)
    learnt = prefix[0].requires_grad_(), torch.tensor([0.5, -1], device=DEVICE, requires_grad=True)
    options = {"prefix": prefix, "bias": learnt[1], "window_length": 15, "causal": True}
    ours, due = (
        torch.autograd.grad(f(q, k, v, **options)[0].square().sum(), learnt) for f in (sink_attention, exact_sink)
    )
    torch.testing.assert_close(ours, due, rtol=1e-3, atol=1e-4)


NONSENSE = {
    "prefix must be a pair": lambda prefix: {"prefix": prefix[0]},
    "differ only in their tokens": lambda prefix: {"prefix": (prefix[0], prefix[1][:, :, 1:])},
    "type or device": lambda prefix: {"prefix": [x.float() for x in prefix]},
    "one for each of the 2 heads": lambda prefix: {"prefix": prefix, "bias": [1, 2, 3]},
    "window_length is -1": lambda prefix: {"prefix": prefix, "window_length": -1},
    "window_length is .5, 9.": lambda prefix: {"prefix": prefix, "window_length": torch.tensor([5, 9])},
    "window_length is 0.5": lambda prefix: {"prefix": prefix, "window_length": 0.5},
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_raises_with_its_cause(message):
    q, k, v, prefix = inputs(5, 5, 5)
    with pytest.raises(ValueError, match=message):
        sink_attention(q, k, v, **NONSENSE[message](prefix))
