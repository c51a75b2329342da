"""WinnowCompare."""

import json
import logging
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..patches.history import file_comparison, latest_report, watch_samplers
from ..report.compare import Comparison
from ..report.figures import figures
from ..report.side_by_side import LazyClip, side_by_side
from ..sampling.errors import log_and_ignore


class WinnowCompare(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowCompare",
            display_name="Winnow Compare",
            category="Winnow",
            description="Puts two clips side by side with their difference, and says how close they are. Render one "
            "seed with and without Winnow Attention to choose a quality.",
            search_aliases=["psnr", "side by side", "compare videos", "difference"],
            inputs=[
                io.Image.Input("reference", tooltip="The frames of the clip made without Winnow."),
                io.Image.Input("result", tooltip="The frames of the same seed, size and length made with Winnow."),
            ],
            outputs=[
                io.Image.Output(display_name="images", tooltip="For each frame: reference, result and difference."),
                io.String.Output(display_name="text", tooltip="How close they are, and the PSNR behind that."),
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: Any) -> None:
        """ComfyUI asks this before any node runs, which is in time to watch the reference's sampler."""
        watch_samplers()

    @classmethod
    def execute(cls, reference: Tensor, result: Tensor) -> io.NodeOutput:
        comparison = Comparison.of(reference, result)
        picture, answers, numbers = None, [comparison.answer], []
        with log_and_ignore("save the comparison's preview"):
            worst = slice(comparison.worst_frame, comparison.worst_frame + 1)
            (file,) = ui.PreviewImage(side_by_side(reference[worst], result[worst])).values
            which = f"The worst frame, {worst.stop} of {comparison.frames}. " * (comparison.frames > 1)
            picture = {"file": file, "caption": f"{which}Click to enlarge."}
        with log_and_ignore("report a comparison"):
            answers = file_comparison(comparison, picture, cls.hidden and cls.hidden.extra_pnginfo)
            numbers = [json.dumps(figures(latest_report()))]
        text = "\n".join(answer.text for answer in answers)
        logging.getLogger("winnow").info("Winnow Compare: %s", text)
        return io.NodeOutput(LazyClip.of(reference, result), text, ui={"text": [text], "winnow": numbers})
