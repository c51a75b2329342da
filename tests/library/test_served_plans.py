"""A plan that is moved, or that `serving` has handed to another call, never gives a call the wrong tokens."""

from unittest import mock

import pytest
import torch
from numerics import qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.pipeline import planner

TOKENS = 600
TEXT_FIRST, TEXT_LAST = (Sparsity(error_limit=0, protected=[span]) for span in ((0, 30), (TOKENS - 30, TOKENS)))


@pytest.fixture
def inputs():
    return [x.bfloat16() for x in qkv(TOKENS)]  # on the CPU, bfloat16 runs on the reference, which is quick


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("precision", ["16-bit", "auto", "fp8"])
def test_a_plan_made_with_a_calls_keywords_is_the_calls_own(inputs, precision, compiled):
    torch._dynamo.reset()
    make = torch.compile(TEXT_FIRST.plan, fullgraph=True, backend="eager") if compiled else TEXT_FIRST.plan
    with mock.patch.object(planner, "make_plan", wraps=planner.make_plan) as make_plan:
        plan = make(*inputs, scale=0.2, precision=precision)
    assert make_plan.call_args.args[0].precision == precision
    outs = (attention(*inputs, scale=0.2, precision=precision, sparsity=given) for given in (plan, TEXT_FIRST))
    assert torch.equal(*outs)


@pytest.mark.parametrize("tokens", [TOKENS - 10, TOKENS + 10])
def test_a_served_plan_is_refused_at_another_length(inputs, tokens):
    plan = TEXT_LAST.plan(*inputs).serving(TEXT_FIRST, TOKENS, TOKENS)
    attention(*inputs, sparsity=plan)
    with pytest.raises(ValueError, match="Make a plan for each latent"):
        attention(*(x.bfloat16() for x in qkv(tokens)), sparsity=plan)


def test_a_served_plan_protects_the_new_spans_under_torch_compile(inputs):
    plan = TEXT_FIRST.plan(*inputs).serving(TEXT_LAST, TOKENS, TOKENS)
    torch._dynamo.reset()
    out = torch.compile(lambda *qkv: attention(*qkv, sparsity=plan), backend="eager", fullgraph=True)(*inputs)
    torch.testing.assert_close(out[:, :, -30:], attention(*inputs)[:, :, -30:], atol=0.01, rtol=0.02)


def test_a_method_that_keeps_the_given_order_takes_none_from_a_plan(inputs):
    sla = Sparsity("sla", protected=TEXT_FIRST.protected)
    plan = TEXT_FIRST.plan(*inputs).serving(sla, TOKENS, TOKENS)
    assert torch.equal(attention(*inputs, sparsity=plan), attention(*inputs, sparsity=sla))


def test_a_moved_plan_is_waited_for_so_that_it_can_be_saved_at_once(inputs):
    plan = TEXT_FIRST.plan(*inputs)
    with mock.patch.object(torch.Tensor, "to", autospec=True) as to:
        plan.to("cpu")
    assert [call.kwargs["non_blocking"] for call in to.call_args_list] == [False] * 3
