"""Train the toy model by flow matching on procedural clips. The shipped weights took 450 s on an H100.

python -m winnow_attention.demo.train OUTPUT.safetensors SECONDS
"""

import argparse
import copy
import random
import time
from collections import defaultdict
from collections.abc import Callable
from typing import TypeVar, cast

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from .model import ToyWan, encode

SHORT = [(16, (8, 16, 16)), (8, (8, 16, 28)), (8, (12, 20, 16))]  # (batch, token grid)
LONG = [(4, (12, 24, 28)), (2, (16, 32, 32)), (1, (21, 30, 52)), (4, (21, 16, 24)), (4, (5, 30, 52))]

Model = TypeVar("Model", bound=torch.nn.Module)


def clips(batch: int, grid: tuple[int, int, int], device: str) -> Tensor:
    """Striped shapes moving over a panning, cloudy background: (batch, frames, 3, height, width) in [0, 1]."""

    def uniform(low: float, high: float, channels: int = 1) -> Tensor:
        return torch.empty(batch, 1, channels, 1, 1, device=device).uniform_(low, high)

    frames, height, width = grid[0], 4 * grid[1], 4 * grid[2]
    t = torch.arange(frames, device=device).view(1, -1, 1, 1, 1) - frames / 2
    y = torch.arange(height, device=device).view(1, 1, 1, -1, 1)
    x = torch.arange(width, device=device).view(1, 1, 1, 1, -1)
    panned = torch.broadcast_tensors(x + uniform(-2, 2) * t, y + uniform(-1, 1) * t)
    points = torch.stack(panned, dim=-1).view(batch, -1, width, 2) / 256 - 0.5

    def octave(cells: int) -> Tensor:
        return F.grid_sample(torch.randn(batch, 1, cells, cells, device=device), points, "bicubic", align_corners=True)

    clouds = (octave(16) + 0.6 * octave(48) + 0.4 * octave(128)).view(batch, frames, 1, height, width)
    video = torch.lerp(uniform(0, 0.5, 3), uniform(0.3, 1, 3), clouds.sigmoid())
    palette = [(uniform(0, 1, 3), uniform(0, 1, 3)) for _ in range(2)]  # shared, so distant shapes inform each other
    for index in range(2 + height * width // 3000):
        dx = x - uniform(0, width) - uniform(-3, 3) * t
        dy = y - uniform(0, height) - uniform(-3, 3) * t
        angle = uniform(0, 6.3) + uniform(-0.1, 0.1) * t
        u, v = dx * angle.cos() + dy * angle.sin(), dy * angle.cos() - dx * angle.sin()
        distance = torch.where(uniform(0, 1) < 0.5, torch.hypot(u, v), torch.maximum(u.abs(), v.abs()))
        stripes = torch.lerp(*palette[index % 2], (4 * (u * uniform(0.2, 0.6)).sin()).sigmoid())
        video = torch.lerp(video, stripes, (uniform(9, 20) - distance).clamp(0, 1))
    return video


def orthogonalise(updates: Tensor) -> Tensor:
    """Muon's Newton-Schulz iteration over a stack of equally shaped matrices."""
    tall = updates.shape[1] > updates.shape[2]
    x = (updates.mT if tall else updates).bfloat16()
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (-4.775 * gram + 2.0315 * gram @ gram) @ x
    return (x.mT if tall else x).float()


def is_matrix(name: str, parameter: Tensor) -> bool:
    return name.startswith("blocks") and name.endswith("weight") and parameter.ndim == 2


def fit(model: Model, loss_at: Callable[[float], Tensor], seconds: float, adam_rate: float) -> Model:
    """Muon on the blocks' matrices and Adam on the rest. Gives the moving average. `loss_at` takes the progress."""
    average = copy.deepcopy(model)
    matrices: dict[torch.Size, list[Tensor]] = defaultdict(list)
    others: list[Tensor] = []
    for name, parameter in model.named_parameters():
        (matrices[parameter.shape] if is_matrix(name, parameter) else others).append(parameter)
    momentum = {shape: group[0].new_zeros(len(group), *shape) for shape, group in matrices.items()}
    adam = torch.optim.AdamW(others, betas=(0.9, 0.99), weight_decay=0, fused=True)
    start, step = time.monotonic(), 0
    while (progress := (time.monotonic() - start) / seconds) < 1:
        rate = min((step + 1) / 200, 1, 2 * (1 - progress))
        loss = loss_at(progress)
        model.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        adam.param_groups[0]["lr"] = adam_rate * rate
        adam.step()
        with torch.no_grad():
            for shape, group in matrices.items():
                gradient = torch.stack([cast(Tensor, parameter.grad) for parameter in group])
                update = orthogonalise(gradient.lerp(momentum[shape].lerp_(gradient, 0.05), 0.95))
                torch._foreach_mul_(group, 1 - 1e-4 * rate)
                torch._foreach_add_(group, update.unbind(), alpha=-8e-3 * rate)
            torch._foreach_lerp_(list(average.parameters()), list(model.parameters()), 0.005)
        if step % 500 == 0:
            print(f"step {step} progress {progress:.2f} loss {loss.item():.4f}", flush=True)
        step += 1
    return average


def train(seconds: float, device: str) -> ToyWan:
    model = ToyWan().to(device)

    def loss_at(progress: float) -> Tensor:
        batch, grid = random.choice(SHORT if random.random() > 1.2 * progress - 0.2 else LONG)
        clean = encode(clips(batch, grid, device))
        noise = torch.randn_like(clean)
        sigma = (1.3 * torch.randn(batch, device=device) + 1.2).sigmoid()
        with torch.autocast(device, torch.bfloat16):
            predicted = model(torch.lerp(clean, noise, sigma.view(-1, 1, 1, 1, 1)), sigma)
        return F.mse_loss(predicted.float(), noise - clean)

    return fit(model, loss_at, seconds, adam_rate=1.5e-3)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train the toy model on procedural clips.")
    parser.add_argument("output", help="the safetensors file to write")
    parser.add_argument("seconds", type=float, help="how long to train")
    args = parser.parse_args()
    trained = train(args.seconds, "cuda" if torch.cuda.is_available() else "cpu")
    save_file({name: value.half().contiguous() for name, value in trained.state_dict().items()}, args.output)


if __name__ == "__main__":
    main()
