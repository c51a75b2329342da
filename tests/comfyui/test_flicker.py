"""Error that gathers in one frame shows as flicker, and error that gathers at an edge as a band."""

from statistics import fmean

from workflow_parts import GPU, decoded, denoised, psnr

from winnow_attention.demo.model import LAYERS
from winnow_attention.sampling.record import Route

STEPS = 4
ALLOWED_DROP = 6  # dB
STRIP = 4  # pixels: one token
BORDERS = {
    "top": (slice(STRIP), slice(None)),
    "bottom": (slice(-STRIP, None), slice(None)),
    "left": (slice(None), slice(STRIP)),
    "right": (slice(None), slice(-STRIP, None)),
}


def scores(clip, reference):
    """The mean of the frames' PSNRs, and the PSNR of each frame and of each border over all frames."""
    frames = {f"frame {n}": psnr(*pair) for n, pair in enumerate(zip(clip, reference, strict=True))}
    borders = {name: psnr(clip[:, y, x], reference[:, y, x]) for name, (y, x) in BORDERS.items()}
    return fmean(frames.values()), frames | borders


def sample_both_ways(toy, grid, **inputs):
    from winnow_attention.nodes import WinnowAttention
    from winnow_attention.nodes.demo import PIXELS_PER_TOKEN, empty_latent

    frames, rows, columns = grid
    latent = empty_latent(columns * PIXELS_PER_TOKEN, rows * PIXELS_PER_TOKEN, frames)["samples"]
    patched = WinnowAttention.execute(toy.model, **inputs)[0]
    clips = (decoded(denoised(model, latent, toy.conditioning, steps=STEPS)) for model in (patched, toy.model))
    return *clips, toy.record(patched)


def test_no_frame_or_border_is_far_worse_than_its_clip(toy):
    """On a GPU, the tokens of Wan at 720x1280x61. On the CPU, a size that takes seconds, and so is under min_tokens."""
    grid, inputs = ((16, 45, 80), {}) if GPU else ((8, 12, 20), {"min_tokens": 0})
    clip, reference, record = sample_both_ways(toy, grid, **inputs)
    sparse = record.on(Route.SPARSE)
    assert len(sparse) == STEPS * LAYERS
    assert fmean(entry.density for entry in sparse) < 0.5

    mean, parts = scores(clip, reference)
    print(f"{mean:.1f} dB;", ", ".join(f"{name} {score - mean:+.1f}" for name, score in parts.items()))
    assert mean > 25
    assert {name: score for name, score in parts.items() if not score > mean - ALLOWED_DROP} == {}
