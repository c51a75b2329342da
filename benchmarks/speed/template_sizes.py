"""The attention calls of one block, at the usual sizes of ComfyUI's official templates."""

import math
from typing import NamedTuple

from ...sampling.causes import Cause
from ...sampling.tokens import Span, TokenLayout


class Shape(NamedTuple):
    heads: int
    queries: int
    keys: int
    head_dim: int = 128
    tokens: TokenLayout | Cause = Cause.CROSS_ATTENTION

    def __str__(self) -> str:
        spans = self.tokens.spans if isinstance(self.tokens, TokenLayout) else ()
        references = "".join(f", reference {stop - start}" for start, stop, kind in spans if kind == "reference")
        return f"{self.heads} heads of {self.head_dim}, {self.queries} x {self.keys}{references}"

    def tiny(self) -> "Shape":
        """For the CPU."""
        tokens = self.tokens
        if isinstance(tokens, TokenLayout):
            tokens = TokenLayout(tuple(Span(a // 128, b // 128, kind) for a, b, kind in tokens.spans))
        return Shape(1, math.ceil(self.queries / 128), math.ceil(self.keys / 128), self.head_dim, tokens)


def joint(heads: int, grid: tuple[int, int, int], head_dim: int = 128, **before: int) -> Shape:
    """Self-attention over the picture and the tokens `before` it, which are given by kind."""
    spans: list[Span] = []
    for kind, count in before.items():
        start = spans[-1].stop if spans else 0
        spans.append(Span(start, start + count, kind))  # type: ignore[arg-type]
    length = sum(before.values()) + math.prod(grid)
    return Shape(heads, length, length, head_dim, TokenLayout(tuple(spans), grid))


def wan(heads: int, grid: tuple[int, int, int]) -> list[Shape]:
    return [joint(heads, grid), Shape(heads, math.prod(grid), 512)]


def ltx(grid: tuple[int, int, int]) -> list[Shape]:
    """Video and audio each attend to themselves, to the prompt and to each other."""
    video, audio, text = math.prod(grid), 126, 1024
    with_audio = [(audio, audio), (audio, text), (video, audio), (audio, video)]
    return [joint(32, grid), Shape(32, video, text), *(Shape(32, *pair, 64, Cause.AUDIO) for pair in with_audio)]


H3_REFERENCE = joint(56, (37, 23, 40), text=128, reference=6102, audio=414)  # the reference is 15% of the tokens
# Five seconds of video, but for LTX's 97 frames.
BLOCKS = {
    "H3 864x480": [joint(56, (37, 15, 27), text=128, audio=414)],
    "H3 1280x736": [joint(56, (37, 23, 40), text=128, audio=414)],
    "H3 1280x736, reference of 15%": [H3_REFERENCE],
    "LTX-2 640x352, first stage": ltx((13, 11, 20)),
    "LTX-2 832x480": ltx((13, 15, 26)),
    "LTX-2 1280x704": ltx((13, 22, 40)),
    "Wan 14B 832x480": wan(40, (21, 30, 52)),
    "Wan 14B 1280x720": wan(40, (21, 45, 80)),
    "Flux 1024x1024": [joint(24, (1, 64, 64), text=512)],
    "Flux Kontext 1024x1024": [joint(24, (1, 64, 64), text=512, reference=4096)],
    "Flux 1440x1440": [joint(24, (1, 90, 90), text=512)],
    "Krea 2 1024x1024": [joint(48, (1, 64, 64), text=128)],
    "Krea 2 1440x1440": [joint(48, (1, 90, 90), text=128)],
}
# Calls on either side of the thresholds: `min_tokens`, the weight of references, and those for dense 8 bits.
AROUND_THRESHOLDS = [
    *(joint(32, (frames, 32, 32)) for frames in (6, 7, 8, 10)),
    joint(12, (8, 32, 32)),
    *(joint(32, (13, 22, 40), reference=count) for count in (5720, 11440)),
    *(Shape(24, length, length) for length in (1024, 1536, 2048)),
    Shape(32, 14080, 256),
    Shape(20, 4096, 4096, 64),
    Shape(40, 1024, 1024, 64),
    Shape(24, 4352, 4352, 96),
    Shape(16, 4096, 4096, 40),
]
