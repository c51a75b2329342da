"""A model that no family claims: self-attention is told by its lengths, and nothing is known of its tokens."""

import math

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, after_cached_keys, grid_of

PATCH_SIZES = (1, 2)


def read(inputs: ForwardInputs) -> LayoutResolver:
    context = inputs.context
    text_len = context.shape[-2] if context is not None and context.ndim > 1 else 0
    picture_lens = [math.prod(grid_of(inputs.x.shape, patch)) for patch in PATCH_SIZES if inputs.x.ndim > 3]

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if q_len == kv_len != text_len:  # a small picture can have as many tokens as the prompt
            return TokenLayout()
        if q_len in picture_lens and text_len < q_len < kv_len:
            return after_cached_keys(kv_len - q_len)
        return Cause.CROSS_ATTENTION

    return resolve
