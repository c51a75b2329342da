"""Draws labelled clips beside one another. A clip is (frames, height, width, RGB) in [0, 1]."""

from collections.abc import Mapping
from pathlib import Path

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

PANEL_WIDTH, LABEL_HEIGHT, GAP = 384, 30, 6  # pixels; a panel is enlarged by a whole factor to at least this width
BACKGROUND, INK = (24, 24, 28), (235, 235, 235)
FRAME_MILLISECONDS = 125


def save_comparison(clips: Mapping[str, Tensor], differences: Mapping[str, Tensor], path: Path) -> None:
    """A column for each clip; the rows are its first, middle and last frames, and the last one's difference."""
    frames = len(next(iter(clips.values())))
    _stack(_sheet(clips, sorted({0, frames // 2, frames - 1})), _sheet(differences, [frames - 1])).save(path)


def save_animation(clips: Mapping[str, Tensor], differences: Mapping[str, Tensor], path: Path) -> None:
    frames = len(next(iter(clips.values())))
    first, *rest = (_stack(_sheet(clips, [frame]), _sheet(differences, [frame])) for frame in range(frames))
    first.save(path, save_all=True, append_images=rest, duration=FRAME_MILLISECONDS, loop=0, lossless=True)


def _stack(upper: Image.Image, lower: Image.Image) -> Image.Image:
    """Flush right, as the first clip is the reference and has no difference."""
    both = Image.new("RGB", (upper.width, upper.height + lower.height), BACKGROUND)
    both.paste(upper)
    both.paste(lower, (upper.width - lower.width, upper.height))
    return both


def _sheet(clips: Mapping[str, Tensor], frames: list[int]) -> Image.Image:
    _, height, width, _ = next(iter(clips.values())).shape
    zoom = -(-PANEL_WIDTH // width)
    width, height = zoom * width, zoom * height
    size = GAP + len(clips) * (width + GAP), LABEL_HEIGHT + len(frames) * (height + GAP)
    sheet = Image.new("RGB", size, BACKGROUND)
    draw, font = ImageDraw.Draw(sheet), ImageFont.load_default(16)
    for column, (label, clip) in enumerate(clips.items()):
        left = GAP + column * (width + GAP)
        draw.text((left, GAP), label, INK, font)
        for row, frame in enumerate(frames):
            panel = Image.fromarray((255 * clip[frame]).round().to(torch.uint8).contiguous().numpy())
            top = LABEL_HEIGHT + row * (height + GAP)
            sheet.paste(panel.resize((width, height), Image.Resampling.NEAREST), (left, top))
    return sheet
