"""HunyuanVideo, 1.5 and HunyuanImage: a picture's vision features, text with byT5's, a reference, then the video."""

from ...sampling.causes import Cause
from .layout import ForwardInputs, LayoutResolver, Part, by_length, count_patches, grid_of, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model, conds = inputs.model, inputs.conds
    prompt = length_of(inputs.context)
    glyphs = 0 if model.byt5_in is None else length_of(conds.get("txt_byt5"))
    before: list[Part] = [
        ("reference", length_of(conds.get("clip_fea"))),
        ("text", prompt + glyphs),
        ("reference", count_patches([conds.get("ref_latent")], model.patch_size)),
    ]
    return by_length(lay_out(before, grid_of(inputs.x.shape, model.patch_size)), others={prompt: Cause.TEXT_REFINER})
