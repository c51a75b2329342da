"""WinnowCompare."""

import json
from dataclasses import asdict
from typing import Any

from comfy_api.latest import io, ui
from torch import Tensor

from ..report.compare import Comparison, side_by_side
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
    def execute(cls, reference: Tensor, result: Tensor) -> io.NodeOutput:
        comparison = Comparison.of(reference, result)
        images, worst = side_by_side(reference, result), comparison.worst_frame
        panel: dict[str, Any] = {"answers": [asdict(answer) for answer in comparison.answers]}
        with log_and_ignore("save the comparison's preview"):
            (file,) = ui.PreviewImage(images[worst : worst + 1]).values
            caption = f"The worst frame, {worst + 1} of {len(images)}. " * (len(images) > 1) + "Click to enlarge."
            panel["picture"] = {"file": file, "caption": caption}
        return io.NodeOutput(images, comparison.text, ui={"text": [comparison.text], "winnow": [json.dumps(panel)]})
