"""Lumina 2, Z-Image and Ming-Image: captions, the references' SigLIP features, the references, then the picture.

Z-Image fills each of these up to a multiple of 32 with learned tokens. Refiners first see each group alone.
Ming-Image adds `direct_context` to the caption, and puts its references, `ref_frames`, after the picture.
"""

import math
from collections.abc import Iterable, Sequence

from ...sampling.causes import Cause
from ...sampling.tokens import Kind
from .layout import ForwardInputs, LayoutResolver, Part, by_length, count_patches, grid_of, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model, conds = inputs.model, inputs.conds
    multiple = getattr(model, "pad_tokens_multiple", None) or 1
    latents = conds.get("ref_latents") or ()
    count = len(latents)

    captions = [length_of(caption) for caption in conds.get("ref_contexts") or ()] if count else []
    prompt = length_of(inputs.context) + length_of(conds.get("direct_context"))
    text = _padded("text", [*_one_each(captions, count), prompt, *captions[count:]], multiple)
    features: list[Part] = []
    if count and model.siglip_embedder is not None:
        lengths = [math.prod(feature.shape[1:3]) for feature in conds.get("siglip_feats") or ()]
        features = _padded("reference", [*_one_each(lengths, count), None], multiple)  # the picture has none
    references = _padded("reference", [count_patches([latent], model.patch_size) for latent in latents], multiple)
    grid = grid_of(inputs.x.shape, model.patch_size)
    ref_frames = count_patches(conds.get("ref_frames"), model.patch_size)
    after: list[Part] = [("reference", ref_frames), ("padding", -(math.prod(grid) + ref_frames) % multiple)]

    tokens = lay_out([*text, *features, *references], grid, after)
    pictures = _total(references) + math.prod(grid) + _total(after)
    return by_length(
        tokens,
        others={_total(features): Cause.IMAGE_REFINER, pictures: Cause.IMAGE_REFINER, _total(text): Cause.TEXT_REFINER},
    )


def _one_each(lengths: Sequence[int], count: int) -> list[int | None]:
    """A length for each of `count` references, and None for those that lack one."""
    return [lengths[index] if index < len(lengths) else None for index in range(count)]


def _padded(kind: Kind, lengths: Iterable[int | None], multiple: int) -> list[Part]:
    """Each length is padded to a multiple of `multiple`. A missing input becomes that many padding tokens."""
    parts: list[Part] = []
    for length in lengths:
        parts += [("padding", multiple)] if length is None else [(kind, length), ("padding", -length % multiple)]
    return parts


def _total(parts: Iterable[Part]) -> int:
    return sum(length for _, length in parts)
