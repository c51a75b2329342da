"""Kandinsky 5 and 6: the video, then Kandinsky 6's reference picture. Text and audio are streams of their own."""

from ...sampling.causes import Cause
from ...sampling.tokens import TokenLayout
from .layout import ForwardInputs, LayoutResolver, by_length, count_patches, grid_of, latent_shapes, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    patch, text = inputs.model.patch_size, length_of(inputs.context)
    video_shape, *audio_shapes = latent_shapes(inputs)
    audio = sum(shape[1] for shape in audio_shapes)
    reference = count_patches([inputs.conds.get("k6_reference")], patch)
    tokens = lay_out([], grid_of(video_shape, patch), [("reference", reference)])
    usual = by_length(tokens, others={text: Cause.CROSS_ATTENTION})

    def resolve(q_len: int, kv_len: int) -> TokenLayout | Cause:
        if audio in (q_len, kv_len):
            return Cause.AUDIO
        return Cause.TEXT_REFINER if q_len == kv_len == text else usual(q_len, kv_len)

    return resolve
