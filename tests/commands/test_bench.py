"""`winnow bench` as a user runs it: on the kernels where there is a GPU, else on the torch twins."""

import argparse
import json
import re
import subprocess
import sys

import pytest
import torch
from PIL import Image
from processes import without_interpreter

from winnow_attention.cli.bench import plot, proxy
from winnow_attention.cli.bench.contenders import CONTENDERS
from winnow_attention.cli.bench.options import Options, add_arguments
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
    return Options.from_arguments(parser.parse_args(arguments))


def test_json_gives_every_contender_figures_or_a_reason():
    results = json.loads(bench("--json", "--input=1x640x2x128", "--dtype=fp16").stdout)

    (table,) = results["calls"]
    rows = {row["name"]: row for row in table["rows"]}
    assert (table["shape"], table["dtype"]) == ([1, 640, 2, 128], "fp16")
    assert list(rows) == [name for name in CONTENDERS if name not in ("fp8-qk", "window")]
    assert all(bool(row["failure"]) != bool(row["milliseconds"]) for row in rows.values())
    assert max(rows["sdpa"]["error"], rows["16-bit"]["error"]) < 0.002 < rows["int8"]["error"] < 0.03
    assert rows["sla"]["error"] > 1  # Gaussian input has no blocks that matter more than others
    assert rows["balanced"]["error"] == rows["balanced-replan"]["error"] < 0.3  # the guard sees that
    assert results["machine"]["kernels"] == ON_GPU
    assert (rows["int8"]["extra_memory"] is not None) == ON_GPU == bool(results["targets"])


def test_tables_show_the_reference_input_and_clips_and_progress_stays_out_of_them():
    done = bench("--input=reference", "--only=sla", "--clips", "--steps=2", "--seeds=1")

    call, clip = re.findall(r"^\| Winnow sla 10% +\|(.*)\|$", done.stdout, re.MULTILINE)
    assert 0.01 < float(call.split("|")[2]) < 1
    assert 15 < float(clip.split("|")[0]) < 60
    assert "2 steps with the first 1 dense" in done.stdout
    assert ("torch twins, not its kernels" in done.stdout) != ON_GPU
    assert ("T8 Winnow, any mode: peak extra memory" in done.stdout) == ON_GPU
    assert "Timing" in done.stderr
    assert "Timing" not in done.stdout


def test_clips_alone_give_a_table_for_each_distinct_start_and_a_plot_that_their_json_redraws(tmp_path):
    drawn, saved, redrawn = (tmp_path / name for name in ("drawn.png", "saved.json", "redrawn.png"))
    schedule = ["--steps=1+1", "--start=fifth,0.2,0", "--early-limit=0.01", "--seeds=1"]
    done = bench("--json", "--input=none", "--only=balanced", "--clips", *schedule, f"--plot={drawn}")

    results = json.loads(done.stdout)
    assert results["calls"] == []
    late, at_once = results["clips"]
    assert [(t["steps"], t["split"], t["dense_steps"]) for t in (late, at_once)] == [(2, 1, 1), (2, 1, 0)]
    assert [row["early_limit"] for row in late["rows"] + at_once["rows"]] == [None, None, 0.01, None, None]
    assert late["rows"][2]["psnr"] > at_once["rows"][1]["psnr"]
    assert "| Winnow balanced, limit 0.01 in place of dense steps |" in done.stderr

    saved.write_text(done.stdout)
    plot.redraw(saved, redrawn)
    assert Image.open(drawn).tobytes() == Image.open(redrawn).tobytes()


def test_a_call_that_the_kernels_refuse_is_not_timed_in_their_name():
    sdpa, ours = json.loads(bench("--json", "--input=1x64x1x320", "--only=int8").stdout)["calls"][0]["rows"]
    assert sdpa["milliseconds"] > 0
    assert ours["milliseconds"] is None
    assert "head" in ours["failure"]


@pytest.mark.gpu
def test_the_proxy_compiles_geforce_instructions_into_its_own_cache(tmp_path):
    cache = {"TRITON_CACHE_DIR": str(tmp_path), "TRITON_STORE_BINARY_ONLY": "0"}
    done = bench("--proxy", "--json", "--input=1x640x2x128", "--only=int8", **cache)
    results = json.loads(done.stdout)
    assert results["machine"]["proxy"]
    assert results["calls"][0]["rows"][1]["error"] < 0.03
    assert [path.name for path in tmp_path.iterdir()] == ["geforce-proxy"]
    code = "".join(path.read_text() for path in tmp_path.rglob("*.ptx"))
    assert "mma.sync" in code
    assert "wgmma" not in code


def test_the_proxys_child_is_this_bench_and_its_status_comes_back(capfd):
    assert proxy.run_child(["--dtype=fp64"]) == 2
    assert "winnow bench: --dtype cannot be 'fp64'" in capfd.readouterr().err


@pytest.mark.parametrize(
    "arguments",
    [
        [],
        ["--input=none", "--overhead"],
        ["--library"],
        ["--input=flux,1x9x2x64", "--dtype=fp16", "--only=sla", "--clips", "--steps=6,20", "--seeds=2", "--proxy"],
        ["--input=none", "--clips", "--steps=1+3", "--start=0,fifth,0.1", "--early-limit=0.05", "--plot=Clips.png"],
    ],
)
def test_the_proxys_child_gets_the_same_options(arguments):
    chosen = options("--json", "--rounds=3", *arguments)
    assert options(*chosen.to_arguments()) == chosen


def test_lists_may_repeat_or_use_commas_and_sdpa_is_always_measured():
    chosen = options("--input=Flux, sdxl", "--input=flux", "--dtype=fp16,bf16", "--only=sla", "--only=int8")
    assert [source.name for source in chosen.inputs] == ["flux", "sdxl"]
    assert chosen.dtypes == ["bf16", "fp16"]
    assert [contender.name for contender in chosen.contenders] == ["sdpa", "int8", "sla"]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["--input=wan"], "wan720"),
        (["--input=1x0x2x64"], "1x8192x24x128"),
        (["--input=8192x24x128"], "1x8192x24x128"),
        (["--dtype=fp32"], "bf16, fp16"),
        (["--only=sla,"], "kitchen-top10"),
        (["--rounds=0"], "--rounds"),
        (["--clips", "--steps=1"], "from 2"),
        (["--clips", "--steps=many"], "such as 20"),
        (["--clips", "--seeds=0"], "--seeds"),
        (["--seeds=2"], "Add --clips"),
        (["--start=0"], "--start applies to clips only"),
        (["--early-limit=0.1"], "--early-limit applies to clips only"),
        (["--plot=clips.png"], "--plot applies to clips only"),
        (["--input=none"], "Add --clips"),
        (["--clips", "--input=none,flux"], "Give it alone"),
        (["--clips", "--steps=2+0"], "such as 2+2"),
        (["--clips", "--start=20"], "such as 0.2"),
        (["--clips", "--start=soon"], "such as 0.2"),
        (["--clips", "--early-limit=0"], "above 0"),
        (["--clips", "--early-limit=0.1", "--only=sla"], "Add that to --only"),
        (["--clips", "--early-limit=0.1", "--start=0"], "later start"),
        (["--clips", "--plot=clips.svg"], "PNG"),
        (["--clips", "--plot=no/such/folder/clips.png"], "folder does not exist"),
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


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_the_proxy_is_refused_without_a_gpu(monkeypatch, capsys):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert main(["bench", "--proxy"]) == 2
    assert "needs a CUDA GPU" in capsys.readouterr().err
