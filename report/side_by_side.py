"""The clip that shows two clips beside their difference."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy
import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torch.utils._pytree import tree_map_only

from .compare import rgb

DIFFERENCE_GAIN = 4
CAPTIONS = ("Reference", "Result", f"Difference x{DIFFERENCE_GAIN}")
MIN_PANEL_WIDTH = 128  # pixels; a narrower clip is enlarged by a whole factor, to leave room for its caption
BACKGROUND, INK = (24, 24, 28), (235, 235, 235)

# What can be asked of a tensor without its values. ComfyUI's cache asks these of every output, to weigh it.
_METADATA = {
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype", "device", "nbytes")),
    *(getattr(Tensor, name) for name in ("size", "dim", "numel", "element_size", "untyped_storage", "__len__")),
}


class LazyClip(Tensor):
    """`side_by_side` of two clips, which takes three times their memory, made only once something uses its pixels.

    ComfyUI does not tell a node which outputs are used, and a cached output may be connected later.
    """

    whole: Callable[[], Tensor]

    @staticmethod
    def of(reference: Tensor, result: Tensor) -> "LazyClip":
        clip = side_by_side(reference[:1], result[:1]).expand(len(reference), -1, -1, -1).as_subclass(LazyClip)
        clip.whole = functools.cache(lambda: side_by_side(reference, result))
        return clip

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _METADATA:
            return super().__torch_function__(func, types, args, kwargs)
        args, kwargs = tree_map_only(cls, lambda clip: clip.whole(), (args, kwargs or {}))
        return func(*args, **kwargs)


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
        a, b = map(rgb, pair)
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
