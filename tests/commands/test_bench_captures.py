"""`winnow bench CAPTURE`: every row is measured on the call that was saved, or says why it cannot be."""

import json
import math
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import save_file

from winnow_attention.cli.bench import baselines, measure
from winnow_attention.cli.bench.candidates import CANDIDATES
from winnow_attention.cli.main import main
from winnow_attention.kernels.device.ladder import mode_for
from winnow_attention.patches.capture_file import Capture, write_capture
from winnow_attention.sampling.dispatch import Dispatcher, Outcome

TOKENS, TEXT, GRID = 200, 40, (2, 8, 10)
VISIBLE = (torch.arange(TOKENS) % 3 > 0)[None, None, None]
SPARSE_RIVALS = {"spark-20", "core", "kitchen-top20", "kitchen-top10"}
RIVALS = {*SPARSE_RIVALS, "kitchen-int8", "sage"}


@pytest.fixture(autouse=True)
def brief(monkeypatch, tmp_path):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(measure, "MAX_REPEATS", 1)
    monkeypatch.chdir(tmp_path)


def save(path="call.safetensors", heads=2, kv_heads=2, kv_len=TOKENS, dtype=torch.float16, **fields):
    generator = torch.Generator().manual_seed(0)
    q = torch.randn(1, heads, TOKENS, 32, generator=generator).to(dtype)
    k, v = torch.randn(2, 1, kv_heads, kv_len, 32, generator=generator).to(dtype)
    write_capture(Capture(q, k, v, **fields), path)
    return str(path)


@pytest.fixture
def bench(capsys):
    """Gives the tables, with their rows by name, and the text."""

    def run(*arguments):
        assert main(["bench", "--json", "--rounds=1", *arguments]) == 0
        out, err = capsys.readouterr()
        results = json.loads(out)
        assert results["calls"] == []
        return [table | {"rows": {row["name"]: row for row in table["rows"]}} for table in results["captures"]], err

    return run


def test_every_preset_and_mode_is_measured_with_the_captures_mask_scale_and_grouped_heads(bench, monkeypatch):
    monkeypatch.setitem(sys.modules, "comfy_kitchen", None)  # it takes seconds to import
    layout = {"spans": [(0, TEXT, "text")], "grid": GRID, "family": "Flux", "layer": 0, "step": 3}
    (table,), text = bench(save(heads=4, mask=VISIBLE, scale=0.2, source_heads=24, **layout))
    assert list(table["rows"]) == list(CANDIDATES)
    error = {name: row["error"] for name, row in table["rows"].items() if name not in RIVALS}
    assert max(error["sdpa"], error["16-bit"]) < 0.002 < error["int8"] < error["fp8-qk"] < error["fp8"] < 0.1
    assert max(error[name] for name in ("window", "draft", "balanced", "high", "balanced-replan")) < 0.3
    facts = "Flux, layer 0, step 3, 1x200x4x32, fp16, 2 heads to a k/v head, masked, scale 0.2, 40 protected tokens"
    assert f"call.safetensors: {facts}" in text
    assert "part of a call of batch 1 with 24 heads" in text
    assert text.split("\n\n")[-1].startswith("Recommendation: in Winnow Attention, choose quality ")


@pytest.mark.parametrize(("may_quantize", "precision"), [(True, "auto"), (False, "16-bit")])
def test_sparse_rows_get_the_spans_grid_and_precision_that_the_node_would_give(
    bench, monkeypatch, may_quantize, precision
):
    seen = set()

    def watch(dispatcher, call, site, decision):
        seen.add((decision.sparsity.method, decision.sparsity.protected, decision.sparsity.grid, decision.precision))
        return call.q, Outcome()

    monkeypatch.setattr(Dispatcher, "attend", watch)
    spans = [(0, 30, "text"), (190, 200, "reference")]
    bench(save(spans=spans, grid=GRID, may_quantize=may_quantize), "--only=sla,window,high,balanced-replan")
    due = mode_for(precision, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    assert seen == {(method, ((0, 30), (190, 200)), GRID, due) for method in ("sla", "window", "clustered")}


def test_what_the_kernels_cannot_take_has_a_reason_and_pytorch_is_still_measured(bench):
    bias = torch.randn(1, 2, TOKENS, 77, generator=torch.Generator().manual_seed(1))
    bias[..., ::5] = -math.inf
    (table,), text = bench(save(kv_len=77, mask=bias), "--only=int8,sla,window")
    assert table["rows"]["sdpa"]["error"] < 0.002
    assert all("a row for each query" in table["rows"][name]["failure"] for name in ("int8", "sla"))
    assert "grid" in table["rows"]["window"]["failure"]
    assert "77 keys" in text


@pytest.mark.parametrize(
    ("fields", "left_out", "reason"),
    [
        ({}, set(), ""),
        ({"mask": VISIBLE}, {*SPARSE_RIVALS, "sage"}, "mask"),
        ({"kv_heads": 1}, SPARSE_RIVALS, "k/v heads"),
        ({"kv_len": 77}, SPARSE_RIVALS, "as many keys"),
    ],
)
def test_a_rival_gets_the_whole_call_or_is_left_out(bench, monkeypatch, fields, left_out, reason):
    def int8_attention(q, k, v, *, scale=None, attn_mask=None):
        return torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask, scale=scale, enable_gqa=True)

    def sol_attn(q, k, v, scale=None, **options):
        return baselines.heads_first(int8_attention, scale=scale)(q, k, v)

    def sageattn(q, k, v, sm_scale=None, **ignored):
        return int8_attention(q, k, v, scale=sm_scale)

    kitchen = SimpleNamespace(int8_attention=int8_attention, sol_attn=sol_attn, sol_attn_is_available=lambda *_: True)
    monkeypatch.setitem(sys.modules, "comfy_kitchen", kitchen)
    monkeypatch.setitem(sys.modules, "sageattention", SimpleNamespace(sageattn=sageattn))
    monkeypatch.setattr(baselines, "_gpu_only", lambda attend: attend)
    (table,), _ = bench(save(scale=0.3, **fields), f"--only={','.join(RIVALS)}")
    assert {name for name, row in table["rows"].items() if row["failure"] and reason in row["failure"]} == left_out
    assert all(row["error"] < 0.002 for name, row in table["rows"].items() if name not in left_out)


@pytest.mark.parametrize("release", ["registry_release", "compare_release", "save_vram_release"])
def test_a_capture_that_a_release_saved_is_measured(bench, release):
    file = Path(__file__).parents[1] / "fixtures" / release / "capture.safetensors"
    (table,), text = bench(str(file), "--only=int8,balanced")
    assert "Wan, layer 3, step 1, 1x24x2x128" in text
    assert all(0 < table["rows"][name]["error"] < 0.1 for name in ("int8", "balanced"))


def test_a_folder_gives_its_captures_in_order_each_once_and_in_its_own_dtype_if_the_kernels_take_it(bench, tmp_path):
    (tmp_path / "notes.txt").touch()
    save("b.safetensors", dtype=torch.float32)
    tables, text = bench(".", save("a.safetensors"), "--only=16-bit")
    assert [(t["path"], t["dtype"]) for t in tables] == [("a.safetensors", "fp16"), ("b.safetensors", "bf16")]
    assert all(table["rows"]["16-bit"]["error"] < 0.01 for table in tables)
    assert text.count("converted") == text.count("saved in float32") == 1
    assert [t["dtype"] for t in bench("a.safetensors", "--only=sdpa", "--dtype=fp16,bf16")[0]] == ["bf16", "fp16"]


@pytest.mark.parametrize(
    ("name", "said"),
    [("missing", "does not exist"), ("cut", "cut off"), ("lora", "not a Winnow capture"), ("empty", "holds no")],
)
def test_one_bad_file_stops_the_bench_with_one_line_before_any_timing(tmp_path, capsys, name, said):
    good = save()
    (tmp_path / "cut").write_bytes((tmp_path / good).read_bytes()[:-100])
    (tmp_path / "empty").mkdir()
    save_file({"weight": torch.ones(4)}, "lora")
    assert main(["bench", good, name]) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert line.startswith(f"winnow bench: {name} ")
    assert said in line
    assert not out
