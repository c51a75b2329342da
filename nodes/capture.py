"""WinnowCapture. Saved workflows hold widget values by position: only ever append an input, and make it optional."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io

from ..patches.capture.request import DEFAULT_PREFIX, MOST_MEGABYTES, CaptureRequest, Prefix
from ..patches.history import running_signature
from ..sampling.index_list import IndexList

# Four calls, without the first and last layers or the step of pure noise, which are not typical.
LAYERS, STEPS = "1, -2", "1, -1"
MEGABYTES = 4096  # holds them for Wan 14B at 32,760 tokens


class WinnowCapture(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        how = "such as 0-2, 7, -1. -1 is the last, and empty is all."
        return io.Schema(
            node_id="WinnowCapture",
            display_name="Winnow Capture",
            category="Winnow",
            description="Saves a few of the model's attention calls, so that winnow bench can measure every preset on "
            "them, or for a bug report. The render stays the same. After a run, the node says what it saved.",
            search_aliases=["save attention", "benchmark"],
            inputs=[
                io.Model.Input("model", tooltip="The model to capture from. It is left unchanged."),
                io.String.Input("layers", default=LAYERS, optional=True, tooltip=f"Layers to save, {how}"),
                io.String.Input("steps", default=STEPS, optional=True, tooltip=f"Steps to save them at, {how}"),
                io.String.Input(
                    "filename_prefix",
                    default=DEFAULT_PREFIX,
                    optional=True,
                    tooltip="Folders and the start of the files' names, inside ComfyUI's output folder. Nothing is "
                    "overwritten.",
                ),
                io.Int.Input(
                    "max_megabytes",
                    default=MEGABYTES,
                    optional=True,
                    min=1,
                    max=MOST_MEGABYTES,
                    tooltip="The size limit: saving stops before this node's files pass it, over all runs until an "
                    "input changes. A call of Wan 14B at 480p and 81 frames takes 1,006 MB. Of a call that is larger "
                    "than the limit, the heads that fit are saved.",
                ),
            ],
            outputs=[io.Model.Output(tooltip="A clone of the model that saves these calls while it is sampled.")],
        )

    @classmethod
    def validate_inputs(
        cls, layers: str | None = None, steps: str | None = None, filename_prefix: str | None = None
    ) -> bool | str:
        """Refuse bad text when the prompt is queued. A linked input is None here, and `execute` checks it."""
        try:
            IndexList.parse(layers or "", "layers")
            IndexList.parse(steps or "", "steps")
            if filename_prefix is not None:
                Prefix.parse(filename_prefix)
        except ValueError as error:
            return str(error)
        return True

    @classmethod
    def execute(
        cls,
        model: ModelPatcher,
        layers: str = LAYERS,
        steps: str = STEPS,
        filename_prefix: str = DEFAULT_PREFIX,
        max_megabytes: int = MEGABYTES,
    ) -> io.NodeOutput:
        from ..patches.install import capture

        request = CaptureRequest.from_inputs(layers, steps, filename_prefix, max_megabytes)
        return io.NodeOutput(capture(model, replace(request, node=running_signature())))
