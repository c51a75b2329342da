"""WinnowReport."""

import sys
from typing import Any, NamedTuple

import numpy
import torch
from comfy_api.latest import io, ui
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]
from torch import Tensor

from ..patches.history import running_report
from ..report.heatmap import draw_report
from ..sampling.errors import log_and_ignore

FAILED = "Winnow could not make its report. Start ComfyUI with --verbose to see why."


class Shown(NamedTuple):
    text: str
    image: Tensor  # (1, height, width, RGB) in [0, 1]
    ui: dict[str, Any]


def show_report() -> Shown:
    """Never fails: the latent that passes through the node may have taken an hour."""
    text, image, preview = FAILED, torch.zeros(1, 64, 64, 3), {}
    with log_and_ignore("make the report"):
        report = running_report()
        text = report.text
        image = torch.from_numpy(numpy.array(draw_report(report)))[None] / 255
        preview = ui.PreviewImage(image).as_dict()
    with log_and_ignore("show the report's text"):
        _write_on_node(text)
    return Shown(text, image, preview | {"text": (text,)})


def _write_on_node(text: str) -> None:
    """The frontend shows a `text` output only on nodes that it knows by name, but progress text on any."""
    if "server" in sys.modules and (context := get_executing_context()) is not None:
        server = sys.modules["server"].PromptServer.instance
        server.send_progress_text(text, context.node_id, server.client_id)


class WinnowReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowReport",
            display_name="Winnow Report",
            category="Winnow",
            description="Shows what Winnow did in each sampling pass so far: paths, density, measured error and time.",
            inputs=[io.Latent.Input("latent", tooltip="From the last sampler, so that the report comes after it.")],
            outputs=[
                io.Latent.Output(display_name="latent", tooltip="The same latent, unchanged."),
                io.String.Output(display_name="text", tooltip="The report in words, for up to 64 passes."),
                io.Image.Output(
                    display_name="image", tooltip="Density and error by layer and step, of up to 8 passes."
                ),
            ],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        shown = show_report()
        return io.NodeOutput(latent, shown.text, shown.image, ui=shown.ui)
