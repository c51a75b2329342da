"""`winnow bench --library`, on small shapes."""

import json

import pytest
import torch
from torch import nn

from winnow_attention.cli.bench import calls, fp8, module
from winnow_attention.cli.bench.inputs import Input, Shape
from winnow_attention.cli.main import main

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture(autouse=True)
def brief(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(calls, "MAX_REPEATS", 1)
    monkeypatch.setattr(fp8, "INPUTS", [Input("fp8", Shape(2, 150, 2, 64))])
    monkeypatch.setattr(module, "INPUTS", [Input("module", Shape(1, 200, 2, 64))])


def bench(capsys, *arguments):
    assert main(["bench", "--library", "--json", "--rounds=1", *arguments]) == 0
    out, err = capsys.readouterr()
    return json.loads(out), " ".join(err.split())


def measure_module(chosen, head_dim=64, causal=False):
    tokens = torch.randn(1, 40, 1, head_dim, generator=torch.Generator().manual_seed(0)).to(DEVICE, torch.bfloat16)
    with torch.inference_mode():
        return module.measure_module(chosen, tokens, causal, rounds=1)


def test_each_mode_has_the_error_of_its_precision_causal_or_not(capsys):
    results, text = bench(capsys)
    tables = results["library"]
    assert results["calls"] == []
    assert [(t["subject"], t["causal"]) for t in tables] == [(s, c) for s in ("fp8", "module") for c in (False, True)]
    errors = [{row["name"]: row["error"] for row in t["rows"] if row["milliseconds"]} for t in tables]
    for error in errors[:2]:
        assert error["sdpa"] < 0.005 < error["fp8-qk"] < error["fp8"] < 0.07
        assert 0.01 < error["fp8-qk-by-token"] != error["fp8-qk-by-head"] < 0.06
        assert error["quantize-by-token"] is error["quantize-by-head"] is None
    for error in errors[2:]:
        assert max(error["mha"], error["module-16-bit"]) < error["module-int8"] < error["module-fp8"] < 0.07
    assert errors[2]["module-sla"] > 0.5
    assert "FusedSelfAttention sla 10% has no result: causal attention cannot be sparse" in text
    assert "FP8 (Gaussian): 2x150x2x64, bf16, causal" in text
    assert "Measuring module at 1x200x2x64, bf16, causal..." in text


def test_only_and_dtype_choose_the_rows_and_tables(capsys):
    tables = bench(capsys, "--only=int8", "--dtype=fp16")[0]["library"]
    assert {table["dtype"] for table in tables} == {"fp16"}
    assert [[row["name"] for row in table["rows"]] for table in tables[::2]] == [["sdpa"], ["mha", "module-int8"]]


def test_a_module_that_the_kernels_refuse_is_not_timed_in_their_name():
    torch_row, ours = measure_module(["int8"], head_dim=320)
    assert torch_row.milliseconds > 0
    assert ours.milliseconds is None
    assert "head dim 320" in ours.failure


@pytest.mark.filterwarnings("ignore:Winnow runs this call dense")  # as outside the tests, where it stops nothing
def test_a_module_whose_kernel_fails_is_not_timed_in_its_name(monkeypatch):
    def out_of_memory(call):
        raise torch.OutOfMemoryError

    monkeypatch.setattr("winnow_attention.kernels.pipeline.attend.run", out_of_memory)
    _, ours = measure_module(["int8"])
    assert ours.milliseconds is None
    assert "dense in PyTorch" in ours.failure


def test_pytorchs_causal_module_gets_its_causal_kernel_and_no_mask_to_read(monkeypatch):
    sdpa, seen = nn.functional.scaled_dot_product_attention, set()

    def watched(q, k, v, mask, dropout, causal):
        seen.add((mask, causal))
        return sdpa(q, k, v, mask, dropout, causal)

    monkeypatch.setattr(nn.functional, "scaled_dot_product_attention", watched)
    measure_module([], causal=True)
    assert seen == {(None, True)}
