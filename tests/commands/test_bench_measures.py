"""The bench's instruments, tried on contenders whose error, memory and faults are known."""

import json
import math

import pytest
import torch

from winnow_attention.cli.bench import inputs, report
from winnow_attention.cli.bench.calls import measure_calls
from winnow_attention.cli.bench.contenders import CONTENDERS, Contender
from winnow_attention.cli.bench.results import CallRow, CallTable, ClipRow, ClipTable
from winnow_attention.cli.bench.targets import judge
from winnow_attention.demo import model

CPU = torch.device("cpu")
SDPA = CONTENDERS["sdpa"]
sdpa = SDPA.start()


def contender(attend, **fields):
    return Contender("trial", "Trial", lambda: attend, **fields)


def qkv(device="cpu"):
    return torch.randn(3, 2, 600, 2, 16, generator=torch.Generator().manual_seed(0)).to(device).unbind()


def test_error_is_relative_to_float32_attention():
    exact, scaled = measure_calls([SDPA, contender(lambda *x: 1.25 * sdpa(*x))], qkv(), rounds=1)
    assert exact.error < 1e-5
    assert scaled.error == pytest.approx(0.25, rel=1e-4)


@pytest.mark.gpu
def test_memory_counts_scratch_but_not_inputs_or_output():
    def with_scratch(q, k, v):
        scratch = q.repeat(3, 1, 1, 1)
        return scratch[:2].clone()

    (row,) = measure_calls([contender(with_scratch)], qkv("cuda"), rounds=1)
    assert row.extra_memory == pytest.approx(3, abs=0.02)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [(RuntimeError("no\nkernel"), "RuntimeError: no kernel"), (torch.OutOfMemoryError(), "out of memory")],
)
@pytest.mark.parametrize("good_calls", [0, 3])
def test_a_failing_contender_gets_a_reason_and_no_figures_and_the_others_go_on(fault, reason, good_calls):
    allowance = iter(range(good_calls))

    def fail(q, k, v):
        if next(allowance, None) is None:
            raise fault
        return sdpa(q, k, v)

    failed, other = measure_calls([contender(fail), SDPA], qkv(), rounds=1)
    assert failed == CallRow("trial", failure=reason)
    assert other.milliseconds > 0


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_one_value_that_is_not_finite_is_a_failure(value):
    def spoiled(q, k, v):
        out = sdpa(q, k, v)
        out[1, 7, 1, 3] = value
        return out

    assert "not finite" in measure_calls([contender(spoiled)], qkv(), rounds=1)[0].failure


def test_a_rival_that_overwrites_k_gets_its_own():
    q, k, v = qkv()
    (row,) = measure_calls([contender(lambda q, k, v: sdpa(q, k.add_(1), v), overwrites_k=True)], (q, k, v), rounds=1)
    assert row.failure is None
    assert torch.equal(k, qkv()[1])


def test_contenders_take_turns_and_are_timed_over_whole_periods():
    runs = []

    def counting(name, period):
        def start():
            runs.append([name, 0])

            def attend(q, k, v):
                runs[-1][1] += 1
                return v

            return attend

        return Contender(name, name, start, period)

    measure_calls([counting("a", 1), counting("b", 7)], qkv(), rounds=3)
    assert "".join(name for name, _ in runs[-6:]) == "abbaab"
    assert {calls % 7 for name, calls in runs[-6:] if name == "b"} == {0}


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


@pytest.fixture
def tables():
    reference = [
        CallRow("sdpa", 50.0, 0.002, 0.0),
        CallRow("16-bit", 62.5, 0.003, 0.0),
        CallRow("int8", 40.0, 0.03, 1.0),
        CallRow("fp8", failure="no FP8"),
        CallRow("sla", 7.0, 0.3, 1.6),
        CallRow("balanced", 9.0, 0.07, 1.2),
        CallRow("balanced-replan", 18.0, 0.07, 1.7),
        CallRow("core", 20.0, 0.2, 3.0),
        CallRow("kitchen-top10", 10.0, 0.3, 3.0),
        CallRow("kitchen-int8", 30.0, 0.01, 3.0),
    ]
    clips = [ClipRow("sdpa", math.inf, 9.0), ClipRow("sla", 26.5, 3.0), ClipRow("kitchen-top10", 26.75, 4.0)]
    clips += [
        ClipRow("balanced", 35.5, 3.0, psnr_by_seed=[35.0, 36.0]),
        ClipRow("balanced", 39.0, 2.0, early_limit=0.05),
    ]
    return [
        CallTable("reference", (1, 32760, 56, 128), None, "bf16", reference),
        CallTable("h3", (1, 32768, 56, 128), None, "bf16", [CallRow("sdpa", 9.0, 0.002), CallRow("int8", 1.0, 0.017)]),
        CallTable("h3", (1, 32768, 56, 128), None, "fp16", [CallRow("sdpa", 9.0, 0.002), CallRow("int8", 1.0, 0.025)]),
        ClipTable((21, 30, 52), 20, 4, 4, "bf16", clips),
        ClipTable((21, 30, 52), 6, 1, 4, "bf16", [ClipRow("sla", 40.0, 1.0)]),
        ClipTable((21, 30, 52), 20, 8, 4, "bf16", [ClipRow("balanced", 41.0, 1.0)]),
        ClipTable((21, 30, 52), 20, 4, 4, "bf16", [ClipRow("balanced", 42.0, 1.0)], split=10),
    ]


def test_each_target_is_judged_on_its_own_input_and_dtype_and_only_if_measured(tables):
    assert [(verdict.code, verdict.dtype, verdict.value, verdict.met) for verdict in judge(tables, proxy=False)] == [
        ("T1", "bf16", 0.7, False),
        ("T1", "bf16", -0.25, True),
        ("T2", "bf16", 0.45, True),
        ("T2", "bf16", 35.5, False),
        ("T3", "bf16", 0.9, False),
        ("T5", "bf16", 1.25, True),
        ("T5", "bf16", 0.017, True),
        ("T6", "bf16", 0.8, False),
        ("T6", "bf16", 1.5, True),
        ("T8", "bf16", 1.7, False),
        ("T5", "fp16", 0.025, False),
    ]
    under_proxy = [(verdict.code, verdict.value, verdict.met) for verdict in judge(tables, proxy=True)]
    assert under_proxy == [("T7", 0.75, False), ("T7", 0.7, True), ("T7", 0.45, True)]


def test_the_report_gives_figures_reasons_and_verdicts_in_words(tables):
    verdicts = judge(tables, proxy=False)
    text = " ".join(" ".join([*map(report.table_text, tables), report.verdicts_text(verdicts)]).split())
    assert "| Winnow dense int8 | 40.000 | 1.25x | 0.0300 | 1.00 |" in text
    assert "| Winnow balanced | 35.5 | 3.0 | 35.0 36.0 |" in text
    assert "10+10 steps with the first 4 dense" in text
    assert "Winnow dense fp8 has no result: no FP8" in text
    assert "Winnow sla 10%: time over that of comfy-kitchen top 10% | bf16 | 0.7 | at most 0.6 | not met |" in text

    results = json.loads(report.as_json(report.describe_machine(CPU, proxy=False), tables, verdicts))
    assert [row["psnr"] for row in results["clips"][0]["rows"]] == [None, 26.5, 26.75, 35.5, 39.0]
