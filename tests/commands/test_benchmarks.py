"""The maintainers' benchmarks, on inputs whose answer is known. The exhaustive test runs every command."""

import importlib.util
import itertools
import json
import math
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from processes import without_interpreter

from winnow_attention.benchmarks import targets
from winnow_attention.benchmarks.clips import jobs, scoring
from winnow_attention.benchmarks.clips.jobs import Job, Sampler
from winnow_attention.benchmarks.names import candidate_named
from winnow_attention.benchmarks.session import Session, read_rows
from winnow_attention.benchmarks.speed import projection
from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.demo import model as toy


@pytest.fixture
def session(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "CPU_GRID", (2, 3, 4))
    return Session(torch.device("cpu"), False, tmp_path / "cache", tmp_path / "results.jsonl")


def test_each_row_is_on_disk_at_once_and_a_failure_loses_no_other(session, capsys):
    with session.table("trial") as table:
        for divisor in (2, 0, 4):
            with table.row(name=f"by {divisor}") as row:
                row["share"] = 1 / divisor
            assert read_rows(session.results) == table.rows
    assert [row.get("share") for row in table.rows] == [0.5, None, 0.25]
    assert "FAILED by 0: ZeroDivisionError" in capsys.readouterr().out
    assert session.failed


def test_a_cached_tensor_is_made_once_and_a_failure_is_not_cached(session):
    with pytest.raises(ZeroDivisionError):
        session.cached("clips/one", lambda: 1 / 0)
    assert session.cached("clips/one", lambda: torch.ones(2)).tolist() == [1, 1]
    assert replace(session).cached("clips/one", lambda: 1 / 0).tolist() == [1, 1]


def test_the_sampler_makes_the_demos_clip(session):
    clips = Sampler(session, Job("toy", 2, grid=(2, 3, 4)), [3]).clips(jobs.dense)
    assert torch.equal(clips[0], toy.sample(toy.load_toy("cpu"), (2, 3, 4), 3, 2))


def test_a_seeds_guided_clip_is_the_same_alone_and_in_a_batch(session):
    job = Job("photo", 1, guidance=3.0, grid=(2, 3, 4))
    both, alone = (Sampler(session, job, seeds).clips(jobs.dense) for seeds in ([0, 1], [1]))
    assert torch.allclose(both[1], alone[0], atol=1e-3)
    assert not torch.allclose(both[0], alone[0], atol=0.1)


def test_a_clip_is_sampled_through_the_nodes_core_where_conditions_share_a_plan(session, monkeypatch):
    records = []
    monkeypatch.setattr(scoring, "audit_of", lambda record: records.append(record) or {})
    scorer = scoring.Scorer(session, Job("photo", 3, guidance=3.0, forwards=2), [0])
    assert 35 < scorer.score(candidate_named("1:0"))["psnr"] < math.inf
    assert [int(call.planned) for call in records[0].entries if call.layer == 5] == [1, 0, 0, 0, 1, 0]
    assert {(call.density, call.protected) for call in records[0].entries} == {(1, ((0, 77),))}


@pytest.mark.parametrize(("name", "steps", "sparse_steps"), [("core", 4, 3), ("core", 10, 8), ("spark-20", 4, 4)])
def test_only_sol_samples_the_first_fifth_of_a_clip_dense(session, name, steps, sparse_steps):
    calls = []
    rival = replace(candidate_named(name), start=lambda options: lambda q, k, v: calls.append(1) or v)
    job = Job("toy", steps, grid=(2, 3, 4))
    scoring.sample_with(rival, Sampler(session, job, [0]), job.options)
    assert len(calls) == sparse_steps * toy.LAYERS


def test_counters_are_projected_at_each_instructions_rate_and_split_at_the_marks(session, monkeypatch):
    def line(*cells):
        return ",".join(f'"{cell}"' for cell in cells)

    def launch(name, **counters):
        return line(name, *(f"{sum(n for key, n in counters.items() if key in m):,.0f}" for m in projection.METRICS))

    cycles = 128 * 2.52e6  # of a 4090's multiprocessors in a millisecond
    mark = launch("erfinv_kernel_vectorized4_kernel")
    profile = ["==PROF== Connected", line("Kernel Name", *projection.METRICS), line("", *["unit"] * 5)]
    loop = launch("_attend", imma=1.5 * cycles, hmma=3 * cycles, sm__cycles=4 * cycles)  # hypot(1 + 2, 4) is 5
    profile += [launch("sort", dram=8 * 1008e6), loop, mark, loop, mark]  # a call that plans, and a later one
    profile += [launch("void <unnamed>::rival<128, (bool)1>(ns::Params)", hmma=4.5 * cycles), mark]
    profile += [launch("_attend", hmma=3 * cycles), loop, loop, mark, loop, loop, mark]  # one sums in float32
    counted = [
        {"name": "balanced", "period": 4, "counted": 2},
        {"name": "broken", "failure": "it crashed"},
        {"name": "rival", "period": 1, "counted": 1},
        {"name": "high", "period": 4, "counted": 2},
        {"name": "cut off", "period": 1, "counted": 1},
    ]

    def ncu(command, stdout):
        Path(command[command.index("--log-file") + 1]).write_text("\n".join(profile))
        (results,) = (word.removeprefix("--json=") for word in command if word.startswith("--json="))
        Path(results).write_text("\n".join(map(json.dumps, counted)))
        return 1

    monkeypatch.setattr(subprocess, "call", ncu)
    rows = projection.projected_rows(projection.counted(session, "count"))
    balanced, broken, rival, high = itertools.islice(rows, 4)
    with pytest.raises(RuntimeError, match="not counted"):
        next(rows)
    assert balanced["kernels"] == pytest.approx({"_attend": 5, "sort": 2})
    assert [row["4090"] for row in (balanced, rival, high)] == pytest.approx([5 + 8 / 4, 6, 10 + 4 / 4])
    assert broken == counted[1]


def test_each_target_is_judged_on_its_own_rows_and_never_on_missing_or_failed_ones():
    def rows(table, figure, figures, geforce=False, **labels):
        return [{"table": table, "geforce": geforce, "name": name, figure: x, **labels} for name, x in figures.items()]

    found = rows("projected", "4090", {"balanced": 6, "kitchen-top20": 10, "sla": 1}, input="long")
    found += rows("calls", "ms", {"balanced": 7, "kitchen-top20": 10, "sdpa": 12, "fp8": 1, "int8": 10}, input="long")
    found += rows("calls", "ms", {"balanced": 1}, geforce=True, input="long")
    found += rows("calls", "failure", {"fp8": "crashed"}, input="long")
    for job, psnr in zip(jobs.JOBS, (30.5, 36, 38, 39.5), strict=True):
        found += rows("clips", "psnr", {"balanced": psnr, "spark-20": 30}, job=job)
    judged = [(row["target"], row["figure"], row["result"]) for row in targets.judge(targets.TARGETS, found)]
    assert [row for row in judged if row[2] != "NOT MEASURED"] == [
        ("Q1", 6, "met"),
        ("Q1", 0.5, "MISSED"),
        ("G1", 0.6, "met"),
        ("S1", 0.7, "MISSED"),
        ("N2", 1.2, "met"),
    ]


def test_targets_share_processes_and_only_what_is_not_timed_runs_side_by_side():
    assert targets.stages(target for target in targets.TARGETS if target.code in ("H1", "G1", "G4", "S2", "N5")) == [
        ["errors --input sharp --only spark-20", "first-run"],
        [
            "errors --input sharp --only balanced",
            "--geforce errors --input sharp --only balanced",
            "count --input ltx --only balanced",
            "--geforce count --input long --only balanced draft",
        ],
        ["project --input long --only balanced kitchen-top20 draft"],
        ["calls --input ltx --only balanced kitchen-top20"],
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "command",
    [
        "clips --study quality lengths audit --jobs toy --only 0.3:0.2 --seeds 0",
        "clips --study start-frame batching --seeds 0",
        "--geforce calls --input ltx tenfold --only sdpa balanced 0.3:0 --rounds 1",
        "templates",
        "count --only sdpa balanced",
        "errors --only sdpa balanced",
        "step --models wan1.3b h3 ltx2 --layers 1 --only unpatched winnow winnow-sla",
        "vram",
        "diffusers",
        "interfaces --layers 2 --rounds 1",
        "overhead",
        "first-run",
        "library",
    ],
)
def test_a_command_runs_to_its_end_with_no_failed_row(tmp_path, command):
    if "start-frame" in command and not importlib.util.find_spec("skimage"):
        pytest.skip("needs scikit-image")
    if command.startswith(("diffusers", "interfaces")) and not importlib.util.find_spec("diffusers"):
        pytest.skip("needs diffusers")
    run = [sys.executable, PACK / "benchmarks" / "run", f"--cache={tmp_path}", *command.split()]
    done = subprocess.run(run, env=without_interpreter(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert read_rows(tmp_path / "results.jsonl")
