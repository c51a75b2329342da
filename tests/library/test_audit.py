"""Heads that would flatter an audit, values that are not finite, and what `return_stats` gives."""

import math

import heads
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, GPU, MODES, TOLERANCE, error, exact, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels import reference
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.call import Call
from winnow_attention.kernels.spec.sparsity import PRESETS

each_int8 = pytest.mark.parametrize("precision", ["int8", "int8-full"] if GPU else ["int8-full"])


def judged(make, precision, **options):
    """The true error of what varies on the head's own rows, and the call's stats."""
    torch.manual_seed(0)
    head = make(**options)
    q, k, v, rows = (x.to(DEVICE) for x in head[:4])
    result = attend.run(Call(q, k, v, precision=precision, sparsity=Sparsity(protected=head.protected)))
    centre = v[:, :, head.protected[0][1] if head.protected else 0 :].double().mean(2, keepdim=True)
    return error(result.out[:, :, rows] - centre, exact(q[:, :, rows], k, v) - centre), result.stats


@each_int8
def test_a_small_face_is_not_lost(full_speed, precision):
    assert judged(heads.small_face, precision)[0] < 0.2


@each_int8
@pytest.mark.parametrize(
    ("make", "plain"),
    [(heads.offset_values, {"offset": 0}), (heads.loud_prompt, {"size": 1})],
    ids=["offset", "prompt"],
)
def test_values_that_sparsity_cannot_change_do_not_flatter_the_audit(full_speed, precision, make, plain):
    (found, stats), (_, plain_stats) = judged(make, precision), judged(make, precision, **plain)
    assert found < 0.26 and stats.density == plain_stats.density


@each_int8
def test_the_guard_adds_no_block_to_a_nearly_flat_head(full_speed, precision):
    assert judged(heads.nearly_flat, precision)[1].guard_level == 0


@settings(max_examples=12 if GPU else 6)
@given(
    precision=st.sampled_from(MODES),
    method=st.sampled_from(["clustered", "sla"]),
    size=st.sampled_from([4, 30, 120]),
    seed=st.integers(0, 99),
)
def test_no_constant_added_to_v_changes_a_density(full_speed, precision, method, size, seed):
    q, k, v = qkv(900, heads=4, dim=128, seed=seed)
    q, v = q * torch.tensor([0.2, 0.5, 0.7, 1], device=DEVICE).half()[:, None, None], (4 * v).round() / 4
    constant = (size * gaussian(128, seed=seed).clamp(-2, 2)).round()  # float16 holds each sum exactly
    plain, shifted = (
        attention(q, k, x, precision=precision, sparsity=Sparsity(method, 0.3, 0.35), return_stats=True)[1]
        for x in (v, v + constant)
    )
    assert torch.equal(plain.density, shifted.density) and plain.density.max() > 0.4


def test_the_audit_reads_what_the_main_loop_wrote(monkeypatch):
    q, k, v = qkv(1500, device="cpu")
    real = reference.attend

    def miscompiled(operands, out, return_lse):
        aux = real(operands, out, return_lse)
        out[:, 1] *= 1.5
        return aux

    monkeypatch.setattr(reference, "attend", miscompiled)
    stats = attend.run(Call(q, k, v, sparsity=Sparsity(density=1))).stats
    assert stats.expected_error.max() < 0.01 and stats.error[0, 0] < 0.01 and stats.error[0, 1] > 0.4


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
@pytest.mark.parametrize(("precision", "method"), [*((mode, None) for mode in MODES), ("int8-full", "clustered")])
def test_the_kernels_too_are_not_finite_exactly_where_pytorch_is_not(kernels, precision, method):
    check_faults(precision, method, ["inf in v", "NaN in q", "inf in k"] if method else list(FAULTS))


def test_one_query_that_is_not_finite_changes_no_density(full_speed):
    q, k, v = qkv(1500, dim=128)
    q[:, 0] /= 4
    clean = attention(q, k, v, sparsity=Sparsity(error_limit=0.3), return_stats=True)[1]
    q[:, :, ::7, 5] = math.nan
    stats = attention(q, k, v, sparsity=Sparsity(error_limit=0.3), return_stats=True)[1]
    assert torch.equal(stats.density, clean.density) and stats.error.isfinite().all() and stats.density[0, 0] < 0.3


@pytest.mark.parametrize("sparsity", [None, Sparsity("sla", 0.5), Sparsity(density=0.5, error_limit=0)], ids=str)
@pytest.mark.parametrize("precision", ["int8", "fp8"])
def test_return_stats_gives_each_heads_density_and_error(full_speed, precision, sparsity):
    q, k, v = qkv(1024, batch=2, heads=4, kv_heads=2, dim=128)
    out, lse, stats = attention(q, k, v + 3, precision=precision, sparsity=sparsity, return_lse=True, return_stats=True)
    due, centre = exact(q, k, v + 3), (v + 3).double().mean(2, keepdim=True).repeat_interleave(2, 1)
    true = ((out - due).square().sum((2, 3)) - (due.half() - due).square().sum((2, 3))).sqrt() / (due - centre).norm(
        dim=(2, 3)
    )
    assert lse.shape == (2, 4, 1024) and stats.density.tolist() == [[1 if sparsity is None else 0.5] * 4] * 2
    torch.testing.assert_close(stats.error, true.float(), rtol=0.15, atol=0)


def test_presets_are_the_nodes_and_take_other_fields():
    assert {name: (Sparsity.preset(name).density, Sparsity.preset(name).limit) for name in PRESETS} == PRESETS
    assert Sparsity.preset("high", density=0.3, protected=[(0, 7)]) == Sparsity(
        "clustered", 0.3, 0.08, protected=[(0, 7)]
    )
    assert Sparsity.preset("draft", method="sla").limit == 0
    with pytest.raises(ValueError, match="Choose one of: balanced, draft, high"):
        Sparsity.preset("best")
