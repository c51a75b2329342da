"""Samples the demo's clip both ways, and reports time, fidelity and the paths that the calls took."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...nodes import WinnowAttention, WinnowDemoDecode, WinnowDemoModel
from ...patches import record
from ...patches.install import last_record
from ...patches.summary import describe_path
from ...patches.toy import PIXELS_PER_TOKEN
from .pictures import save_animation, save_comparison


@dataclass(frozen=True)
class Scene:
    width: int
    height: int
    frames: int
    clips: int  # sampled as one batch; the first is drawn
    steps: int
    node_inputs: dict[str, Any]

    @property
    def tokens(self) -> int:
        return self.frames * self.width * self.height // PIXELS_PER_TOKEN**2


# As many tokens as 81 frames of Wan at 480p. The toy has 2 heads where Wan has 12 or 40: with one clip, a fast GPU
# would only wait for Python.
GPU_SCENE = Scene(208, 120, 21, clips=8, steps=20, node_inputs={})
# Two cores sample this in about a minute. So short a clip has few blocks, and needs a larger share of them.
CPU_SCENE = Scene(128, 64, 8, clips=1, steps=10, node_inputs={"min_tokens": 0, "quality": "high"})
WARM_UP_STEPS = 2  # one dense and one sparse, so that every kernel is compiled before the clock starts


@torch.inference_mode()
def compare(out: Path, steps: int | None, seed: int) -> None:
    device = comfy.model_management.get_torch_device()
    on_gpu = device.type == "cuda"
    scene = GPU_SCENE if on_gpu else CPU_SCENE
    steps = steps or scene.steps
    where = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    _say(
        f"The toy video model, a stand-in for a real one, on {where}: {scene.width}x{scene.height} pixels, "
        f"{scene.frames} frames, {scene.tokens:,} tokens, {steps} steps, a batch of {scene.clips}."
    )
    plain, conditioning, latent = WinnowDemoModel.execute(scene.width, scene.height, scene.frames).result
    latent = {"samples": torch.cat([latent["samples"]] * scene.clips)}
    patched = WinnowAttention.execute(plain, **scene.node_inputs)[0]

    def timed(model: ModelPatcher) -> tuple[Tensor, float]:
        if on_gpu:
            _sample(model, conditioning, latent, WARM_UP_STEPS, seed)
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        frames = _sample(model, conditioning, latent, steps, seed)
        return frames, time.perf_counter() - start

    _say("Sampling without Winnow...")
    reference, plain_seconds = timed(plain)
    _say("Sampling with Winnow..." + (" The first run compiles its kernels, which is not timed." if on_gpu else ""))
    clip, seconds = timed(patched)

    psnr = float(-10 * (clip - reference).square().mean().log10())
    _say(f"\nwithout Winnow  {plain_seconds:.2f} s")
    _say(f"with Winnow     {seconds:.2f} s ({plain_seconds / seconds:.2f}x the speed), PSNR {psnr:.1f} dB")
    _say_paths(patched)
    if not on_gpu:
        _say("On the CPU, plain PyTorch stands in for the kernels: this shows their result, not their speed.")
    reference, clip = reference[: scene.frames], clip[: scene.frames]
    clips = {
        f"Without Winnow: {plain_seconds:.2f} s": reference,
        f"With Winnow: {seconds:.2f} s, {psnr:.1f} dB": clip,
        "Difference, x4": (4 * (clip - reference).abs()).clamp(max=1),
    }
    save_comparison(clips, out / "comparison.png")
    save_animation(clips, out / "comparison.webp")
    _say(f"\nWrote {out / 'comparison.png'} and {out / 'comparison.webp'}")


def _sample(model: ModelPatcher, conditioning: Any, latent: dict[str, Any], steps: int, seed: int) -> Tensor:
    """What KSampler and the decode node do. Frames come back on the CPU, so the GPU has finished by then."""
    empty = latent["samples"]
    noise = comfy.sample.prepare_noise(empty, seed)
    samples = comfy.sample.sample(
        model, noise, steps, 1.0, "euler", "simple", conditioning, conditioning, empty, disable_pbar=True, seed=seed
    )
    return WinnowDemoDecode.execute({"samples": samples})[0].cpu()


def _say_paths(patched: ModelPatcher) -> None:
    run = last_record(patched)
    assert run is not None
    _say("attention calls:")
    for line in [*(describe_path(run, path) for path in record.Path), *run.notes]:
        _say(f"  {line}")


def _say(text: str) -> None:
    print(text, flush=True)
