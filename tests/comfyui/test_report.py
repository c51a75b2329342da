"""WinnowReport: which passes it holds, and what it says of them."""

import json
import math
import re
import uuid
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.demo.model import LAYERS
from winnow_attention.report.closeness import GRADES
from winnow_attention.report.heatmap import DENSE, OVER_LIMIT, TEAL, draw_report, heat_maps
from winnow_attention.report.panel import report_panel
from winnow_attention.report.passes import Cell, PassReport
from winnow_attention.report.speed import SamplerFacts
from winnow_attention.report.summary import Report
from winnow_attention.sampling.causes import Cause, Reason
from winnow_attention.sampling.record import CallRecord, Route, RunRecord, Vram
from winnow_attention.sampling.settings import NodeInputs

SPARSE = CallRecord(0, 0, Route.SPARSE, tokens=32760, precision="int8", triton=True, heads=2, density=0.25)
VERY_CLOSE = GRADES[1].max_error


def sparse(seconds=10, without=50, error=VERY_CLOSE, **fields):
    return replace(SPARSE, seconds=seconds, dense_seconds=without, error=error, worst_error=error, **fields)


def a_pass(*entries, name="KSampler", inputs=None, sampler=None, **fields):
    record = RunRecord(4, list(entries), inputs=NodeInputs(**inputs or {}), **fields)
    return PassReport.of(record, name, SamplerFacts(**{"seconds": 40} | (sampler or {})))


def answers(*passes):
    return {answer.label: answer.text for answer in Report(passes).answers}


@pytest.fixture
def prompt(comfyui):
    """A function that gives the context in which ComfyUI runs a new prompt's nodes."""
    from comfy_execution.utils import CurrentNodeContext

    return lambda: CurrentNodeContext(str(uuid.uuid4()), "1")


def report_on(latent):
    from winnow_attention.nodes import WinnowReport

    return WinnowReport.execute(latent)


def test_the_node_passes_the_latent_on_and_shows_each_pass_in_order(toy, prompt):
    from winnow_attention.patches.history import latest_report

    with prompt():
        toy.sample(toy.patch(dense_steps="0", dense_layers="0-5"), steps=2)
        toy.sample(toy.patch(sparsity=False), steps=1)
        output = report_on(toy.latent)
    latent, text, image = output.result

    assert latent is toy.latent
    said, first, second = text.split("\n\n")
    assert said.startswith("Speed:") and "Turn sparsity on" in said
    assert first.startswith("Pass 1: WAN21, quality balanced, 2 steps") and "2 sparse" in first
    assert second.startswith("Pass 2: WAN21, sparsity off, 16-bit, 1 step: no faster; the result is unchanged.")
    assert (image.ndim, image.shape[3], image.dtype) == (4, 3, torch.float32) and 0.5 < image.max() <= 1
    assert output.ui["text"] == [text] == [latest_report().text]
    assert [len(one["maps"]) for one in json.loads(output.ui["winnow"][0])["passes"]] == [2, 0]
    cells = latest_report().passes[0].cells
    assert len(cells) == 2 * LAYERS
    assert [spot for spot, cell in cells.items() if cell] == [(1, 6), (1, 7)]


def test_another_prompts_passes_are_left_out(toy, prompt):
    with prompt():
        toy.sample(toy.patch(sparsity=False), steps=1)
    with prompt():
        assert "No sampler here used" in report_on(toy.latent)[1]


def test_a_loop_of_passes_keeps_only_the_latest(prompt):
    from winnow_attention.patches.history import KEPT_PASSES, file_pass, latest_report

    with prompt():
        for number in range(1, 201):
            file_pass(a_pass(name=f"sampler {number}"))
    assert len(latest_report().passes) == KEPT_PASSES
    assert "Pass 200: sampler 200," in latest_report().text and f"only the last {KEPT_PASSES}" in latest_report().text


def test_a_fault_in_drawing_still_passes_the_latent_and_the_text(toy, prompt, monkeypatch):
    monkeypatch.setattr("winnow_attention.nodes.report.draw_report", lambda report: 1 / 0)
    with prompt():
        latent, text, _ = report_on(toy.latent).result
    assert latent is toy.latent and "No sampler here used" in text


def test_the_report_leads_with_speed_closeness_and_what_to_try_and_the_log_line_has_the_same_words():
    one = a_pass(sparse(), vram=Vram(18 * 2**30, 2**29, 24 * 2**30))
    said = answers(one)
    assert list(said) == ["Speed", "Closeness", "What to try", "VRAM"]
    assert said["Speed"] == (
        "Speed: About 40 s sooner (2.00x the speed). Sampling took 40 s, against about 80 s without Winnow. "
        "Attention was 25% of that time, and would have been 62%."
    )
    assert "Very close" in said["Closeness"] and "skipped 75%" in said["Closeness"] and "guide" in said["Closeness"]
    assert "try quality draft" in said["What to try"]
    assert "18.0 of 24 GB" in said["VRAM"] and "0.50 GB" in said["VRAM"]
    assert one.log_line == "Winnow: about 40 s sooner (2.00x the speed); the result is very close."


def test_passes_add_up_and_the_one_that_changed_most_gives_the_closeness():
    said = answers(a_pass(sparse(), name="High"), a_pass(sparse(error=0.9), name="Low", inputs={"quality": "draft"}))
    assert "About 80 s sooner" in said["Speed"] and "The 2 passes took 80 s, against about 2 min 40 s" in said["Speed"]
    assert "Visibly different" in said["Closeness"] and '"Low"' in said["Closeness"]
    assert '"Low": For a closer result, set quality to balanced' in said["What to try"]


def test_times_on_two_gpus_are_not_added_up():
    on_each = [sparse(device=torch.device("cuda", index)) for index in (0, 1)]
    assert answers(a_pass(*on_each))["Speed"] == answers(a_pass(sparse()))["Speed"]


def test_compiling_and_loading_are_given_apart_and_a_gain_that_they_ate_is_not_claimed_for_this_run():
    said = answers(a_pass(sparse(), warm_up_seconds=60, sampler={"seconds": 100, "loading_seconds": 12}))["Speed"]
    assert "About 40 s sooner once warmed up" in said and "another 12 s to load the model and 60 s to compile" in said


def too_short(tokens):
    return CallRecord(0, 0, why_dense=Cause.UNDER_MIN_TOKENS, reason=Reason.NO_GAIN, tokens=tokens)


@pytest.mark.parametrize(
    ("entry", "sampler", "said"),
    [
        (sparse(), {"seconds": 400}, "goes to the model's other layers. Winnow gains more"),
        (sparse(), {"seconds": 400, "offloaded": 0.4}, "offloading: 40% of the model did not fit"),
        (too_short(NodeInputs.min_tokens), {}, f"Its default is {NodeInputs.min_tokens}."),
        (too_short(1000), {}, "with a longer or larger clip"),
        (too_short(1000), {"has_context_windows": True}, "Each context window has 1,000 tokens"),
    ],
)
def test_the_advice_names_what_limits_the_gain(entry, sampler, said):
    assert said in answers(a_pass(entry, sampler=sampler))["What to try"]


@pytest.mark.parametrize(("quality", "unused"), [("high", True), ("custom", False)])
def test_a_density_that_the_quality_overrules_is_a_detail_and_no_warning(quality, unused):
    one = a_pass(sparse(), inputs={"quality": quality, "density": 0.5})
    assert any("density 0.5 was unused" in line for line in one.lines) == unused and not one.warnings


def test_only_an_error_over_its_limit_gets_the_alarm_colour():
    cells = {(0, 0): None, (1, 0): Cell(0.1, 0.08), (0, 1): Cell(0.4, 0.09), (1, 1): Cell(0.2, math.nan)}
    _, errors = heat_maps(replace(a_pass(inputs={"quality": "custom", "error_limit": 0.08}), layers=2, cells=cells))
    assert [errors.image.getpixel(spot)[:3] for spot in cells] == [DENSE, TEAL, OVER_LIMIT, OVER_LIMIT]
    assert errors.image.size == (4, 2) and errors.image.getpixel((3, 0))[3] == 0  # a step that never ran is clear


TIMES = st.none() | st.floats(1e-6, 1e4)
CALLS = st.builds(sparse, TIMES, TIMES, st.floats(0, 9) | st.just(math.nan)) | st.builds(
    too_short, st.integers(1, 9999)
)
PASSES = st.builds(
    lambda calls, seconds, stopped: a_pass(*calls, sampler={"seconds": seconds}, stopped=stopped),
    st.lists(CALLS, max_size=3),
    TIMES,
    st.booleans(),
)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(PASSES, max_size=3))
def test_any_passes_give_a_report_that_a_browser_can_parse_and_no_share_over_the_whole(passes):
    report = Report(tuple(passes))
    assert json.loads(json.dumps(report_panel(report), allow_nan=False))["answers"]
    assert all((one.speed.share_without_winnow or 0) <= 1 + 1e-9 for one in passes)
    assert draw_report(replace(report, passes=report.passes[:1])).height > 0


def test_a_node_inside_a_bypassed_subgraph_is_called_bypassed_by_that_subgraphs_title(comfyui):
    from winnow_attention.patches.reporting.prompt import Workflow

    inner = {"id": "inner", "name": "Speed-ups", "nodes": [{"type": "WinnowAttention", "mode": 0}, {"type": "inner"}]}
    nodes = [{"type": "inner", "mode": 4}, {"type": "inner", "mode": 0}, {"type": "KSampler", "mode": 4}]
    workflow = {"id": "mine", "nodes": nodes, "definitions": {"subgraphs": [inner]}}
    assert Workflow.of({"workflow": workflow}) == ("mine", ("Speed-ups",))
    assert Workflow.of({"workflow": "any text"}) == Workflow.of([1]) == Workflow.of(None) == (None, ())


def test_the_manual_and_the_help_pages_give_the_same_thresholds_as_the_code():
    manual, compare = (
        (PACK / name).read_text(encoding="utf-8") for name in ("docs/nodes.md", "web/docs/WinnowCompare.md")
    )
    for grade in GRADES[:-1]:
        assert f"| {grade.words} | {grade.max_error} | {grade.min_psnr} dB |" in manual
        assert re.search(rf"\| {grade.min_psnr} [^|]*\| {grade.words} \|", compare)
