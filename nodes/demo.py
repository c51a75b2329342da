"""The toy video model's two nodes, which let a workflow try Winnow with no download."""

from typing import Any

import comfy.latent_formats
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from comfy_api.latest import io
from torch import Tensor

from ..demo.model import CHANNELS, decode, latent_shape
from ..demo.wan_checkpoint import TEXT_DIM, wan_state_dict

PIXELS_PER_TOKEN = 4
TEXT_TOKENS = 7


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


def load_model() -> ModelPatcher:
    return comfy.sd.load_diffusion_model_state_dict(wan_state_dict())


def empty_conditioning() -> list[list[Any]]:
    return [[torch.zeros(1, TEXT_TOKENS, TEXT_DIM), {}]]


def empty_latent(width: int, height: int, frames: int) -> dict[str, Any]:
    """Sizes are in pixels, and round down to whole tokens."""
    if frames < 1 or min(width, height) < PIXELS_PER_TOKEN:
        raise ValueError(f"A clip of {width}x{height} pixels and {frames} frames is empty. Try 128x64 and 8 frames.")
    return {"samples": torch.zeros(latent_shape((frames, height // PIXELS_PER_TOKEN, width // PIXELS_PER_TOKEN)))}


def decode_frames(latent: dict[str, Any]) -> Tensor:
    """(frames, height, width, RGB) in [0, 1]; the clips of a batch follow one another."""
    samples = latent["samples"]
    if samples.ndim != 5 or samples.shape[1] != CHANNELS:
        raise ValueError(
            f"A latent of shape {tuple(samples.shape)} is not from Winnow Demo Model. Decode it with its own VAE."
        )
    # The sampler has applied the statistics of Wan's VAE, which this model never had.
    clips = decode(comfy.latent_formats.Wan21().process_in(samples.float()))
    return clips.flatten(0, 1).movedim(1, -1)
