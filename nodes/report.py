"""WinnowReport."""

import json
from typing import Any

import numpy
import torch
from comfy_api.latest import io

from ..patches.history import running_report, watch_samplers
from ..report.figures import figures
from ..report.heatmap import draw_report
from ..sampling.errors import log_and_ignore

FAILED = "Winnow could not make its report. Start ComfyUI with --verbose to see why."


class WinnowReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowReport",
            display_name="Winnow Report",
            category="Winnow",
            description="Says how much sooner the samplers finished with Winnow, how close the result is, and what to "
            "try next.",
            search_aliases=["time saved", "attention report"],
            inputs=[io.Latent.Input("latent", tooltip="From the last sampler, so that the report comes after it.")],
            outputs=[
                io.Latent.Output(display_name="latent", tooltip="The same latent, unchanged."),
                io.String.Output(display_name="text", tooltip="The report in words, for up to 64 passes."),
                io.Image.Output(display_name="image", tooltip="The report, with the heat maps of up to 8 passes."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> None:
        """ComfyUI asks this before any node runs, which is in time to watch a sampler that has no Winnow."""
        watch_samplers()

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        """Never fails: the latent that passes through may have taken an hour."""
        text, image, numbers = FAILED, torch.zeros(1, 64, 64, 3), []
        with log_and_ignore("make the report"):
            report = running_report(cls.hidden and cls.hidden.extra_pnginfo)
            # The figures go as text, since ComfyUI's queue counts every object in a node's `ui` as one of its files.
            text, numbers = report.text, [json.dumps(figures(report))]
            image = torch.from_numpy(numpy.array(draw_report(report)))[None] / 255
        return io.NodeOutput(latent, text, image, ui={"text": [text], "winnow": numbers})
