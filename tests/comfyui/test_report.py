"""WinnowReport: which passes it holds, and what its picture shows."""

import math
import uuid

import numpy
import pytest
import torch

from winnow_attention.demo.model import LAYERS
from winnow_attention.report.heatmap import DENSE, colour_of, draw_report
from winnow_attention.report.passes import Cell, PassReport, Report


@pytest.fixture
def prompt(comfyui, tmp_path, monkeypatch):
    """A function that gives the context in which the host runs a new prompt's nodes."""
    import folder_paths
    from comfy_execution.utils import CurrentNodeContext

    monkeypatch.setattr(folder_paths, "temp_directory", str(tmp_path))
    return lambda: CurrentNodeContext(str(uuid.uuid4()), "1")


def report_on(latent):
    from winnow_attention.nodes import WinnowReport

    return WinnowReport.execute(latent)


def test_it_passes_the_latent_on_and_shows_each_pass_in_order(toy, prompt, tmp_path):
    from winnow_attention.patches.history import latest_report

    with prompt():
        toy.sample(toy.patch(dense_steps="0", dense_layers="0-5"), steps=2)
        toy.sample(toy.patch(sparsity=False), steps=1)
        output = report_on(toy.latent)
    latent, text, image = output.result

    assert latent is toy.latent
    first, second = text.split("\n\n")
    assert first.startswith("Pass 1: WAN21, 2 steps") and "2 sparse" in first and "Audited error" in first
    assert second.startswith("Pass 2: WAN21, 1 step\nWinnow did nothing")
    assert (image.ndim, image.shape[3], image.dtype) == (4, 3, torch.float32) and 0.5 < image.max() <= 1
    assert output.ui["text"] == (text,) == (latest_report().text,)
    assert (tmp_path / output.ui["images"][0]["filename"]).is_file()
    cells = latest_report().passes[0].cells
    assert len(cells) == 2 * LAYERS
    assert [spot for spot, cell in cells.items() if cell] == [(1, 6), (1, 7)]


def test_another_prompts_passes_are_left_out(toy, prompt):
    with prompt():
        toy.sample(toy.patch(sparsity=False), steps=1)
    with prompt():
        assert "no sampler before this node" in report_on(toy.latent)[1]


def test_a_loop_of_passes_keeps_only_the_latest(prompt):
    from winnow_attention.patches.history import KEPT_PASSES, file_pass, latest_report

    with prompt():
        for steps in range(1, 201):
            file_pass(PassReport("model", steps, 1, (), (), {}))
    assert len(latest_report().passes) == KEPT_PASSES
    assert latest_report().text.endswith("Pass 200: model, 200 steps")


def test_a_fault_in_drawing_still_passes_the_latent_and_the_text(toy, prompt, monkeypatch):
    monkeypatch.setattr("winnow_attention.nodes.report.draw_report", lambda report: 1 / 0)
    with prompt():
        latent, text, _ = report_on(toy.latent).result
    assert latent is toy.latent and "Winnow did nothing" in text


def test_the_picture_has_steps_across_and_layers_down_and_takes_a_nan():
    cells = {(0, 0): None, (1, 0): Cell(0.1, 0.03), (0, 1): Cell(0.4, 0.1), (1, 1): Cell(0.2, math.nan)}
    pixels = numpy.array(draw_report(Report((PassReport("model", 2, 2, (), (), cells),))))
    density, error = numpy.split(pixels, 2, axis=1)

    def centre(panel, colour):
        return numpy.median(numpy.argwhere((panel == colour).all(2)), axis=0)  # row, column

    corner = centre(density, DENSE)
    assert centre(density, colour_of(0.1, 0.4)) - corner == pytest.approx([0, 185], abs=4)
    assert centre(density, colour_of(0.4, 0.4)) - corner == pytest.approx([120, 0], abs=4)
    assert centre(error, colour_of(0.03, 0.1)) - centre(error, DENSE) == pytest.approx([0, 185], abs=4)
