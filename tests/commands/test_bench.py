"""`winnow bench` as a user runs it: on the kernels where there is a GPU, else on the PyTorch reference."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch
from processes import without_interpreter

from winnow_attention.cli.bench.arguments import Arguments, add_arguments
from winnow_attention.cli.bench.candidates import CANDIDATES
from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.cli.main import main

ON_GPU = torch.cuda.is_available()


def bench(*arguments, **variables):
    environment = without_interpreter(**variables)
    command = [sys.executable, PACK / "scripts" / "winnow", "bench", "--rounds=1", *arguments]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


def options(*arguments):
    parser = argparse.ArgumentParser()
    add_arguments(parser)
    return Arguments.parse(parser.parse_args(arguments))


def test_json_gives_every_candidate_figures_or_a_reason():
    results = json.loads(bench("--json", "--input=1x640x2x128", "--dtype=fp16").stdout)

    (table,) = results["calls"]
    rows = {row["name"]: row for row in table["rows"]}
    assert (table["shape"], table["dtype"]) == ([1, 640, 2, 128], "fp16")
    assert list(rows) == [name for name in CANDIDATES if name not in ("fp8-qk", "window")]
    assert all(bool(row["failure"]) != bool(row["milliseconds"]) for row in rows.values())
    assert max(rows["sdpa"]["error"], rows["16-bit"]["error"]) < 0.002 < rows["int8"]["error"] < 0.03
    assert rows["sla"]["error"] > 1  # Gaussian input has no blocks that matter more than others
    assert rows["balanced"]["error"] == rows["balanced-replan"]["error"] < 0.3  # the guard sees that
    assert results["machine"]["kernels"] == ON_GPU
    assert (rows["int8"]["extra_memory"] is not None) == ON_GPU
    assert results["recommendation"] is None


def test_tables_show_the_reference_input_and_progress_stays_out_of_them():
    done = bench("--input=reference", "--only=sla")

    (call,) = re.findall(r"^\| Winnow sla 10% +\|(.*)\|$", done.stdout, re.MULTILINE)
    assert 0.01 < float(call.split("|")[2]) < 1
    assert ("No GPU" in done.stdout) != ON_GPU
    assert "Timing" in done.stderr
    assert "Timing" not in done.stdout


def test_a_call_that_the_kernels_refuse_is_not_timed_in_their_name():
    sdpa, ours = json.loads(bench("--json", "--input=1x64x1x320", "--only=int8").stdout)["calls"][0]["rows"]
    assert sdpa["milliseconds"] > 0
    assert ours["milliseconds"] is None
    assert "head" in ours["failure"]


def test_lists_may_repeat_or_use_commas_and_sdpa_is_always_measured():
    chosen = options("--input=Flux, sdxl,", "--input=flux", "--dtype=fp16,bf16", "--only=sla", "--only=int8")
    assert [source.name for source in chosen.inputs] == ["flux", "sdxl"]
    assert chosen.dtypes == ["bf16", "fp16"]
    assert [candidate.name for candidate in chosen.candidates] == ["sdpa", "int8", "sla"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--input=wan"], "wan720"),
        (["--input=1x0x2x64"], "1x8192x24x128"),
        (["--input=8192x24x128"], "1x8192x24x128"),
        (["--dtype=fp32"], "bf16, fp16"),
        (["--only=slab"], "kitchen-top10"),
        (["--rounds=0"], "--rounds"),
        ([], "TRITON_INTERPRET"),
    ],
)
def test_a_bench_that_cannot_start_says_what_to_change(monkeypatch, capsys, arguments, said):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    assert main(["bench", *arguments]) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert said in line
    assert not out
