"""What a family is, and what families share: from the shapes of a forward's inputs to spans and a grid."""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...sampling.causes import Cause
from ...sampling.layers import Layers, find_layers
from ...sampling.tokens import Grid, Kind, Span, TokenLayout

Part = tuple[Kind, int]  # a kind of token, and how many there are
# Takes a call's numbers of queries and keys. Returns its layout if it is the main attention, and its kind otherwise.
LayoutResolver = Callable[[int, int], TokenLayout | Cause]


class ForwardInputs(NamedTuple):
    """One forward as ComfyUI's APPLY_MODEL wrappers see it, which is outside anything that torch.compile traces."""

    model: Any  # the diffusion model
    x: Tensor  # the latent; audio-video latents are flat, with their shapes in `conds["latent_shapes"]`
    context: Tensor | None  # the prompt
    conds: Mapping[str, Any]  # the model's other keywords
    options: Mapping[str, Any]
    clip_frames: Sequence[int] | None = None  # in a context window: the frame of the whole clip that each of x's shows


class Family(NamedTuple):
    name: str | None  # None for one that Winnow does not know
    read: Callable[[ForwardInputs], LayoutResolver]  # most build theirs with `grid_of`, `lay_out` and `by_length`
    layers: Callable[[nn.Module], Layers] = find_layers
    masked_queries: Cause | None = None  # what a call is if it has only some of the queries, and a mask for each


def stack_of(*names: str) -> Callable[[nn.Module], Layers]:
    """The layers of a model that runs these lists of blocks one after the other."""
    return lambda model: [[block] for name in names for block in getattr(model, name, ())]


def patch_of(model: Any) -> int | Sequence[int]:
    """The latent pixels that make one token, as `grid_of` takes them. Models have several names for this."""
    if hasattr(model, "patch_spatial"):
        return model.patch_temporal, model.patch_spatial, model.patch_spatial
    sizes = (getattr(model, name, None) for name in ("patch_size", "patch"))
    return next((size for size in sizes if isinstance(size, int | tuple | list)), 1)


def grid_of(shape: Sequence[int], patch: int | Sequence[int]) -> Grid:
    """The tokens of a (batch, channels, [frames,] height, width) latent, which ComfyUI pads to whole patches.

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


def latent_shapes(inputs: ForwardInputs) -> Sequence[Sequence[int]]:
    """The video's shape, then the audio's if there is any."""
    return [inputs.x.shape] if inputs.x.ndim > 3 else inputs.conds["latent_shapes"]


def lay_out(
    before: Iterable[Part], grid: Grid, after: Iterable[Part] = (), reference_frames: Collection[int] = ()
) -> TokenLayout:
    """The layout of a picture with parts on either side. Empty parts are dropped, and like neighbours merge.

    `reference_frames` are those frames of `grid` that hold a reference in place of the video.
    """
    frames, rows, columns = grid
    picture: list[tuple[Kind | None, int]] = [
        ("reference" if frame in reference_frames else None, rows * columns) for frame in range(frames)
    ]
    spans: list[Span] = []
    start = 0
    for kind, length in (*before, *picture, *after):
        if kind is not None and length:
            joins = spans and spans[-1].kind == kind and spans[-1].stop == start
            spans.append(Span(spans.pop().start if joins else start, start + length, kind))
        start += length
    return TokenLayout(tuple(spans), (frames - len(reference_frames), rows, columns))


def count_keys(tokens: TokenLayout) -> int:
    return sum(span.stop - span.start for span in tokens.spans) + math.prod(tokens.grid or (0,))


def after_cached_keys(count: int, grid: Grid | None = None) -> TokenLayout:
    """The queries attend to `count` keys that the model has kept from earlier, then to their own."""
    return TokenLayout((Span(0, count, "reference"),) if count else (), grid, keys_only=bool(count))


def by_length(*layouts: TokenLayout, others: Mapping[int, Cause]) -> LayoutResolver:
    """Tells calls apart by their lengths. `others` names the calls that are never sparse, by their number of keys.

    Where such a call is as long as the main attention, nothing tells them apart, and both stay dense.
    """
    known = {count_keys(tokens): tokens for tokens in layouts}

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if kv_len in others:
            return others[kv_len]
        if q_len == kv_len:  # at an unforeseen length, another node has merged, dropped or added tokens
            return known.get(kv_len, TokenLayout())
        if q_len in known and max(others, default=0) < q_len < kv_len:  # another node has appended a reference's keys
            return known[q_len]._replace(spans=(*known[q_len].spans, Span(q_len, kv_len, "reference")))
        return Cause.CROSS_ATTENTION

    return resolve
