"""The toy video model in ComfyUI's types: MODEL, CONDITIONING, LATENT and IMAGE."""

from typing import Any

import comfy.latent_formats
import comfy.sd
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ..demo.model import CHANNELS, decode, latent_shape
from ..demo.wan_checkpoint import TEXT_DIM, wan_state_dict

PIXELS_PER_TOKEN = 4
TEXT_TOKENS = 7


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
