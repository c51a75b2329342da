"""Samples the demo's clip dense and with each sparse method, and reports time, fidelity and what the calls did."""

import logging
import time
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import comfy.model_management
import comfy.sample
import torch
from comfy.model_patcher import ModelPatcher
from torch import Tensor

from ...nodes import WinnowAttention, WinnowDemoDecode, WinnowDemoModel
from ...nodes.demo import PIXELS_PER_TOKEN
from ...patches.install import last_record
from ...report.compare import Comparison
from ...report.heatmap import draw_report
from ...report.passes import PassReport
from ...report.summary import Report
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
# Two cores sample this in half a minute. So short a clip has few blocks, and needs a larger share of them: the guard
# would give clustered still more, so it is off, and the two methods compute as many.
CPU_INPUTS = {"quality": "custom", "density": 0.2, "error_limit": 0.0}
CPU_SCENE = Scene(128, 64, 8, clips=1, steps=10, node_inputs=CPU_INPUTS)
METHODS = ("sla", "clustered")
# One dense step and one sparse, so that every kernel is compiled before the clock starts.
WARM_UP_STEPS, WARM_UP_INPUTS = 2, {"start_percent": 0.0, "dense_steps": "0"}


@torch.inference_mode()
def compare(out: Path, steps: int | None, seed: int) -> None:
    logging.getLogger("winnow").setLevel(logging.ERROR)  # the report says what the log lines would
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

    def timed(model: ModelPatcher, warm_up: ModelPatcher) -> tuple[Tensor, float]:
        if on_gpu:
            _sample(warm_up, conditioning, latent, WARM_UP_STEPS, seed)
            torch.cuda.synchronize(device)
        start = time.perf_counter()
        frames = _sample(model, conditioning, latent, steps, seed)
        return frames, time.perf_counter() - start

    _say("Sampling without Winnow...")
    reference, plain_seconds = timed(plain, plain)
    results = [f"{'dense':<10} {plain_seconds:.2f} s"]
    clips = {f"Dense, without Winnow: {plain_seconds:.2f} s": reference[: scene.frames]}
    differences = []
    passes: list[PassReport] = []
    for method in METHODS:
        _say(f"Sampling with {method}..." + (" The first run compiles its kernels, which is not timed." * on_gpu))
        inputs = scene.node_inputs | {"method": method, "min_tokens": 0}  # or so small a model would stay dense
        patched = WinnowAttention.execute(plain, **inputs)[0]
        clip, seconds = timed(patched, WinnowAttention.execute(plain, **inputs | WARM_UP_INPUTS)[0])
        comparison = Comparison.of(reference, clip)
        psnr = comparison.psnr
        results.append(f"{method:<10} {seconds:.2f} s ({plain_seconds / seconds:.2f}x the speed), PSNR {psnr:.1f} dB")
        clips[f"{method}: {seconds:.2f} s, {psnr:.1f} dB"] = clip[: scene.frames]
        differences.append((4 * (clip - reference)[: scene.frames].abs()).clamp(max=1))
        record = last_record(patched)
        assert record is not None
        one = PassReport.of(record, "the toy model")
        speed = replace(one.speed, sampling=seconds, compiling=0.0, reference=plain_seconds)  # both timed whole
        passes.append(replace(one, number=len(passes) + 1, speed=speed, comparison=comparison))

    _say("\n".join(["", *(f"{Report((one,)).text}\n" for one in passes), *results]))
    errors = {f"{method} minus dense, x4": clip for method, clip in zip(METHODS, differences, strict=True)}
    save_comparison(clips, errors, out / "comparison.png")
    save_animation(clips, errors, out / "comparison.webp")
    draw_report(Report(tuple(passes)), totals=False).save(out / "report.png")
    _say(f"\nWrote comparison.png, comparison.webp and report.png in {out}")


def _sample(model: ModelPatcher, conditioning: Any, latent: dict[str, Any], steps: int, seed: int) -> Tensor:
    """What KSampler and the decode node do. Frames come back on the CPU, so the GPU has finished by then."""
    empty = latent["samples"]
    noise = comfy.sample.prepare_noise(empty, seed)
    samples = comfy.sample.sample(
        model, noise, steps, 1.0, "euler", "simple", conditioning, conditioning, empty, seed=seed
    )
    return WinnowDemoDecode.execute({"samples": samples})[0].cpu()


def _say(text: str) -> None:
    print(text, flush=True)
