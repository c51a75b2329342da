"""The first call of each kind is preceded by a comparison with PyTorch, and a wrong precision gives way to a safer."""

import errno
import math
import time
import warnings

import pytest
import torch
from numerics import DEVICE, DTYPES, GPU, TOLERANCE, error, exact, qkv

from winnow_attention import (
    Sparsity,
    attention,
    block_sparse_attention,
    quantize_fp8,
    sink_attention,
    unsupported_reason,
)
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.pipeline import attend, first_use, retry
from winnow_attention.kernels.spec.call import USUAL, Call
from winnow_attention.kernels.spec.precision import MODES
from winnow_attention.kernels.spec.sparsity import METHODS

PRECISIONS = [name for name in MODES if name != "auto"]
pytestmark = pytest.mark.filterwarnings("error:Winnow")


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setattr(first_use, "DEVICE_TYPES", (DEVICE,))


@pytest.fixture
def spoil(monkeypatch):
    """Applies `damage` to the result of every call in these precisions. Gives each call's precision and length."""

    def apply(*precisions, damage=lambda result: result.out.mul_(1.3)):
        ran, run = [], attend.run

        def spoiled(call, *execution):
            result = run(call, *execution)
            if not call.q.is_meta:
                ran.append((call.mode.name, call.q.shape[2]))
                if call.mode.name in precisions:
                    damage(result)
            return result

        monkeypatch.setattr(attend, "run", spoiled)
        return ran

    return apply


def assert_well_within_limits(count):
    made = list(first_use.comparisons.values())
    assert len(made) == count and [one for one in made if not one.error < first_use.LIMITS[one.precision] / 2] == []


@pytest.mark.parametrize("precision", PRECISIONS)
def test_right_kernels_pass_with_room_to_spare_at_any_head_dim(full_speed, precision):
    cases = [(dim, dtype) for dim in (1, 40, 128, 256) for dtype in (torch.float16, torch.bfloat16)]
    cases = cases if GPU else [cases[0], cases[3], cases[7]]
    for dim, dtype in cases:
        attention(*qkv(9, dim=dim, dtype=dtype), precision=precision, strict=True)
    assert_well_within_limits(len(cases))


@pytest.mark.parametrize("precision", PRECISIONS if GPU else ["int8-full"])
def test_right_kernels_pass_with_each_option_and_method(full_speed, precision):
    q, k, v = qkv(70, dim=128, dtype=DTYPES[-1])
    options = [{"causal": True}, {"mask": k[0, 0, :, 0]}, {"return_lse": True}]
    options += [{"sparsity": Sparsity(method, protected=[(3, 9)], grid=(1, 7, 10))} for method in METHODS]
    for option in options:
        attention(q, k, v, precision=precision, strict=True, **option)
    block_sparse_attention(q, k, v, torch.zeros(1, 2, 1, 1, dtype=torch.int32), precision=precision)
    assert_well_within_limits(len(options) + 1)


def test_right_kernels_pass_with_a_prefix_and_with_given_scales(full_speed):
    q, k, v = qkv(70)
    for normalize in (True, False):
        sink_attention(q, k, v, prefix=(k, v), bias=2.0, causal=True, normalize=normalize)
    attention(quantize_fp8(q), quantize_fp8(k, "head"), v, strict=True)
    assert_well_within_limits(3)


@pytest.mark.gpu
@pytest.mark.parametrize("precision", PRECISIONS)
def test_right_kernels_pass_on_the_geforce_proxy(kernels, precision):
    with ladder.geforce_proxy():
        for sparsity in (None, Sparsity()):
            attention(*qkv(300, dim=128), precision=precision, sparsity=sparsity, strict=True)
    assert_well_within_limits(2)


@pytest.mark.skipif(GPU, reason="the other tests run the compiled kernels")
def test_the_interpreted_kernels_pass(kernels, monkeypatch):
    monkeypatch.setattr(first_use, "TOKENS", 150)
    attention(*qkv(9), precision="int8", strict=True)
    assert_well_within_limits(1)
    assert len(kernels) == 3


@pytest.mark.exhaustive
@pytest.mark.skipif(GPU, reason="the other tests run the compiled kernels")
@pytest.mark.parametrize(("precision", "dim"), [("16-bit", 128), ("int8-full", 40)])
def test_the_interpreted_clustered_kernels_pass(jit, precision, dim):
    attention(*qkv(9, dim=dim), precision=precision, sparsity=Sparsity(), strict=True)
    assert_well_within_limits(1)


def test_a_fault_that_shows_only_when_keys_are_skipped_is_seen(monkeypatch):
    """With every key kept there is no tail, so the comparison with dense attention passes."""
    run = attend.run

    def spoiled(call, execution=USUAL):
        result = run(call, execution)
        if call.precision == "int8" and call.sparsity.density < 1 and not execution.reference:
            result.out.mul_(2)
        return result

    monkeypatch.setattr(attend, "run", spoiled)
    with pytest.warns(RuntimeWarning, match="so 16-bit ran"):
        attention(*qkv(9, dim=128), precision="int8", sparsity=Sparsity())


@pytest.mark.parametrize("value", [math.nan, math.inf, 6e4, 0.0])
def test_a_hard_first_input_raises_no_alarm_and_hides_no_fault(spoil, value):
    spoil("fp8")
    q, k, v = (x.fill_(value) for x in qkv(70))
    hidden = torch.zeros(70, dtype=torch.bool, device=DEVICE)
    attention(q, k, v, precision="int8", mask=hidden, scale=1e4, strict=True)
    with pytest.warns(RuntimeWarning, match="fp8 gives wrong results"):
        attention(q, k, v, precision="fp8", mask=hidden)


@pytest.mark.parametrize(
    ("wrong", "used"),
    [
        (["fp8"], "int8"),
        (["fp8-qk"], "int8"),
        (["int8"], "16-bit"),
        (["fp8", "int8"], "16-bit"),
        (["int8-full"], "int8"),
    ],
)
def test_a_wrong_precision_gives_way_says_so_once_and_is_compared_once(spoil, wrong, used):
    (q, k, v), sparsity = qkv(200), Sparsity("sla", 0.5) if wrong == ["int8-full"] else None
    expected, ran = attend.run(Call(q, k, v, precision=used, sparsity=sparsity)).out, spoil(*wrong)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(attention(q, k, v, precision=wrong[0], sparsity=sparsity), expected)
    assert [f"{wrong[0]} gives wrong results on this GPU, so {used} ran" in str(one.message) for one in said] == [True]
    compared = [(precision, first_use.TOKENS) for precision in (*wrong, used) for _ in range(2)]
    assert ran == compared + [(used, 200)] * 3


@pytest.mark.parametrize(
    "damage",
    [
        lambda result: result.out[0, 1, -1, -1].fill_(math.nan),
        lambda result: result.out[:, 0].copy_(result.out[:, 0].flip(2)),
        lambda result: result.out[:, 1].clamp_(max=6),
        lambda result: result.lse.add_(0.2),
    ],
    ids=["one NaN", "channels swapped", "a sum saturates", "the LSE is off"],
)
def test_each_kind_of_fault_is_seen(spoil, damage):
    spoil("int8", damage=damage)
    with pytest.warns(RuntimeWarning, match="so 16-bit ran"):
        attention(*qkv(9), precision="int8", return_lse=True)


def test_auto_is_checked_as_the_mode_that_it_stands_for(spoil):
    spoil("int8-full")
    with ladder.geforce_proxy(), pytest.warns(RuntimeWarning, match="int8-full gives wrong results .* so int8 ran"):
        attention(*qkv(9), precision="auto")


def test_given_fp8_values_are_widened_for_the_safer_precision(spoil):
    spoil("fp8-qk")
    q, k, v = qkv(200)
    q, k = quantize_fp8(3 * q), quantize_fp8(k / 3)
    with pytest.warns(RuntimeWarning, match="fp8-qk gives wrong results on this GPU, so int8 ran"):
        assert error(attention(q, k, v), exact(q.dequantize(), k.dequantize(), v)) < TOLERANCE["int8"]


def test_when_every_precision_is_wrong_pytorch_runs_the_call(spoil):
    ran, (q, k, v) = spoil(*MODES), qkv(200)
    with pytest.warns(RuntimeWarning, match="dense in PyTorch: fp8 gives wrong results on this GPU, and no safer"):
        assert error(attention(q, k, v, precision="fp8"), exact(q, k, v)) < TOLERANCE["16-bit"]
    retry.forget_passing_failures()
    assert "wrong results" in unsupported_reason(q, k, v, precision="fp8")
    assert [length for _, length in ran] == [first_use.TOKENS] * 2 * 3


def test_the_comparison_leaves_the_random_generator_alone():
    inputs, before = qkv(9), torch.get_rng_state()
    attention(*inputs, strict=True)
    assert first_use.comparisons and torch.equal(torch.get_rng_state(), before)


def fail_once(monkeypatch, failure):
    failures, run = [failure], attend.run

    def failing(call, *execution):
        if failures:
            raise failures.pop()
        return run(call, *execution)

    monkeypatch.setattr(attend, "run", failing)


@pytest.mark.parametrize("later", ["the next prompt", "ten minutes"])
@pytest.mark.parametrize(
    ("failure", "passes"), [(OSError(errno.ENOSPC, "full"), True), (ladder.NoConfigFits("no tile fits"), False)]
)
def test_only_a_passing_failure_is_tried_again(monkeypatch, failure, passes, later):
    fail_once(monkeypatch, failure)
    q, k, v = qkv(9)
    with pytest.warns(RuntimeWarning, match="the kernels failed"):
        attention(q, k, v)
    assert unsupported_reason(q, k, v) and not first_use.comparisons
    if later == "the next prompt":
        retry.forget_passing_failures()
    else:
        monkeypatch.setattr(time, "monotonic", lambda now=time.monotonic: now() + retry.RETRY_AFTER)
    assert (unsupported_reason(q, k, v) is None) == passes
    attention(q, k, v, strict=passes)
    assert bool(first_use.comparisons) == passes


def test_without_retries_pytorchs_own_out_of_memory_error_is_raised_and_not_remembered(monkeypatch):
    fail_once(monkeypatch, torch.OutOfMemoryError("as it came"))
    call, recovery = Call(*qkv(9)), retry.Recovery(make_room=pytest.fail, retry_out_of_memory=False)
    with pytest.raises(torch.OutOfMemoryError, match="as it came"):
        recovery.run_with_retry(attend.run, call)
    assert recovery.run_with_retry(attend.run, call).out.isfinite().all()


@pytest.mark.parametrize("cause", ["float32", "gradients", "gradients under torch.compile"])
def test_a_sparse_call_that_runs_dense_warns_once_and_a_dense_one_never(cause):
    q, k, v = qkv(70, dtype=torch.float32 if cause == "float32" else torch.float16)
    q.requires_grad_(cause != "float32")
    attend_to = torch.compile(attention, backend="eager", fullgraph=True) if "compile" in cause else attention
    attend_to(q, k, v)
    with pytest.warns(RuntimeWarning, match=f"dense in PyTorch: .*{cause.split()[0]}"):
        attend_to(q, k, v, sparsity=Sparsity())
    attend_to(q, k, v, sparsity=Sparsity("sla"))


def test_a_run_plans_after_the_comparison_and_in_16_bit_nothing_is_quantised(monkeypatch):
    from winnow_attention import SamplingRun
    from winnow_attention.kernels import reference
    from winnow_attention.kernels.pipeline import planner

    packed, compared, pack, make_plan = [], [], reference.pack, planner.make_plan
    monkeypatch.setattr(first_use, "DEVICE_TYPES", ("cpu",))
    monkeypatch.setattr(reference, "pack", lambda *args: packed.append(args[4].k_dtype) or pack(*args))
    monkeypatch.setattr(
        planner, "make_plan", lambda *args: compared.append(len(first_use.comparisons)) or make_plan(*args)
    )
    q, k, v = qkv(900, device="cpu")
    with SamplingRun(steps=1, layers=1, precision="16-bit", min_tokens=0) as run:
        run.begin_forward(0, v)
        run.attention(q, k, v, layer=0)
    assert compared[-1] == 1 and set(packed) == {q.dtype}
