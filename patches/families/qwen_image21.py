"""Qwen-Image 2.1: each run of text and each picture makes a call of its own, to all the tokens up to its end.

The picture that is being made comes last. From the second step on, the keys before it come from a cache.
"""

import math

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import (
    ForwardInputs,
    LayoutResolver,
    Part,
    after_cached_keys,
    count_keys,
    count_patches,
    grid_of,
    lay_out,
    length_of,
)


def read(inputs: ForwardInputs) -> LayoutResolver:
    text, grid = length_of(inputs.context), grid_of(inputs.x.shape, 1)
    references = list(inputs.conds.get("ref_latents") or ())
    slots = [*(inputs.conds.get("image_slots") or ()), *[text] * len(references)]  # where each stands in the text
    before: list[Part] = []
    written = 0
    for reference, slot in zip(references, slots, strict=False):
        before += [("text", slot - written), ("reference", count_patches([reference], 1))]
        written = slot
    tokens = lay_out([*before, ("text", text - written)], grid)._replace(keys_only=True)
    picture, keys = math.prod(grid), count_keys(tokens)

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if q_len != picture or kv_len < keys:
            return Cause.PREFIX
        return tokens if kv_len == keys else after_cached_keys(kv_len - picture, grid)

    return resolve
