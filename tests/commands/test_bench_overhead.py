"""`winnow bench --overhead`. Nothing here asserts a time."""

import json
import re

import pytest

from winnow_attention.cli.bench import options
from winnow_attention.cli.bench.results import OverheadRow, OverheadTable
from winnow_attention.cli.bench.targets import judge
from winnow_attention.cli.host import start_comfyui
from winnow_attention.cli.main import main

COMMAND = ["bench", "--input=none", "--overhead", "--rounds=1", "--json"]


def test_overhead_is_timed_through_a_real_pass_and_shows_in_the_text_the_json_and_the_targets(monkeypatch, capsys):
    start_comfyui()
    from winnow_attention.patches.install import SamplingWrapper

    passes, sample = [], SamplingWrapper.__call__
    monkeypatch.setattr(SamplingWrapper, "__call__", lambda self, *a, **k: passes.append(self) or sample(self, *a, **k))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    capsys.readouterr()
    assert main(COMMAND) == 0
    out, text = capsys.readouterr()

    results = json.loads(out)
    (table,), (verdict,), (wrapper,) = results["overhead"], results["targets"], passes
    assert [(row["q_len"], row["kv_len"]) for row in table["rows"]] == [(1024, 77), (16384, 16384)]
    assert (verdict["code"], verdict["value"]) == ("T10", max(row["added_microseconds"] for row in table["rows"]))
    assert re.search(r"\| Long self-attention +\| +16384x16384 \|", text) and "| T10 A call that is handed on" in text
    # The pass itself saw the timed calls and one trial, and none of those timed without it.
    for tokens in (1024, 16384):
        paths = [entry.path.value for entry in wrapper.last_record.entries if entry.tokens == tokens]
        assert paths == ["handed on"] * (table["calls"] + 1)


@pytest.mark.parametrize(("added", "met"), [((5, 20), True), ((21, 5), False)])
def test_the_slower_call_decides_the_target(added, met):
    rows = [OverheadRow("call", 1, 1, 1.0, 1.0 + time, time) for time in added]
    assert [verdict.met for verdict in judge([OverheadTable("bf16", 1, rows)], proxy=False)] == [met]


def test_without_comfyui_it_stops_before_measuring_anything(monkeypatch, capsys):
    monkeypatch.setattr(options, "find_comfyui", lambda: None)
    assert main(["bench", "--overhead"]) == 2
    assert capsys.readouterr() == (
        "",
        "winnow bench: --overhead needs ComfyUI, which was not found. Set COMFYUI_ROOT to its folder.\n",
    )
