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
from made_up_passes import CLOSE, VERY_CLOSE, a_pass, answers, compared, dense, sparse, timed, too_short

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.demo.model import LAYERS
from winnow_attention.report import lettering
from winnow_attention.report.closeness import GRADES
from winnow_attention.report.figures import figures
from winnow_attention.report.heatmap import DENSE, OVER_LIMIT, TEAL, draw_report, heat_maps
from winnow_attention.report.panel import report_panel
from winnow_attention.report.speed import ON_CPU
from winnow_attention.report.summary import LISTED_PASSES, Report
from winnow_attention.sampling.causes import Reason
from winnow_attention.sampling.record import CallRecord, Route, Vram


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
    assert "Pass 2: Winnow did nothing in this pass. Turn sparsity on" in said and "\nSpeed:" in said
    assert first.startswith("Pass 1: WAN21, quality balanced, 16-bit, 2 steps") and "2 sparse" in first
    assert second.startswith("Pass 2: WAN21, sparsity off, 1 step: no faster; the result is unchanged.")
    assert (image.ndim, image.shape[3], image.dtype) == (4, 3, torch.float32) and 0.5 < image.max() <= 1
    assert output.ui["text"] == [text] == [latest_report().text]
    assert [one["calls"]["sparse"] for one in json.loads(output.ui["winnow"][0])["passes"]] == [2, 0]
    assert [len(one["maps"]) for one in report_panel(latest_report())["passes"]] == [2, 0]
    densities = latest_report().passes[0].cells[..., 0]
    assert densities.shape == (LAYERS, 2)
    assert torch.tensor(densities > 0).nonzero().tolist() == [[6, 1], [7, 1]]


def test_another_prompts_passes_are_left_out(toy, prompt):
    with prompt():
        toy.sample(toy.patch(sparsity=False), steps=1)
    with prompt():
        assert "No sampler here used" in report_on(toy.latent)[1]


def test_a_loop_of_passes_counts_them_all_and_lists_the_latest(prompt):
    from winnow_attention.patches.history import file_pass, latest_report

    with prompt():
        for number in range(1, 201):
            file_pass(a_pass(sparse(), name=f"sampler {number}"))
    text = latest_report().text
    assert "The 200 passes took 133 min 20 s" in text and "Pass 200: sampler 200," in text
    assert text.count(": sampler") == LISTED_PASSES and f"only the last {LISTED_PASSES}" in text


def test_a_fault_in_drawing_still_passes_the_latent_and_the_text(toy, prompt, monkeypatch):
    monkeypatch.setattr("winnow_attention.nodes.report.draw_report", lambda report: 1 / 0)
    with prompt():
        latent, text, _ = report_on(toy.latent).result
    assert latent is toy.latent and "No sampler here used" in text


def test_an_estimate_is_called_one_and_rounded_and_the_log_line_has_the_same_words():
    one = a_pass(sparse(without=43.2), vram=Vram(18 * 2**30, 2**29, 24 * 2**30))
    said = answers(one)
    assert list(said) == ["Speed", "Closeness", "What to try", "VRAM"]
    assert said["Speed"].startswith("Speed: Probably 1.8x the speed. Sampling took 40 s. Winnow saved about 30 s, by")
    assert said["Closeness"].startswith("Closeness: Probably very close. This is an estimate")
    assert "skipped 75%" in said["Closeness"] and "18.0 of 24 GB" in said["VRAM"] and "0.50 GB" in said["VRAM"]
    assert "good" not in [answer.tone for answer in Report((one,)).answers[:2]]
    assert one.log_line == "Winnow: probably 1.8x the speed; the result is probably very close."


def test_the_measured_clip_overrules_the_estimate_in_every_line_and_in_the_advice():
    estimated = a_pass(sparse(seconds=30, error=2 * CLOSE))
    assert "Probably visibly different" in Report((estimated,)).text and "For a closer" in Report((estimated,)).text
    report = Report((compared(estimated, GRADES[1].min_psnr + 1),))
    assert "Closeness: Very close." in report.text and "the result is very close" in report.text
    assert "different" not in report.text and "For a closer" not in report.text and "try quality draft" in report.text
    assert (figures(report)["closeness"], figures(report)["closeness_measured"]) == ("Very close", True)


def test_the_timed_reference_overrules_the_estimate():
    estimated = a_pass(sparse(seconds=10, without=65), sampler={"seconds": 66})
    assert "Probably 1.8x" in answers(estimated)["Speed"]
    report = Report((timed(estimated, 61),))
    assert "Speed: 5 s slower. Sampling took 66 s, against 61 s" in report.text and "1.8" not in report.text
    assert figures(report)["speed_up"] == pytest.approx(61 / 66) and figures(report)["speed_measured"]


def test_a_gain_on_a_cpu_comes_with_the_words_that_check_my_gpu_has_for_it():
    assert ON_CPU in answers(a_pass(sparse(triton=False)))["Speed"] and ON_CPU not in answers(a_pass(sparse()))["Speed"]


def test_the_times_that_are_shown_add_up():
    one = timed(a_pass(sparse(seconds=1), sampler={"seconds": 5.06}), 1.44)
    assert "3.7 s slower. Sampling took 5.1 s, against 1.4 s" in answers(one)["Speed"]


def test_two_passes_are_not_advised_in_opposite_directions():
    close, far = a_pass(sparse(seconds=30)), a_pass(sparse(seconds=30, error=0.9), number=2)
    assert "try quality draft" in answers(close)["What to try"] and "draft" not in answers(close, far)["What to try"]


def test_a_report_that_comes_before_the_measurements_gives_no_verdict_of_its_own():
    one = a_pass(sparse(seconds=30, error=2 * CLOSE))
    one = replace(one, awaits_comparison=True, speed=replace(one.speed, awaits_reference=True))
    assert not re.search("Probably|probably|different|What to try", Report((one,)).text + one.log_line)
    assert figures(Report((one,)))["closeness"] is figures(Report((one,)))["speed_up"] is None


def test_the_estimate_counts_the_layers_that_stayed_dense():
    last_layer = sparse(layer=7, error=2.5 * VERY_CLOSE)
    assert "very close" not in answers(a_pass(last_layer))["Closeness"]
    said = answers(a_pass(*(dense(layer=layer) for layer in range(7)), last_layer))["Closeness"]
    assert "Probably very close" in said and "skipped 9%" in said


def test_weights_that_load_during_the_first_step_are_not_held_against_winnow_but_a_dense_first_step_is():
    def seconds(first_step):
        calls = [sparse(seconds=2 if step else first_step, step=step) for step in range(4)]
        speed = a_pass(*calls, sampler={"seconds": 100, "paced_seconds": 40}).speed
        return speed.sampling, speed.loading

    assert (seconds(2), seconds(12)) == ((40, 60), (50, 50))


def test_passes_add_up_and_are_told_apart_by_number_and_the_one_that_changed_most_gives_the_closeness():
    passes = a_pass(sparse()), a_pass(sparse(error=0.9, precision="fp8"), inputs={"quality": "draft"}, number=2)
    said = answers(*passes)
    assert "The 2 passes took 80 s. Winnow saved about 80 s" in said["Speed"]
    assert "Probably visibly different" in said["Closeness"] and "for pass 2." in said["Closeness"]
    assert "Pass 2: For a closer result, set quality to balanced" in said["What to try"]
    assert [one.title for one in passes] == [
        "Pass 1: KSampler, quality balanced, int8, 4 steps",
        "Pass 2: KSampler, quality draft, fp8, 4 steps",
    ]


@pytest.mark.parametrize(
    ("calls", "notes", "fell_back"),
    [
        ([], [], False),
        ([], ["dense_layers names 99, but this model's layers are 0 to 7."], False),
        ([CallRecord(0, 0, Route.PASSED_THROUGH, reason=Reason.KERNEL_FAILED)], [], True),
        ([], ["This GPU has no FP8, so int8 ran in its place."], True),
    ],
)
def test_the_figures_say_whether_anything_fell_back_and_any_warning_comes_first(calls, notes, fell_back):
    report = Report((a_pass(sparse(), *calls, notes=notes),))
    assert figures(report)["fell_back"] == fell_back == bool(figures(report)["passes"][0]["fallbacks"])
    assert report.answers[0].label == ("Warning" if calls or notes else "Speed")


def test_times_on_two_gpus_are_not_added_up():
    on_each = [sparse(device=torch.device("cuda", index)) for index in (0, 1)]
    assert answers(a_pass(*on_each))["Speed"] == answers(a_pass(sparse()))["Speed"]


def test_compiling_and_loading_are_given_apart_and_a_gain_that_they_ate_is_not_claimed_for_this_run():
    said = answers(a_pass(sparse(), warm_up_seconds=60, sampler={"seconds": 100, "loading_seconds": 12}))["Speed"]
    assert "Probably 2x the speed once warmed up" in said
    assert "another 12 s to load the model and 60 s to compile" in said


@pytest.mark.parametrize(("quality", "unused"), [("high", True), ("custom", False)])
def test_a_density_that_the_quality_overrules_is_a_detail_and_no_warning(quality, unused):
    one = a_pass(sparse(), inputs={"quality": quality, "density": 0.5})
    assert any("density 0.5 was unused" in line for line in one.lines) == unused and not one.warnings


def test_only_an_error_over_its_limit_gets_the_alarm_colour():
    cells = {(1, 0): 0.079, (0, 1): 0.09, (1, 1): math.nan}
    calls = [sparse(step=step, layer=layer, error=error) for (step, layer), error in cells.items()]
    _, errors = heat_maps(a_pass(dense(), *calls, inputs={"quality": "custom", "error_limit": 0.08}))
    assert [errors.image.getpixel(spot)[:3] for spot in [(0, 0), (0, 1), (1, 1)]] == [DENSE, OVER_LIMIT, OVER_LIMIT]
    assert errors.image.getpixel((1, 0))[:3] == pytest.approx(TEAL, abs=3)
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
    assert json.loads(json.dumps(figures(report), allow_nan=False))["finished"] == report.finished
    assert all((one.speed.attention_share or 0) <= 1 + 1e-9 for one in passes)
    assert draw_report(replace(report, passes=report.passes[:1])).height > 0


@pytest.mark.parametrize("title", ["Высокий шум", "Χαμηλός", "דגימה ראשונה", "高噪声采样器", "สุ่ม", "🎬 café"])
def test_no_character_of_a_title_is_drawn_as_a_box(title):
    (line,) = lettering.typeset(f"Pass 1: {title}, draft", 900)
    drawn = [(character, font) for _, piece, font in line for character in piece if character != " "]
    assert all(bytes(font.getmask(one)) != bytes(font.getmask(lettering.NO_CHARACTER)) for one, font in drawn)
    assert line[0][1].startswith("Pass 1: ") and line[-1][1].endswith(", draft")


def test_a_title_is_drawn_with_a_system_font_that_has_its_letters_and_long_text_is_broken_into_lines():
    if not any(map(lettering._system_font, lettering.SYSTEM_FONTS)):
        pytest.skip("This system has none of the usual fonts.")
    lines = lettering.typeset("Высокий шум " * 30, 400)
    assert "".join(piece for line in lines for _, piece, _ in line) == "Высокий шум " * 30
    assert all(left + font.getlength(piece.rstrip()) <= 402 for line in lines for left, piece, font in line)


def test_a_node_inside_a_bypassed_subgraph_is_called_bypassed_by_that_subgraphs_title(comfyui):
    from winnow_attention.patches.reporting.prompt import Workflow

    inner = {"id": "inner", "name": "Speed-ups", "nodes": [{"type": "WinnowAttention", "mode": 0}, {"type": "inner"}]}
    nodes = [{"type": "inner", "mode": 4}, {"type": "inner", "mode": 0}, {"type": "KSampler", "mode": 4}]
    workflow = {"id": "mine", "nodes": nodes, "definitions": {"subgraphs": [inner]}}
    assert Workflow.of({"workflow": workflow}) == ("mine", ("Speed-ups",))
    assert Workflow.of({"workflow": "any text"}) == Workflow.of([1]) == Workflow.of(None) == (None, ())


def test_the_manual_and_the_help_pages_give_the_same_thresholds_as_the_code():
    pages = ("docs/nodes.md", "web/docs/WinnowCompare.md")
    manual, compare = ((PACK / name).read_text(encoding="utf-8") for name in pages)
    for grade in GRADES[:-1]:
        assert f"| {grade.words} | {grade.max_error} | {grade.min_psnr} dB |" in manual
        assert re.search(rf"\| {grade.min_psnr} [^|]*\| {grade.words} \|", compare)
