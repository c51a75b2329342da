"""The sizes of Wan 2.1's text-to-video models, and of the clip that --wan samples."""

from typing import NamedTuple


class WanSize(NamedTuple):
    dim: int
    ffn_dim: int
    layers: int
    grid: tuple[int, int, int] = (21, 30, 52)  # in tokens: 81 frames of 832x480
    text_tokens: int = 512


SIZES = {"1.3B": WanSize(1536, 8960, 30), "14B": WanSize(5120, 13824, 40)}
DEFAULT_SIZE = "1.3B"
CPU_SIZE = WanSize(128, 128, 2, grid=(4, 10, 16), text_tokens=8)
