"""`winnow bench --targets` and `--wan`. Targets are judged on given figures: nothing here asserts a time."""

import json

import pytest
import torch
from test_bench import bench, options

from winnow_attention.cli.bench import children, inputs, long_input, plan_memory, report, stages, suite
from winnow_attention.cli.bench.results import (
    CallRow,
    CallTable,
    Failure,
    FirstRunTable,
    NewLength,
    PlanMemoryTable,
    WanRow,
)
from winnow_attention.cli.bench.targets import PARTS, TARGETS, judge_all
from winnow_attention.cli.host import start_comfyui
from winnow_attention.cli.main import main
from winnow_attention.sampling import plan_cache
from winnow_attention.sampling.record import CallRecord, Route, RunRecord

CPU, ON_GPU = torch.device("cpu"), torch.cuda.is_available()


def judged(code, *tables, parts=PARTS):
    return [verdict for verdict in judge_all(tables, ["bf16"], parts, on_gpu=True) if verdict.code == code]


def outcomes(code, *tables):
    return [(verdict.value, verdict.met) for verdict in judged(code, *tables)]


def calls(name, *rows, tokens=100, heads=50, proxy=False):
    return CallTable(name, (1, tokens, heads, 128), None, "bf16", list(rows), proxy)


@pytest.mark.parametrize(("memory", "megabytes", "met"), [(1.5, 512, True), (1.6, 513, False)])
def test_t8_limits_our_scratch_and_the_kept_plans(memory, megabytes, met):
    reference = calls("reference", CallRow("sla", 1, 0, memory), CallRow("int8", 1, 0, 1), CallRow("core", 1, 0, 3))
    kept = PlanMemoryTable(80, 40, 75600, 2000, megabytes)
    assert outcomes("T8", reference, kept) == [(memory, met), (megabytes, met)]


@pytest.mark.parametrize(("time", "memory", "met"), [(20, 1.5, True), (25, 1.6, False)])
def test_t9_compares_time_for_a_unit_of_dense_work(time, memory, met):
    names = ("balanced", "sla", "int8")
    reference = calls("reference", *(CallRow(name, 2, 0, 1) for name in names))
    long = calls("long", *(CallRow(name, time, 0.5, memory) for name in names), tokens=1000, heads=5)
    assert outcomes("T9", reference, long) == [(time / 20, met)] * 3 + [(memory, met)]
    assert judged("T5", reference, long)[1].value is None  # the long input is not Gaussian


@pytest.mark.parametrize(("first", "compiled", "met"), [(31, 0, True), (33, 1, False)])
def test_t11_counts_what_the_first_call_adds_and_any_later_compile(first, compiled, met):
    table = FirstRunTable((1, 9, 2, 128), "bf16", first, 2, 20, [NewLength(5, 0), NewLength(7, compiled)])
    assert outcomes("T11", table) == [(first - 2, met), (compiled, met)]


def test_t7_reads_the_proxys_tables_and_no_other_target_does():
    plain = calls("reference", CallRow("sla", 5), CallRow("kitchen-top10", 10))
    proxied = calls("reference", CallRow("sla", 9), CallRow("kitchen-top10", 10), proxy=True)
    assert outcomes("T1", plain, proxied)[0] == (0.5, True)
    assert outcomes("T7", plain, proxied)[1] == (0.9, False)


def test_a_target_without_figures_is_listed_with_the_reason_and_not_met():
    reference = calls("reference", CallRow("sdpa", 1), CallRow("fp8", failure="no FP8"))
    verdicts = judge_all([reference, Failure("long", "out of memory")], ["bf16"], PARTS[:-1], on_gpu=True)
    assert len(verdicts) == len(TARGETS)
    assert not any(verdict.met for verdict in verdicts)
    text = report.verdicts_text(verdicts)
    assert "in T4, T8: Winnow dense fp8 has no result: no FP8" in text
    assert "in T9: out of memory" in text
    assert "in T10: --part leaves out overhead" in text


def test_a_part_that_fails_costs_only_itself(monkeypatch):
    monkeypatch.setattr(suite, "make_long_input", lambda device: 1 / 0)
    failure, kept = suite.Suite(options("--targets", "--part=plans,long"), CPU).measure()
    assert failure == Failure("long", "ZeroDivisionError: division by zero")
    assert 0 < kept.device_megabytes < kept.kept_megabytes


def test_plan_memory_follows_the_real_store(monkeypatch):
    monkeypatch.setattr(plan_cache, "DEVICE_BUDGET", 2**30)
    assert plan_memory.measure_plan_memory(CPU).device_megabytes > 1000


def test_the_long_input_fills_every_head(monkeypatch):
    monkeypatch.setattr(inputs, "CPU_GRID", (1, 2, 2))
    monkeypatch.setattr(long_input, "SAMPLED_STEPS", 2)
    source, tensors = long_input.make_long_input(CPU)
    assert all(x.shape == source.shape == (1, 8, 6, 128) for x in tensors)
    assert all(x.isfinite().all() and x.abs().amax((0, 1, 3)).min() > 0 for x in tensors)


def test_stages_share_out_a_call_and_a_quarter_of_a_plan(monkeypatch):
    times = {"_attend": 4.0, "_pack_block": 1.0, "_survey": 0.5, "measure": 1.5, "copy": 1.0}
    monkeypatch.setattr(stages, "kernel_milliseconds", lambda work: times)
    qkv = torch.randn(3, 1, 640, 1, 16, generator=torch.Generator().manual_seed(0)).half().unbind()
    table = stages.measure_stages(("int8", "sla", "balanced"), qkv, "fp16", proxy=True)

    assert [row.share for row in table.stages] == pytest.approx([0.15, 0, 0.15, 0, 0.4, 0.2, 0.1])
    keys = [row.teraflops * 4e9 / (4 * 640 * 16) for row in table.loops]  # that each query meets
    assert keys == pytest.approx([640, 64, 640 * table.loops[2].density + 10])
    assert "| The main loop | 4.000 | 40.0% |" in " ".join(report.table_text(table).split())


@pytest.mark.parametrize("arguments", [["--targets", "--seeds=2", "--part=long,plans"], ["--wan", "14b"]])
def test_a_child_gets_the_same_options(arguments):
    chosen = options(*arguments)
    assert options(*chosen.to_arguments()) == chosen


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--targets", "--clips"], "--part"),
        (["--targets", "--part=t9"], "first-run"),
        (["--part=long"], "Add --targets"),
        (["--wan=5B"], "1.3B, 14B"),
    ],
)
def test_options_that_do_not_go_together_are_refused(capsys, arguments, said):
    assert main(["bench", *arguments]) == 2
    assert said in capsys.readouterr().err


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "last", [CallRecord(1, 0, Route.SPARSE), CallRecord(1, 0, Route.HANDED_ON, reason="out of memory")]
)
def test_a_wan_row_is_refused_unless_every_call_ran_sparse_on_triton(last):
    start_comfyui()
    from winnow_attention.cli.bench.wan import read_record

    record = RunRecord(entries=[CallRecord(0, 0, Route.SPARSE, triton=True), last])
    with pytest.raises(ValueError, match="1 of 2 self-attention calls"):
        read_record(WanRow("sla"), record, due=2, on_triton=True)


@pytest.mark.exhaustive
def test_a_child_that_dies_is_an_error():
    with pytest.raises(ValueError, match="status 2"):
        list(children.receive(["--dtype=fp64"], suite.first_run.environment("unused")))


@pytest.mark.exhaustive
def test_wan_is_sampled_with_every_call_sparse_and_one_plan_in_four_steps():
    done = bench("--wan", "--json")
    (table,) = json.loads(done.stdout)["wan"]
    plain, _, clustered, sla = table["rows"]
    assert all(0 < row["cpu_seconds_per_step"] <= row["seconds_per_step"] for row in (plain, clustered, sla))
    assert clustered["sparse_calls"] == sla["sparse_calls"] == 5 * table["layers"]
    assert (clustered["timed_plans"], sla["timed_plans"]) == (table["layers"], 0)
    assert "speed, not quality" in done.stderr


@pytest.mark.exhaustive
def test_targets_lists_every_target_and_takes_in_its_childs_tables():
    results = json.loads(bench("--targets", "--part=plans,first-run", "--dtype=fp16", "--json").stdout)
    (first_run,) = results["first_runs"]
    assert (first_run["kernels"] > 0) == ON_GPU
    assert {verdict["code"] for verdict in results["targets"]} == {f"T{number}" for number in range(1, 12)}
    assert all((verdict["value"] is None) == bool(verdict["reason"]) for verdict in results["targets"])
