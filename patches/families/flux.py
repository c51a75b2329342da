"""Flux, Flux2, Chroma and Qwen-Image: text, the picture, then reference pictures, each of any size."""

from ...sampling.tokens import TEXT_REFINER, ForwardInputs, LayoutResolver
from .layout import count_keys, count_patches, grid_of, lay_out, length_of, reader


def read(evaluation: ForwardInputs) -> LayoutResolver:
    patch, text = evaluation.model.patch_size, length_of(evaluation.context)
    references = count_patches(evaluation.conds.get("ref_latents"), patch)
    tokens = lay_out([("text", text)], grid_of(evaluation.x.shape, patch), [("reference", references)])
    keys, usual = count_keys(tokens), reader(tokens, others={text: TEXT_REFINER})
    # After its first step, the host's KV cache node drops the references' queries and keeps their keys.
    return lambda q_len, kv_len: tokens if (q_len + references, kv_len) == (keys, keys) else usual(q_len, kv_len)


def read_chroma(evaluation: ForwardInputs) -> LayoutResolver:
    """The host gives Chroma the references of a Flux, and Chroma ignores them."""
    return read(evaluation._replace(conds={}))
