"""Compares two clips: their PSNR, and a clip of the two beside their difference.

A clip is (frames, height, width, channels) in [0, 1]. Frames are handled one by one, as a clip can take gigabytes.
"""

import math
from dataclasses import dataclass
from statistics import fmean

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from .answer import Answer, counted
from .closeness import GRADES, grade_of_psnr

DIFFERENCE_GAIN = 4
CAPTIONS = ("Reference", "Result", f"Difference x{DIFFERENCE_GAIN}")
MIN_PANEL_WIDTH = 128  # pixels; a narrower clip is enlarged by a whole factor, to leave room for its caption
BACKGROUND, INK = (24, 24, 28), (235, 235, 235)


@dataclass(frozen=True)
class Comparison:
    squared_errors: tuple[float, ...]  # the mean of each frame; NaN where a pixel is not a number

    @classmethod
    def of(cls, reference: Tensor, result: Tensor) -> "Comparison":
        """Raises ValueError unless the clips have the same size and length."""
        _check_sizes(reference, result)
        return cls(tuple(float((_rgb(a) - _rgb(b)).square().mean()) for a, b in zip(reference, result, strict=True)))

    @property
    def psnr(self) -> float:
        return _psnr(fmean(self.squared_errors))

    @property
    def worst_frame(self) -> int:
        return int(torch.tensor(self.squared_errors).argmax())  # which takes NaN for the largest

    @property
    def answers(self) -> tuple[Answer, ...]:
        frames, worst = len(self.squared_errors), self.worst_frame
        if math.isnan(self.psnr):
            broken = f"Frame {worst + 1} has pixels that are not numbers, so one of the two renders failed."
            return (Answer("Closeness", "Cannot be measured", (broken,), "warning"),)
        if self.psnr == math.inf:
            check = (
                "If one clip should have used Winnow, check that Winnow Attention is not bypassed and that its model "
                "reaches that sampler. Winnow Report says what it did."
            )
            return Answer("Closeness", "Identical", ("Every pixel is the same.",)), Answer("What to try", "", (check,))
        grade = grade_of_psnr(self.psnr)
        figures = f"PSNR {self.psnr:.1f} dB"
        if frames > 1:
            figures += f" for the clip, and {_psnr(self.squared_errors[worst]):.1f} dB"
            figures += f" for its worst frame, {worst + 1} of {frames}"
        scale = f"Higher is closer: from {GRADES[0].min_psnr} dB up is {GRADES[0].words.lower()}."
        advice = {
            "good": "If the result looks right, keep this quality, or try a lower one for more speed.",
            "plain": "If the result looks right, keep this quality. If not, choose a higher one.",
            "warning": "Check that both clips have the same seed and settings. If so, and the result looks worse "
            "rather than just different, choose a higher quality, or set start_percent to 0.2.",
        }
        return (
            Answer("Closeness", grade.words, (grade.meaning, f"{figures}. {scale}"), grade.tone),
            Answer("What to try", "", (advice[grade.tone],)),
        )

    @property
    def text(self) -> str:
        return "\n".join(answer.text for answer in self.answers)


def side_by_side(reference: Tensor, result: Tensor) -> Tensor:
    """Under a row of captions, and with an even width and height, which H.264 needs."""
    frames, height, width, _ = reference.shape
    zoom = math.ceil(MIN_PANEL_WIDTH / width)
    height, width = zoom * height, zoom * width
    gap = 2 * max(1, width // 200)
    captions = _captions(width, gap)
    top = len(captions)
    out = (torch.tensor(BACKGROUND) / 255).repeat(frames, top + height + height % 2, captions.shape[1], 1)
    out[:, :top] = captions
    for frame, pair in enumerate(zip(reference, result, strict=True)):
        a, b = map(_rgb, pair)
        for column, panel in enumerate((a, b, DIFFERENCE_GAIN * (a - b).abs())):
            left = column * (width + gap)
            panel = panel.nan_to_num(1).clamp(max=1).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1)
            out[frame, top : top + height, left : left + width] = panel
    return out


def _captions(width: int, gap: int) -> Tensor:
    size = max(12, width // 12)
    strip = Image.new("RGB", (3 * width + 2 * gap + width % 2, 2 * math.ceil(0.8 * size)), BACKGROUND)
    draw, font = ImageDraw.Draw(strip), ImageFont.load_default(size)
    for column, caption in enumerate(CAPTIONS):
        draw.text((column * (width + gap) + width // 2, strip.height // 2), caption, INK, font, anchor="mm")
    return torch.from_numpy(numpy.array(strip)) / 255


def _rgb(frame: Tensor) -> Tensor:
    """As it would be saved: without alpha, and clipped to the range."""
    colours = frame[..., :3] if frame.shape[-1] >= 3 else frame[..., :1].expand(-1, -1, 3)
    return colours.cpu().float().clamp(0, 1)


def _psnr(squared_error: float) -> float:
    return -10 * math.log10(squared_error) if squared_error else math.inf


def _check_sizes(reference: Tensor, result: Tensor) -> None:
    for name, clip in (("reference", reference), ("result", result)):
        if clip.ndim != 4 or not clip.numel():
            raise ValueError(f"{name} holds no frames that can be compared. Connect the images of a VAE Decode.")
    (frames, height, width), (other_frames, other_height, other_width) = reference.shape[:3], result.shape[:3]
    if (height, width) != (other_height, other_width):
        raise ValueError(
            f"The clips differ in size: reference is {width}x{height}, and result is {other_width}x{other_height}. "
            "Render both at one size, and compare them before any upscale or crop."
        )
    if frames != other_frames:
        raise ValueError(
            f"The clips differ in length: reference has {counted(frames, 'frame')}, and result has {other_frames:,}. "
            "Render both at one length, and compare them before any interpolation or trim."
        )
