"""Flux, Flux2, Chroma and Qwen-Image: text, the picture, then reference pictures, each of any size."""

from ...sampling.causes import Cause
from .layout import ForwardInputs, LayoutResolver, by_length, count_keys, count_patches, grid_of, lay_out, length_of


def read(inputs: ForwardInputs) -> LayoutResolver:
    patch, text = inputs.model.patch_size, length_of(inputs.context)
    references = count_patches(inputs.conds.get("ref_latents"), patch)
    tokens = lay_out([("text", text)], grid_of(inputs.x.shape, patch), [("reference", references)])
    keys, usual = count_keys(tokens), by_length(tokens, others={text: Cause.TEXT_REFINER})
    # After its first step, ComfyUI's KV cache node drops the references' queries and keeps their keys.
    return lambda q_len, kv_len: tokens if (q_len + references, kv_len) == (keys, keys) else usual(q_len, kv_len)


def read_chroma(inputs: ForwardInputs) -> LayoutResolver:
    """ComfyUI gives Chroma the references of a Flux, and Chroma ignores them."""
    return read(inputs._replace(conds={}))
