"""The benchmark of the templates' sizes: its arithmetic, and today's routing held against its saved run."""

import pytest
import torch

from winnow_attention.benchmarks.main import main
from winnow_attention.benchmarks.session import Session, read_rows
from winnow_attention.benchmarks.speed import projection, templates
from winnow_attention.benchmarks.speed.template_calls import ways
from winnow_attention.benchmarks.speed.template_sizes import BLOCKS
from winnow_attention.cli.find_comfyui import PACK


def test_each_kernel_is_scaled_by_its_own_ratio_and_a_block_takes_the_larger_of_gpu_and_cpu_time(tmp_path, monkeypatch):
    def launch(name, megabytes):
        """It took 1 ms here. A 4090 moves 1,008 MB in that time."""
        counters = dict.fromkeys(projection.METRICS, 0) | {projection.NANOSECONDS: 1e6}
        return projection.Launch(name, counters | {projection.BYTES: megabytes * 1e6})

    def measured(table):
        figures = {"table": table, "by_kernel": {"loop": 1.0, "pack": 0.5, "uncounted": 0.1}}
        calls = [(str(shape), way) for shape in templates.SHAPES for way in ways(shape)]
        return lambda *_: [
            figures | {"call": call, "way": way, "cpu": 50.0 if way == "sage" else 0.1} for call, way in calls
        ]

    counted = [({"number": n}, [[launch("loop", 2016), launch("pack", 4032)]]) for n in range(len(templates.COUNTED))]
    monkeypatch.setattr(projection, "counted", lambda *command: counted)
    monkeypatch.setattr(templates, "activations", lambda *_: [None])
    monkeypatch.setattr(templates, "_time_launching", measured(templates.CPU_TABLE))
    monkeypatch.setattr(templates, "_time_kernels", measured(templates.GPU_TABLE))
    monkeypatch.setattr(Session, "on_gpu", True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a GPU")
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    assert main(["--geforce", f"--cache={tmp_path}", "templates"]) == 0

    rows = [row for row in read_rows(tmp_path / "results.jsonl") if row["table"] == "templates"]
    blocks = {row["block"]: row for row in rows if row["card"] == "4090"}
    assert blocks.keys() == BLOCKS.keys()
    wan, one_call = blocks["Wan 14B 832x480"], 1.0 * 2 + 0.5 * 4 + 0.1 * 3
    assert (wan["winnow"], wan["kitchen-int8"], wan["sage"]) == pytest.approx((2 * one_call, 2 * one_call, 100))
    assert "kitchen-top20" in blocks["H3 1280x736, reference of 15%"]


def saved_table(folder, name):
    assert main([f"--cache={folder}", "templates", "--from", str(PACK / "benchmarks" / "templates_hopper.jsonl")]) == 0
    return [row for row in read_rows(folder / "results.jsonl") if row["table"] == name]


def test_by_the_saved_run_the_defaults_are_no_slower_than_either_rival_at_any_templates_size(tmp_path):
    rows = saved_table(tmp_path, "templates")
    assert len(rows) == len(templates.CARDS) * len(BLOCKS)
    assert [row for row in rows if row["winnow"] > min(row["sage"], row["kitchen-int8"])] == []


def test_by_the_saved_run_no_call_is_sparse_by_default_where_dense_8_bits_would_be_faster(tmp_path):
    times = {(row["call"], row["way"]): max(row["cpu"], row["4090"]) for row in saved_table(tmp_path, "template calls")}
    sparse = [str(x) for x in templates.SHAPES if templates.default_way(x) == "sparse" and (str(x), "dense") in times]
    assert len(sparse) > 4 and [call for call in sparse if times[call, "sparse"] > times[call, "dense"]] == []
