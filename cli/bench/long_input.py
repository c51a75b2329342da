"""The toy model's activations on a clip many times as long as the reference's."""

import math

import torch
from torch import Tensor

from ...demo.model import HEAD_DIM, LAYERS, encode, load_toy, sample_batch, sdpa
from ..progress import say
from .inputs import LONG, SAMPLED_STEPS, Input, Shape, toy_grid

GPU_REPEATS, CPU_REPEATS = 10, 2
TAKEN_LAYERS = (0, 1, 3, 4, 6, LAYERS - 1)  # one head of each: layers differ much in how sparse they are
SIGMA = 8 / 9  # halfway through the sampler's steps


def make_long_input(device: torch.device) -> tuple[Input, list[Tensor]]:
    """q, k and v as `make_tensors` gives them. It takes one forward of the long clip, where sampling would take ten."""
    say(f"Making the {LONG} input")
    model, grid = load_toy(device), toy_grid(device)
    repeats = GPU_REPEATS if device.type == "cuda" else CPU_REPEATS
    clean = encode(sample_batch(model, grid, [0], SAMPLED_STEPS)).repeat(1, 1, repeats, 1, 1)
    noise = torch.randn(clean.shape, generator=torch.Generator(device).manual_seed(1), device=device)
    shape = Shape(1, repeats * math.prod(grid), len(TAKEN_LAYERS), HEAD_DIM)
    tensors = [torch.empty(tuple(shape), device=device, dtype=torch.bfloat16) for _ in "qkv"]

    def capture(q: Tensor, k: Tensor, v: Tensor, layer: int) -> Tensor:
        if layer in TAKEN_LAYERS:
            place = TAKEN_LAYERS.index(layer)
            for joined, x in zip(tensors, (q, k, v), strict=True):
                joined[:, :, place] = x[:, :, place % x.shape[2]]
        return v if layer == TAKEN_LAYERS[-1] else sdpa(q, k, v, layer)  # nothing reads the last one's output

    with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
        model(clean.lerp(noise, SIGMA), torch.tensor([SIGMA], device=device), capture)
    note = (
        f"the reference clip {repeats} times in a row, under fresh noise as at step {SAMPLED_STEPS // 2} of "
        f"{SAMPLED_STEPS}; one head from each of layers {', '.join(map(str, TAKEN_LAYERS))} of one dense forward"
    )
    return Input(LONG, shape, note), tensors
