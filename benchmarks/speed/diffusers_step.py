"""Whole steps of diffusers' Wan at the 1.3B size, with random weights: unpatched, and with `patch_diffusers`."""

import argparse

import torch
from diffusers import WanTransformer3DModel

from ...cli.bench.measure import now, require_finite
from ...diffusers_adapter.patch import patch_diffusers
from ..session import Row, Session
from .model_sizes import FIXED_DENSITY, MODELS, STEPS, ModelSize, served

NOTE = (
    "Random weights, so this shows speed and not quality; Winnow keeps balanced's density, and its audit runs. "
    "All layers, bf16, CFG 1, the mean of four steps after the first. VRAM is PyTorch's peak, in GB."
)


def run(session: Session, args: argparse.Namespace) -> None:
    size = MODELS["wan1.3b"] if session.on_gpu else MODELS["wan1.3b"].tiny()
    model = random_wan(size, session.device)
    with session.table("diffusers", NOTE) as table:
        unpatched = None
        with table.row(model="wan1.3b", name="unpatched") as row:
            row |= sample(model, size)
            unpatched = row["seconds"]
        with table.row(model="wan1.3b", name="winnow") as row:
            row |= _sample_with_winnow(model, size)
            row["speed"] = unpatched and unpatched / row["seconds"]


def random_wan(size: ModelSize, device: torch.device) -> WanTransformer3DModel:
    """Its weights have the types that `from_pretrained` gives them."""
    torch.manual_seed(0)
    with device:
        heads, width = size.config["num_heads"], size.config["ffn_dim"]
        model = WanTransformer3DModel(num_attention_heads=heads, ffn_dim=width, num_layers=size.layers).eval()
    for name, weight in model.named_parameters():
        if device.type == "cuda" and set(name.split(".")).isdisjoint(model._keep_in_fp32_modules):
            weight.data = weight.data.bfloat16()
    return model


def _sample_with_winnow(model: WanTransformer3DModel, size: ModelSize) -> Row:
    with patch_diffusers(model, **FIXED_DENSITY) as patch:
        sample(model, size)  # This compiles the kernels, those of a later step's plan included.
        row = sample(model, size)
    return row | served(patch.record, size.layers)


def sample(model: WanTransformer3DModel, size: ModelSize) -> Row:
    device, dtype = model.patch_embedding.weight.device, model.patch_embedding.weight.dtype
    torch.manual_seed(0)
    latent = torch.randn(size.latent, device=device)
    text, step_ends = torch.randn(1, *size.text, device=device, dtype=dtype), []
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    for timestep in torch.linspace(1000, 1000 / STEPS, STEPS, device=device):
        latent = latent - model(latent.to(dtype), timestep[None], text).sample / STEPS
        step_ends.append(now(device))
    require_finite(latent)
    row: Row = {"tokens": size.tokens, "seconds": (step_ends[-1] - step_ends[0]) / (STEPS - 1)}
    return row | {"vram": torch.cuda.max_memory_allocated() / 1e9 if device.type == "cuda" else None}
