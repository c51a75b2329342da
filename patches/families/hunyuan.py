"""HunyuanVideo, 1.5 and HunyuanImage: a picture's vision features, text with byT5's, a reference, then the video."""

from ...sampling.tokens import TEXT_REFINER, ForwardInputs, LayoutResolver
from .layout import Part, count_patches, grid_of, lay_out, length_of, reader


def read(evaluation: ForwardInputs) -> LayoutResolver:
    model, conds = evaluation.model, evaluation.conds
    prompt = length_of(evaluation.context)
    glyphs = 0 if model.byt5_in is None else length_of(conds.get("txt_byt5"))
    before: list[Part] = [
        ("reference", length_of(conds.get("clip_fea"))),
        ("text", prompt + glyphs),
        ("reference", count_patches([conds.get("ref_latent")], model.patch_size)),
    ]
    return reader(lay_out(before, grid_of(evaluation.x.shape, model.patch_size)), others={prompt: TEXT_REFINER})
