"""Other choices of attention that cannot all act together with ours. Whichever loses is named."""

from dataclasses import replace

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP

from .settings import Settings

HOST_SPARSE_KEY = "block_sparse_attention"


def _has_host_sparsity(patcher: ModelPatcher) -> bool:
    """The host's own sparse node puts itself above ours at every step, and hands down only what must stay dense."""
    return bool(patcher.get_callbacks(CallbacksMP.ON_PREPARE_STATE, HOST_SPARSE_KEY))


def settle(settings: Settings, patcher: ModelPatcher) -> tuple[Settings, list[str]]:
    """The settings for this pass, and what to tell the user."""
    notes = []
    if settings.overrules_sparsity:
        notes.append("Of two Winnow Attention nodes the later one decides sparsity: the earlier one's was not used.")
    if settings.sparsity is not None and _has_host_sparsity(patcher):
        settings = replace(settings, sparsity=None, for_speed=False)
        notes.append("Model Sparse Attention is on this model too, so Winnow made nothing sparse. Remove one of them.")
    modules = patcher.model.diffusion_model.modules()
    if any(type(module).__name__ == "ComfyAttention" and getattr(module, "function", None) for module in modules):
        notes.append(
            "This checkpoint chooses its own attention, which ComfyUI drops under any attention node: calls that were "
            "handed on ran on the usual backend."
        )
    return settings, notes
