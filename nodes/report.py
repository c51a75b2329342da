"""WinnowReport."""

from typing import Any

from comfy_api.latest import io

from ..patches.show import show_report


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
