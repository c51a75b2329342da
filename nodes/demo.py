"""The toy video model's two nodes, which let a workflow try Winnow with no download."""

from typing import Any

from comfy_api.latest import io

from ..patches.toy import PIXELS_PER_TOKEN, decode_frames, empty_conditioning, empty_latent, load_model


class WinnowDemoModel(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size = "In pixels. A token is 4x4 pixels, so 8 frames of 128x64 are 4,096 tokens."
        pixels = {"min": 16, "max": 512, "step": PIXELS_PER_TOKEN, "tooltip": size}
        return io.Schema(
            node_id="WinnowDemoModel",
            display_name="Winnow Demo Model",
            category="Winnow/demo",
            description="A tiny video model of moving shapes, laid out like Wan. Sample with euler, simple and CFG 1.",
            inputs=[
                io.Int.Input("width", default=128, **pixels),
                io.Int.Input("height", default=64, **pixels),
                io.Int.Input("frames", default=8, min=1, max=64, tooltip="It was trained on up to 21."),
            ],
            outputs=[
                io.Model.Output(tooltip="5.8M parameters, in 8 layers. It runs on a CPU."),
                io.Conditioning.Output(tooltip="For both positive and negative: the model takes no prompt."),
                io.Latent.Output(tooltip="An empty latent of this size."),
            ],
        )

    @classmethod
    def execute(cls, width: int, height: int, frames: int) -> io.NodeOutput:
        return io.NodeOutput(load_model(), empty_conditioning(), empty_latent(width, height, frames))


class WinnowDemoDecode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="WinnowDemoDecode",
            display_name="Winnow Demo Decode",
            category="Winnow/demo",
            description="Turns the demo model's latent into frames. That model has no VAE.",
            inputs=[io.Latent.Input("latent", tooltip="Sampled from Winnow Demo Model.")],
            outputs=[io.Image.Output(tooltip="One image for each frame: 8 of 128x64 at the default size.")],
        )

    @classmethod
    def execute(cls, latent: dict[str, Any]) -> io.NodeOutput:
        return io.NodeOutput(decode_frames(latent))
