"""Krea 2: text, the picture, then reference pictures. The frames of a latent are pictures of a batch."""

import math

from ...sampling.causes import Cause
from .layout import ForwardInputs, LayoutResolver, by_length, grid_of, lay_out, length_of, patch_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    model, conds, text = inputs.model, inputs.conds, length_of(inputs.context)
    reads_references = conds.get("ref_latents_method", model.default_ref_method) is not None
    latents = (conds.get("ref_latents") or ()) if reads_references else ()
    references = sum(math.prod(grid_of(latent.shape, patch_of(model))[1:]) for latent in latents)
    _, rows, columns = grid_of(inputs.x.shape, patch_of(model))
    tokens = lay_out([("text", text)], (1, rows, columns), [("reference", references)])
    # The prompt is refined along the text encoder's layers, and then along its tokens.
    return by_length(tokens, others=dict.fromkeys((model.txtlayers, text), Cause.TEXT_REFINER))
