"""Stand-ins for what other node packs do to a model's blocks and attention. Each returns a clone."""

import torch
from workflow_parts import SLOT

# The list of blocks, and the name of a block's self-attention.
PARTS = {
    "MiniMax-H3, keyframe": ("blocks", "attn"),
    "LTX-Video": ("transformer_blocks", "attn1"),
    "Wan Camera": ("blocks", "self_attn"),
}


def with_attention(model, name, attend_for):
    """Each block's self-attention calls `attend_for(layer)(attention, q, k, v)`, on heads-first tensors.

    It works by an object patch on the module's `forward`, as KJNodes' low-VRAM attention does.
    """
    from comfy.ldm.modules.attention import optimized_attention

    clone, (stack, part) = model.clone(), PARTS[name]
    for layer, block in enumerate(getattr(model.model.diffusion_model, stack)):

        def forward(*args, transformer_options, module=getattr(block, part), layer=layer, **kwargs):  # noqa: B008
            def intercept(_, q, k, v, heads, skip_reshape=False, **__):
                if not skip_reshape:
                    q, k, v = (x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))
                return attend_for(layer)(attention, q, k, v)

            def attention(q, k, v):
                options = {"skip_reshape": True, "transformer_options": transformer_options}
                return optimized_attention(q, k, v, q.shape[1], **options)

            return type(module).forward(module, *args, **kwargs, transformer_options={SLOT: intercept})

        clone.add_object_patch(f"diffusion_model.{stack}.{layer}.{part}.forward", forward)
    return clone


def whole(attention, q, k, v):
    return attention(q, k, v)


def head_by_head(attention, q, k, v):
    return torch.cat([attention(*qkv) for qkv in zip(*(x.split(1, dim=1) for x in (q, k, v)), strict=True)], dim=-1)


def not_at_all(attention, q, k, v):
    """As spatio-temporal guidance does."""
    return v.transpose(1, 2).flatten(2)


def with_block_runs(model, runs):
    """Block n runs `runs[n]` times. Skip-layer guidance and block caches skip blocks by such a patch."""
    clone = model.clone()
    for layer, times in enumerate(runs):

        def run_block(arguments, extra, times=times):
            for _ in range(times):
                arguments = arguments | extra["original_block"](arguments)
            return arguments

        if times != 1:
            clone.set_model_patch_replace(run_block, "dit", "double_block", layer)
    return clone
