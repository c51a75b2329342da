"""The softmax's fixed shift: ordinary rows stay in the hot loop, and rows far from it are redone."""

import importlib

import pytest
import torch
from numerics import DEVICE, DTYPES, GPU, TOLERANCE, error, exact, exact_logits, qkv

from winnow_attention import Sparsity, attention, block_sparse_attention
from winnow_attention.kernels.pipeline.orders import natural_plan

each_dtype = pytest.mark.parametrize("dtype", DTYPES, ids=str)
each_int8 = pytest.mark.parametrize("precision", ["int8", "int8-full"])
each_gap = pytest.mark.parametrize("gap", [-300, -190, -70, -40, 40, 300])


def with_gap(q_len, gap, dtype):
    """512 keys. The first half's logits lie `gap` above the second's."""
    q, k, v = qkv(q_len, 512, dtype=dtype)
    q[..., :16], k[..., :16] = 4, 0
    k[:, :, :256, :16] = gap / 8
    return q, k, v


def first_half(q):
    return torch.arange(4, dtype=torch.int32, device=DEVICE).repeat(*q.shape[:2], q.shape[2] // 128, 1)


@pytest.mark.skipif(GPU, reason="only the interpreter shows what a kernel decides")
@pytest.mark.parametrize(
    ("blocks", "precision"),  # gathered keys have a running maximum in int8-full
    [("all", "int8"), ("all", "int8-full"), ("table", "int8"), ("table", "int8-full"), ("clustered", "int8")],
)
def test_ordinary_rows_are_not_redone(kernels, monkeypatch, blocks, precision):
    """Redoing a row gives the same result in twice the time, so no comparison of results can see it."""
    main_loop = importlib.import_module("winnow_attention.kernels.jit.attend")
    no_overflow, answers = main_loop.no_overflow, []

    def watched(state):
        ok = no_overflow(state)
        answers.append(bool(ok))
        return ok

    monkeypatch.setattr(main_loop, "no_overflow", watched)
    q, k, v = qkv(128, 512)
    if blocks == "table":
        block_sparse_attention(q, k, v, first_half(q), precision=precision)
    else:
        q, k, v = qkv(128, 2048 if blocks == "clustered" else 500, heads=1)  # so that no part of a dense block is empty
        plan = natural_plan(Sparsity(density=0.5, error_limit=0), q, k) if blocks == "clustered" else None
        attention(q, k, v, precision=precision, sparsity=plan)
    assert answers and all(answers)


@pytest.mark.parametrize("precision", ["16-bit", "int8", "int8-full", "fp8"])
@each_dtype
@pytest.mark.parametrize("jump", [5, 11, 40])
def test_a_late_key_far_above_the_first_tile_does_not_overflow(kernels, precision, dtype, jump):
    q, k, v = qkv(130, 400, dtype=dtype)
    q[:, :, ::7] = 1
    k[:, :, 300] = jump  # a logit of 8 * jump
    assert error(attention(q, k, v, precision=precision), exact(q, k, v)) < 5 * TOLERANCE[precision]


@each_dtype
@each_gap
def test_causal_rows_on_either_side_of_a_gap_keep_their_output_and_lse(kernels, dtype, gap):
    q, k, v = with_gap(512, gap, dtype)
    out, lse = attention(q, k, v, precision="int8", causal=True, return_lse=True)
    assert error(out[:, :, :256], exact(q, k, v, causal=True)[:, :, :256]) < 5 * TOLERANCE["int8"]
    torch.testing.assert_close(lse, exact_logits(q, k, causal=True).logsumexp(3).float(), rtol=0.01, atol=0.2)


@each_dtype
def test_keys_far_below_zero_do_not_vanish_when_padding_hides_the_first_tile(kernels, dtype):
    q, k, v = with_gap(128, -600, dtype)
    mask = torch.tensor([-torch.inf, 0, -1000, -1000], device=DEVICE).repeat_interleave(128)
    assert error(attention(q, k, v, mask=mask, precision="int8"), exact(q, k, v, mask=mask)) < 5 * TOLERANCE["int8"]


@each_dtype
@each_gap
@each_int8
def test_a_table_of_keys_far_from_the_mean_key_neither_vanishes_nor_overflows(kernels, dtype, gap, precision):
    """A table's centred keys are weighed against a logit of zero."""
    q, k, v = with_gap(256, gap, dtype)
    out = block_sparse_attention(q, k, v, first_half(q), precision=precision)
    assert error(out, exact(q, k[:, :, :256], v[:, :, :256])) < 5 * TOLERANCE["int8"]


@pytest.mark.parametrize("gap", [-300, -70, 300])
def test_gathered_keys_far_from_the_mean_key_neither_vanish_nor_overflow(kernels, gap):
    """They too are weighed against zero, and so are the dense rows' parts, of which half lie far below it."""
    q, k, v = (x[:, :1] for x in with_gap(64, gap, torch.float16))
    q, k, v = (torch.cat([x, torch.zeros_like(x)], 3) for x in (q, k, v))  # head dim 128, whose kernels others share
    plan = natural_plan(Sparsity(density=0.8, error_limit=0), q, k)
    out = attention(q, k, v, scale=1 / 8, precision="int8", sparsity=plan)
    assert error(out, exact(q, k, v, scale=1 / 8)) < 5 * TOLERANCE["int8"]
