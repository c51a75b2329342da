"""WinnowReport."""

import json
import sys
import time
from dataclasses import replace
from typing import Any

import numpy
import torch
from comfy_api.latest import io

from ..patches.history import running_report
from ..patches.reporting.finished import earlier_panel
from ..patches.reporting.prompt import Workflow
from ..report.heatmap import draw_report
from ..report.panel import report_panel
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
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        """Never fails: the latent that passes through may have taken an hour."""
        text, image = FAILED, torch.zeros(1, 64, 64, 3)
        panel: dict[str, Any] = {"answers": [{"label": "Winnow", "sentences": [FAILED], "tone": "warning"}]}
        with log_and_ignore("make the report"):
            workflow = Workflow.of(cls.hidden and cls.hidden.extra_pnginfo)
            report = replace(running_report(), bypassed=workflow.bypassed)
            text, panel = report.text, report_panel(report) | {"time": time.time()}
            image = torch.from_numpy(numpy.array(draw_report(report)))[None] / 255
            if workflow.id is not None:
                panel["earlier"] = earlier_panel(sys.modules["server"].PromptServer.instance.prompt_queue, workflow)
        # As text, since ComfyUI's queue counts every object in a node's `ui` as one of its files.
        return io.NodeOutput(latent, text, image, ui={"text": [text], "winnow": [json.dumps(panel)]})
