"""The arithmetic that families share: from the shapes of a forward's inputs to spans, a grid and a reader."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor, nn

from ...sampling.tokens import CROSS_ATTENTION, ForwardInputs, Grid, Kind, LayoutResolver, Span, Stack, TokenLayout

Part = tuple[Kind, int]  # so many tokens of one kind


def grid_of(shape: Sequence[int], patch: int | Sequence[int]) -> Grid:
    """The tokens of a (batch, channels, [frames,] height, width) latent, which the host pads to whole patches.

    `patch` is a square's side, or one size for each of the last axes.
    """
    sizes = (1, *shape[2:])[-3:]
    steps = (1, patch, patch) if isinstance(patch, int) else (1, *patch)[-3:]
    frames, rows, columns = (-(-size // step) for size, step in zip(sizes, steps, strict=True))
    return frames, rows, columns


def count_patches(latents: Iterable[Tensor | None] | None, patch: int | Sequence[int]) -> int:
    return sum(math.prod(grid_of(latent.shape, patch)) for latent in latents or () if latent is not None)


def length_of(embedding: Tensor | None) -> int:
    """The tokens of a (batch, tokens, channels) embedding, which may be absent."""
    return 0 if embedding is None else embedding.shape[-2]


def latent_shapes(evaluation: ForwardInputs) -> Sequence[Sequence[int]]:
    """The video's shape, then the audio's if there is any."""
    return [evaluation.x.shape] if evaluation.x.ndim == 5 else evaluation.conds["latent_shapes"]


def lay_out(before: Iterable[Part], grid: Grid, after: Iterable[Part] = ()) -> TokenLayout:
    """Parts on either side of the picture. Empty ones vanish, and neighbours of one kind become one span."""
    spans: list[Span] = []
    start = 0
    for kind, length in (*before, (None, math.prod(grid)), *after):
        if kind is not None and length:
            joins = spans and spans[-1].kind == kind and spans[-1].stop == start
            spans.append(Span(spans.pop().start if joins else start, start + length, kind))
        start += length
    return TokenLayout(tuple(spans), grid)


def count_keys(tokens: TokenLayout) -> int:
    return sum(span.stop - span.start for span in tokens.spans) + math.prod(tokens.grid or (0,))


def reader(*layouts: TokenLayout, others: Mapping[int, str]) -> LayoutResolver:
    """Tells calls apart by their lengths. `others` names the calls that are never sparse, by their number of keys.

    Where such a call is as long as the main attention, nothing tells them apart, and both stay dense.
    """
    by_length = {count_keys(tokens): tokens for tokens in layouts}

    def read(q_len: int, kv_len: int) -> TokenLayout | str:
        if kv_len in others:
            return others[kv_len]
        # An unforeseen length means that another node has merged, dropped or added tokens, somewhere.
        return by_length.get(kv_len, TokenLayout()) if q_len == kv_len else CROSS_ATTENTION

    return read


def stack_of(*names: str) -> Callable[[nn.Module], Stack]:
    """The stack of a model that runs these lists of blocks one after the other."""
    return lambda model: Stack(sum(len(getattr(model, name, ())) for name in names))
