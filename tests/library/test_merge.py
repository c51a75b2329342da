"""Attentions over parts of the keys, joined."""

import itertools
import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import TOLERANCE, error, exact, exact_logits, gaussian, qkv

from winnow_attention import attention, merge_attention


def in_parts(q, k, v, cuts, **options):
    bounds = itertools.pairwise([0, *sorted(cuts), k.shape[2]])
    return zip(*(attention(q, k[:, :, a:b], v[:, :, a:b], return_lse=True, **options) for a, b in bounds), strict=True)


@settings(max_examples=20)
@given(cuts=st.lists(st.integers(0, 200), max_size=6), precision=st.sampled_from(list(TOLERANCE)))
def test_any_number_of_parts_give_the_whole_though_each_is_centred_apart(cuts, precision):
    q, k, v = qkv(30, 200, device="cpu")
    k = k + gaussian(64, device="cpu")
    out, lse = merge_attention(*in_parts(q, k, v, cuts, precision=precision))
    assert out.dtype == q.dtype and out.transpose(1, 2).is_contiguous()
    assert error(out, exact(q, k, v)) < TOLERANCE[precision]
    torch.testing.assert_close(lse, exact_logits(q, k).logsumexp(3).float(), rtol=0, atol=4 * TOLERANCE[precision])


def test_a_part_that_saw_no_key_is_not_read_and_far_apart_lses_do_not_overflow():
    outs = gaussian(2, 1, 1, 3, 8)
    lses = outs.new_tensor([[-math.inf, -math.inf, 5000], [-7, -math.inf, -5000]], dtype=torch.float32)[:, None, None]
    outs[lses == -math.inf] = math.nan
    out, lse = merge_attention(outs, lses)
    assert torch.equal(out[0, 0], torch.stack([outs[1, 0, 0, 0], torch.zeros_like(out[0, 0, 0]), outs[0, 0, 0, 2]]))
    assert lse.tolist() == [[[-7, -math.inf, 5000]]]


def test_gradients_flow_through_the_parts_empty_ones_included():
    q, k, v = (x.requires_grad_() for x in qkv(20, dtype=torch.float32))
    merged = merge_attention(*in_parts(q, k, v, [0, 7]))[0]
    ours, due = (torch.autograd.grad(out.square().sum(), (q, k, v)) for out in (merged, exact(q, k, v)))
    torch.testing.assert_close(ours, due, rtol=1e-3, atol=1e-4)


NONSENSE = {
    "0 outs and 0 lses": lambda out, lse: ([], []),
    "2 outs and 1 lses": lambda out, lse: ([out, out], [lse]),
    "must hold float tensors": lambda out, lse: ([out], [None]),
    "Part 1 has": lambda out, lse: ([out, out], [lse, lse[..., None]]),
    "Part 0 is not all on": lambda out, lse: ([out], [lse.to("meta")]),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_raises_with_its_cause(message):
    with pytest.raises(ValueError, match=message):
        merge_attention(*NONSENSE[message](gaussian(1, 2, 3, 4), gaussian(1, 2, 3)))
