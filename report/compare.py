"""Measures how close two clips are.

A clip is (frames, height, width, channels) in [0, 1]. Frames are handled one by one, as a clip can take gigabytes.
"""

import math
import zlib
from dataclasses import dataclass

import torch
from torch import Tensor

from .answer import Answer, counted
from .closeness import GRADES, Grade, grade_of_psnr


@dataclass(frozen=True)
class Comparison:
    psnr: float  # in dB; infinite for equal clips, and NaN if a pixel is not a number
    worst_psnr: float
    worst_frame: int
    frames: int
    reference: int  # a checksum of its pixels
    caveat: str | None = None  # why the difference may not be Winnow's alone

    @classmethod
    def of(cls, reference: Tensor, result: Tensor) -> "Comparison":
        """Raises ValueError unless the clips have the same size and length."""
        _check_sizes(reference, result)
        errors, checksum = torch.empty(len(reference), dtype=torch.float64), 0
        for frame in range(len(reference)):
            a, b = rgb(reference[frame]), rgb(result[frame])
            errors[frame], checksum = (a - b).square().mean(), zlib.crc32(a.contiguous().numpy().data, checksum)
        worst = int(errors.argmax())  # which takes NaN for the largest
        return cls(_psnr(float(errors.mean())), _psnr(float(errors[worst])), worst, len(errors), checksum)

    @property
    def grade(self) -> Grade | None:
        """By the PSNR as it is shown, so that the figure and the words agree."""
        return None if math.isnan(self.psnr) else grade_of_psnr(round(self.psnr, 1))

    @property
    def answer(self) -> Answer:
        if self.grade is None:
            broken = f"Frame {self.worst_frame + 1} has pixels that are not numbers, so one of the two renders failed."
            return Answer("Closeness", "Not measurable", (broken,), "warning")
        if self.psnr == math.inf:
            return Answer("Closeness", "Identical", ("Every pixel is the same.",))
        figures = f"PSNR {self.psnr:.1f} dB"
        if self.frames > 1:
            figures += f" for the clip, and {self.worst_psnr:.1f} dB"
            figures += f" for its worst frame, {self.worst_frame + 1} of {self.frames}"
        scale = f"Higher is closer: from {GRADES[0].min_psnr} dB up is {GRADES[0].words.lower()}."
        sentences = filter(None, (self.grade.meaning, f"{figures}. {scale}", self.caveat))
        return Answer("Closeness", self.grade.words, tuple(sentences), self.grade.tone)


def rgb(frame: Tensor) -> Tensor:
    """The frame as it would be saved: without alpha, and clipped to the range."""
    colours = frame[..., :3] if frame.shape[-1] >= 3 else frame[..., :1].expand(-1, -1, 3)
    return colours.detach().cpu().float().clamp(0, 1)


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
