"""Attention nodes that have no rule, and the reason that their note gives."""

import re

_WRAPPER = "WanVideoWrapper runs its own model and sampler, and Winnow works only with ComfyUI's own"
NO_COUNTERPART = {
    "NABLA_AttentionKJ": "it keeps a share of the attention's mass plus a window, and Winnow has no such method",
    "SolAttnBlockProbe": "it only measures error. Remove it, and use Winnow Report for those figures",
    "ApplySpargeAttn": "it relies on values tuned for one model. Replace it with Winnow Attention by hand",
    "BlehSageAttentionSampler": "it wraps a sampler, not a model. Remove it, and put Winnow Attention after the loader",
    "WanVideoModelLoader": _WRAPPER,
    "WanVideoSetRadialAttention": _WRAPPER,
    "WanVideoSetAttentionModeOverride": _WRAPPER,
}
UNKNOWN = (
    "Winnow does not know this node. If it only speeds attention up, replace it with Winnow Attention by hand. "
    "If it is a copy of a node that Winnow knows, give it an alias"
)

_ATTENTION = re.compile("attn|attention", re.IGNORECASE)
_KERNEL = re.compile("sage|flash|spar[gks]|sol|sla|radial|kitchen|int8|fp8|backend|efficient", re.IGNORECASE)
_ANOTHER_JOB = re.compile("^winnow|guid|perturb|couple|region|multiply|mask|cross|clip|vae|tuner", re.IGNORECASE)


def suggests_attention_patch(node_type: str, takes_a_model: bool) -> bool:
    """Whether an unknown node may be one that speeds attention up, and not one that steers the picture with it."""
    if not _ATTENTION.search(node_type) or _ANOTHER_JOB.search(node_type):
        return False
    return takes_a_model or bool(_KERNEL.search(node_type))
