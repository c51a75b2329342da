"""Other patches that keep Winnow from acting: which one wins, and what the user can do about it."""

import inspect
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from comfy.model_patcher import ModelPatcher
from comfy.patcher_extension import CallbacksMP
from torch import nn

from ..sampling.errors import log_and_ignore
from ..sampling.layers import Layers
from ..sampling.record import RunRecord
from ..sampling.settings import Settings
from .call import SLOT
from .own_attention import named_attentions
from .patch_names import function_of, module_of, name_of, names_used

COMFYUI_SPARSE_KEY = "block_sparse_attention"
_SELF_ATTENTION = re.compile(r"(self_|img_)?(attn1?|attention)")  # the names of that module in a block
_OWN_KERNEL = re.compile("sage_?att|flash_attn|scaled_dot_product_attention", re.IGNORECASE)
_SPARSE_KERNEL = re.compile(r"_(sol|sla|vsa|sparse)(_|$)")  # as in ComfyUI's attention_comfy_kitchen_sol
_STOCK_MODULES = ("comfy.", "torch.", f"{__package__}.")

logger = logging.getLogger("winnow")


def resolve_conflicts(settings: Settings, patcher: ModelPatcher) -> tuple[Settings, list[str]]:
    """The settings for this pass, and what to tell the user."""
    notes = []
    if settings.overrules_sparsity:
        notes.append("Of two Winnow Attention nodes the later one decides sparsity: the earlier one's was not used.")
    # ComfyUI's own sparse node puts itself above ours at every step, and passes on only the dense calls.
    has_sparse_node = bool(patcher.get_callbacks(CallbacksMP.ON_PREPARE_STATE, COMFYUI_SPARSE_KEY))
    if settings.precisions and (why := _own_sparse_method(patcher, has_sparse_node)):
        settings = replace(settings, sparsity=None, precisions=("16-bit",), for_speed=False)
    elif settings.sparsity is not None and has_sparse_node:
        why = "Model Sparse Attention is on this model too, so Winnow made nothing sparse. Keep only one of the two."
        settings = replace(settings, sparsity=None, for_speed=False)
    else:
        return settings, notes
    logger.warning("%s", why)
    return settings, [*notes, why]


def _own_sparse_method(patcher: ModelPatcher, has_sparse_node: bool) -> str | None:
    """What to say of a checkpoint that was made for another sparse method, and would lose by Winnow's."""
    if any(getattr(module, "to_gate_compress", None) is not None for module in patcher.model.modules()):
        fix = "Keep Model Sparse Attention" if has_sparse_node else "Add ComfyUI's Model Sparse Attention"
        return f"This checkpoint was trained for vsa, like FastH3, so Winnow stepped aside. {fix}, with the method vsa."
    if any(_SPARSE_KERNEL.search(function_of(choice).__name__) for choice in named_attentions(patcher)):
        return "This checkpoint or its LoRA names a sparse attention of its own, so Winnow stepped aside."
    return None


class Takeover:
    """Watches one pass for layers whose self-attention never reaches Winnow, and finds the patch that took it."""

    def __init__(self, layers: Layers) -> None:
        self.reached: set[int | None] = set()  # the layers that have made a call of the main attention
        self._layers = layers
        self._winner: str | None = None
        self._has_looked = False
        self.may_warn = True  # false once the user has been told, or if the pass may only replay stored outputs

    def before_sampling(self, object_patches: Mapping[str, Any]) -> None:
        """A self-attention that has its own kernel and never mentions ComfyUI's hook is certain to win."""
        for key, patch in object_patches.items():
            *_, module, attribute = ("", *key.split("."))
            if attribute == "forward" and _SELF_ATTENTION.fullmatch(module):
                names = " ".join(names_used(function_of(patch)))
                if _OWN_KERNEL.search(names) and "optimized_attention" not in names:
                    self._warn(name_of(patch))
                    return

    def after_forward(self, model: nn.Module, options: Mapping[str, Any], override: object) -> None:
        """Searches after the first forward, while temporary patches are still in place. `override` is Winnow's."""
        if self._has_looked:
            return
        self._has_looked = True
        if self.reached and not self._missing():
            return
        with log_and_ignore("look for other attention patches"):
            suspects = self._suspects(model, options, override)
            self._winner = next((name_of(patch) for patch in suspects if not _is_stock(patch)), None)
        if self._winner is not None and not self.reached:
            self._warn(self._winner)

    def finish(self, record: RunRecord) -> None:
        if self._winner is not None and (self._missing() or not self.reached):
            share = f" in {len(self._missing())} of {len(self._layers)} layers" if self.reached else ""
            record.winner = self._winner
            record.note(_advice(self._winner, share))

    def _missing(self) -> list[int]:
        return [] if None in self.reached else [n for n in range(len(self._layers)) if n not in self.reached]

    def _suspects(self, model: nn.Module, options: Mapping[str, Any], override: object) -> Iterator[Any]:
        """Functions that stand between the model and Winnow, the likeliest first."""
        blocks = [self._layers[layer][0] for layer in self._missing()]
        attentions = [
            part for block in blocks for name, part in block.named_children() if _SELF_ATTENTION.fullmatch(name)
        ]
        if not self.reached and options.get(SLOT) is not override:
            yield options.get(SLOT)
        yield from (attention.forward for attention in attentions)
        if self.reached:  # a block that a cache or a guidance node skips is no conflict
            return
        yield from _attention_functions(attentions)
        yield from options.get("patches_replace", {}).get("attn1", {}).values()
        yield from (block.forward for block in blocks)
        yield from options.get("patches_replace", {}).get("dit", {}).values()
        yield from (getattr(model, name, None) for name in ("forward_orig", "_forward", "forward"))

    def _warn(self, winner: str) -> None:
        """Warn at once, so that the user can cancel a long render."""
        if self.may_warn:
            self.may_warn = False
            logger.warning("%s", _advice(winner))


def _advice(winner: str, share: str = "") -> str:
    return (
        f"{winner} runs this model's self-attention itself{share}, so those calls cannot reach Winnow. Bypass that "
        "node, or turn off its attention option."
    )


def _attention_functions(modules: Sequence[nn.Module]) -> Iterator[Any]:
    """Some packs rebind `optimized_attention` in the file that defines the model."""
    return (getattr(inspect.getmodule(type(module)), "optimized_attention", None) for module in modules)


def _is_stock(patch: Any) -> bool:
    """Whether the function is no other pack's."""
    return patch is None or module_of(function_of(patch), "torch.").startswith(_STOCK_MODULES)
