"""Heads that would flatter an audit, values that are not finite, and what `return_stats` gives."""

import math

import heads
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, MODES, PRECISIONS, TOLERANCE, error, exact, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import attend, planner
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.call import Call, make_call
from winnow_attention.kernels.spec.constants import LEAST_RISE
from winnow_attention.kernels.spec.sparsity import PRESETS

each_int8 = pytest.mark.parametrize("precision", ["int8", "int8-full"] if GPU else ["int8-full"])
SLOW_ON_THE_CPU = () if GPU else pytest.mark.exhaustive
MOST_ERROR = 0.26  # at balanced: its limit, and what an audit of a few rows can miss


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def judged(head, precision, plan=None):
    """The true error at the default settings, and the call's stats."""
    sparsity = plan or Sparsity(protected=[(0, head.prompt)])
    result = attend.run(make_call(*head[:3], precision=precision, sparsity=sparsity))
    return head.error_of(result.out), result.stats


@each_int8
def test_a_small_face_is_not_lost(full_speed, precision):
    assert judged(heads.small_face(), precision)[0] < 0.2


@each_int8
@pytest.mark.parametrize(
    ("make", "plain"), [(heads.offset_values, 0), (heads.loud_prompt, 1)], ids=["offset", "prompt"]
)
def test_values_that_sparsity_cannot_change_do_not_flatter_the_audit(full_speed, precision, make, plain):
    found, stats = judged(make(), precision)
    torch.manual_seed(0)
    assert found < MOST_ERROR
    torch.testing.assert_close(stats.density, judged(make(plain), precision)[1].density, rtol=0.05, atol=0)


@each_int8
def test_the_guard_adds_no_key_to_a_nearly_flat_head(full_speed, precision):
    assert judged(heads.nearly_flat(), precision)[1].guard_level == 0


@each_int8
@pytest.mark.parametrize("times", [pytest.param(30, marks=SLOW_ON_THE_CPU), 300])
def test_a_loud_query_does_not_spoil_its_neighbours(full_speed, precision, times):
    assert judged(heads.loud_queries(times), precision)[0] < MOST_ERROR


@each_int8
@pytest.mark.parametrize("count", [60, 200])  # fewer than the exact rows, and more
def test_a_few_sharp_rows_do_not_slip_past_the_audit(full_speed, precision, count):
    assert judged(heads.few_sharp_rows(count), precision)[0] < MOST_ERROR


@each_int8
def test_the_audit_sees_queries_that_have_left_their_plan_in_every_second_column(full_speed, precision):
    earlier, later = heads.odd_columns()
    plan = planner.make_plan(make_call(*earlier[:3], precision=precision, sparsity=Sparsity()))
    found, stats = judged(later, precision, plan)
    assert found < MOST_ERROR and stats.guard_level > 0


@settings(max_examples=12 if GPU else 6)
@given(
    precision=st.sampled_from(MODES),
    method=st.sampled_from(["clustered", "sla"]),
    size=st.sampled_from([4, 30, 120]),
    seed=st.integers(0, 99),
)
def test_a_constant_added_to_v_changes_no_key_and_hardly_the_audit(full_speed, precision, method, size, seed):
    q, k, v = qkv(900, heads=4, dim=128, seed=seed)
    q, v = q * torch.tensor([0.2, 0.5, 0.7, 1], device=DEVICE).half()[:, None, None], (4 * v).round() / 4
    constant = (size * gaussian(128, seed=seed).clamp(-2, 2)).round()  # float16 holds each sum exactly
    sparsity = Sparsity(method, 0.3, 0)
    plan = natural_plan(sparsity, q, k) if sparsity.needs_plan else sparsity
    plain, shifted = (
        attention(q, k, x, precision=precision, sparsity=plan, return_stats=True)[1] for x in (v, v + constant)
    )
    assert torch.equal(plain.density, shifted.density) and plain.error.max() > 0.35
    torch.testing.assert_close(shifted.error, plain.error, rtol=0.25, atol=0)  # the output's rounding hides a little


def test_the_audit_reads_what_the_main_loop_wrote(monkeypatch):
    q, k, v = qkv(1500, device="cpu")
    real = reference.attend

    def miscompiled(operands, outputs, this_round=0):
        real(operands, outputs, this_round)
        if outputs.out is not None:
            outputs.out[:, 1] *= 1.5

    monkeypatch.setattr(reference, "attend", miscompiled)
    stats = attend.run(Call(q, k, v, sparsity=Sparsity(density=1, error_limit=0))).stats
    assert stats.error[0, 0] < 0.01 and stats.error[0, 1] > 0.4


FAULTS = {  # the tensor, and its value in one channel of one token
    "inf in v": (2, math.inf),
    "NaN in v": (2, math.nan),
    "NaN in q": (0, math.nan),
    "inf in q": (0, -math.inf),
    "NaN in k": (1, math.nan),
    "inf in k": (1, math.inf),
}


def check_faults(precision, method, faults):
    """Each head has one of the faults, and the last has none."""
    inputs = qkv(140, 450, heads=len(faults) + 1, dim=128 if GPU else 32)
    clean = exact(*inputs)
    for head, (which, value) in enumerate(FAULTS[name] for name in faults):
        inputs[which][0, head, 130, 3] = value
    sparsity = method and Sparsity(method, 0.5, 0.02)
    if method == "clustered" and len(faults) < len(FAULTS):  # the interpreter is slow to plan
        sparsity = natural_plan(sparsity, *inputs[:2])
    out = attention(*inputs, precision=precision, sparsity=sparsity, strict=True)
    due = F.scaled_dot_product_attention(*(x.float().cpu() for x in inputs)).isfinite().to(DEVICE)
    assert torch.equal(out.isfinite(), due)
    assert error(out.where(due, 0), clean.where(due, 0)) < 0.1 + TOLERANCE[precision]


@pytest.mark.parametrize("precision", MODES)
@pytest.mark.parametrize("method", [None, "clustered", "sla"])
def test_the_output_is_not_finite_exactly_where_pytorchs_is_not(full_speed, precision, method):
    check_faults(precision, method, list(FAULTS))


@pytest.mark.skipif(GPU, reason="the test above runs the kernels")
@pytest.mark.parametrize(
    ("precision", "method"),
    [
        *((mode, None) for mode in MODES),
        ("int8-full", "clustered"),
        *(pytest.param(mode, "clustered", marks=pytest.mark.exhaustive) for mode in PRECISIONS),
    ],
)
def test_the_kernels_too_are_not_finite_exactly_where_pytorch_is_not(kernels, precision, method):
    check_faults(precision, method, ["inf in v", "NaN in q", "inf in k"] if method else list(FAULTS))


def test_queries_that_are_not_finite_hardly_change_the_audit_or_the_guard(full_speed):
    q, k, v = qkv(1500, dim=128)
    q[:, 0] /= 4
    limits = (0, 0.3)
    clean = [attention(q, k, v, sparsity=Sparsity(error_limit=x), return_stats=True)[1] for x in limits]
    q[:, :, ::7, 5] = math.nan
    fixed, guarded = (attention(q, k, v, sparsity=Sparsity(error_limit=x), return_stats=True)[1] for x in limits)
    torch.testing.assert_close(fixed.error, clean[0].error, rtol=0.1, atol=0)
    torch.testing.assert_close(guarded.density, clean[1].density, rtol=LEAST_RISE - 1, atol=0)  # one try more or less
    assert guarded.error.isfinite().all() and guarded.density[0, 0] < 0.3


@pytest.mark.parametrize("sparsity", [None, Sparsity("sla", 0.5), Sparsity(density=0.5, error_limit=0)], ids=str)
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_return_stats_gives_each_heads_density_and_error(full_speed, precision, sparsity):
    q, k, v = qkv(1024, batch=2, heads=4, kv_heads=2, dim=128)
    out, lse, stats = attention(q, k, v + 3, precision=precision, sparsity=sparsity, return_lse=True, return_stats=True)
    due, centre = exact(q, k, v + 3), (v + 3).double().mean(2, keepdim=True).repeat_interleave(2, 1)
    true = ((out - due).square().sum((2, 3)) - (due.half() - due).square().sum((2, 3))).sqrt() / (due - centre).norm(
        dim=(2, 3)
    )
    slack = 0.1 if sparsity and sparsity.needs_plan else 0  # single keys are chosen by a sampled threshold
    assert lse.shape == (2, 4, 1024) and stats.density.shape == (2, 4)
    assert ((stats.density / (1 if sparsity is None else 0.5) - 1).abs() <= slack).all()
    torch.testing.assert_close(stats.error, true.float(), rtol=0.15, atol=0)


def test_presets_are_the_nodes_and_take_other_fields():
    assert {name: (Sparsity.preset(name).density, Sparsity.preset(name).limit) for name in PRESETS} == PRESETS
    assert Sparsity.preset("high", density=0.3, protected=[(0, 7)]) == Sparsity(
        "clustered", 0.3, PRESETS["high"][1], protected=[(0, 7)]
    )
    assert Sparsity.preset("draft", method="sla").limit == 0
    with pytest.raises(ValueError, match="Choose one of: balanced, draft, high"):
        Sparsity.preset("best")
