"""The bench's instruments, tried on candidates whose error, memory and faults are known."""

import itertools
import math

import pytest
import torch

from winnow_attention.cli.bench import inputs
from winnow_attention.cli.bench.call_options import CallOptions
from winnow_attention.cli.bench.candidates import CANDIDATES, Candidate
from winnow_attention.cli.bench.measure import Row, measure
from winnow_attention.demo import model

CPU = torch.device("cpu")
SDPA = CANDIDATES["sdpa"]
sdpa = SDPA.start(CallOptions())


def candidate(attend, **fields):
    return Candidate("trial", "Trial", lambda options: attend, **fields)


def measure_calls(candidates, tensors, rounds, **options):
    return measure(candidates, tensors, CallOptions(**options), rounds)


def qkv(device="cpu"):
    return torch.randn(3, 2, 600, 2, 16, generator=torch.Generator().manual_seed(0)).to(device).unbind()


def test_error_is_relative_to_float32_attention():
    exact, scaled = measure_calls([SDPA, candidate(lambda *x: 1.25 * sdpa(*x))], qkv(), rounds=1)
    assert exact.error < 1e-5
    assert scaled.error == pytest.approx(0.25, rel=1e-4)


def test_neither_a_constant_in_v_nor_exact_protected_rows_lower_the_detail_error():
    q, k, v = qkv()

    def loses_detail(q, k, v):
        out = sdpa(q, k, v)
        out[:, 300:] = out[:, 300:].lerp(v[:, 300:].mean(1, keepdim=True), 0.5)
        return out

    (row,) = measure_calls([candidate(loses_detail)], (q, k, v + 100), rounds=1, protected=((0, 300),))
    assert row.error < 0.001
    assert row.detail_error == pytest.approx(0.5, rel=0.01)


@pytest.mark.gpu
def test_memory_counts_scratch_but_not_inputs_or_output():
    def with_scratch(q, k, v):
        scratch = q.repeat(3, 1, 1, 1)
        return scratch[:2].clone()

    (row,) = measure_calls([candidate(with_scratch)], qkv("cuda"), rounds=1)
    assert row.extra_memory == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(RuntimeError("no\nkernel"), "RuntimeError: no kernel"), (torch.OutOfMemoryError(), "out of memory")],
)
@pytest.mark.parametrize("good_calls", [0, 3])
def test_a_failing_candidate_gets_a_reason_and_no_figures_and_the_others_go_on(fault, reason, good_calls):
    allowance = iter(range(good_calls))

    def fail(q, k, v):
        if next(allowance, None) is None:
            raise fault
        return sdpa(q, k, v)

    failed, other = measure_calls([candidate(fail), SDPA], qkv(), rounds=1)
    assert failed == Row("trial", failure=reason)
    assert other.milliseconds > 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_a_failure(value):
    def spoiled(q, k, v):
        out = sdpa(q, k, v)
        out[1, 7, 1, 3] = value
        return out

    assert "not finite" in measure_calls([candidate(spoiled)], qkv(), rounds=1)[0].failure


def test_a_rival_that_overwrites_k_gets_its_own():
    q, k, v = qkv()
    (row,) = measure_calls([candidate(lambda q, k, v: sdpa(q, k.add_(1), v), overwrites_k=True)], (q, k, v), rounds=1)
    assert row.failure is None
    assert torch.equal(k, qkv()[1])


def test_candidates_take_turns_and_are_timed_over_whole_periods(monkeypatch):
    runs = []

    def counting(name, period):
        def start(options):
            runs.append(run := [name, 0])

            def attend(q, k, v):
                run[1] += 1
                return v

            return attend

        return Candidate(name, name, start, period)

    monkeypatch.setattr("winnow_attention.cli.bench.measure.MAX_REPEATS", 2)
    measure_calls([counting("a", 1), counting("b", 7)], qkv(), rounds=3)
    assert [name for name, _ in itertools.groupby(name for name, _ in runs)][-4:] == list("abab")  # ab, ba, ab
    assert {calls for name, calls in runs if name == "b"} == {1, 7}  # a single call gives the error


def test_a_preset_is_timed_over_a_run_in_which_the_first_of_four_calls_plans():
    preset = CANDIDATES["balanced"]
    attend, tensors = preset.start(CallOptions()), [x.bfloat16() for x in qkv()]
    for _ in range(preset.period):
        attend(*tensors)
    assert [call.planned for call in attend.run.record.entries] == [True, False, False, False]


def test_a_small_gpu_gets_fewer_heads_and_is_told():
    wan = inputs.parse_input("wan720")
    assert inputs.fit_memory(wan, 70 * 2**30) == wan
    cut = inputs.fit_memory(wan, 6 * 2**30)
    assert cut.shape == (1, 75600, 30, 128)
    assert "cut from 1x75600x40x128" in cut.note
    with pytest.raises(ValueError, match="fewer tokens"):
        inputs.fit_memory(wan, 2**27)


def test_the_reference_input_joins_the_layers_of_steps_6_10_14_and_18(monkeypatch):
    grid, calls = (2, 3, 4), []
    monkeypatch.setattr(inputs, "CPU_GRID", grid)
    model.sample(model.load_toy(CPU), grid, 0, 20, lambda *call: calls.append(call) or model.sdpa(*call))
    chosen = [calls[8 * step + layer] for step in (6, 10, 14, 18) for layer in range(8)][:28]

    tensors = inputs.make_tensors(inputs.Input("reference", inputs.Shape(1, 24, 56, 128)), CPU)
    for index, x in enumerate(tensors):
        assert torch.equal(x, torch.cat([call[index] for call in chosen], dim=2).bfloat16())
        assert x.is_contiguous()
