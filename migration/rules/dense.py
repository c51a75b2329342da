"""Nodes that choose a dense kernel: sparsity is off, and the kernel becomes a precision.

Every quantised kernel becomes `auto`, the fastest 8-bit mode: `int8` is slower than they are on an RTX card.
"""

from collections.abc import Mapping
from typing import NamedTuple

from .conversion import Conversion, disabled
from .saved import SavedValues, Unconvertible


class Kernel(NamedTuple):
    precision: str
    needs: tuple[str, ...] = ()
    difference: str = ""


_OWN_ATTENTION = "ComfyUI's own attention runs, which may be slower"
_SAGE = Kernel("auto", ("sageattention",))
_LEAN_SAGE = _SAGE._replace(difference="it may need more VRAM, at a similar speed")
_KITCHEN = Kernel("auto", ("comfy_kitchen",))
_SAGE_FP4 = Kernel(
    "auto", ("sageattn3",), "it uses 8 bits where the old node used 4, which is more exact and may be slower"
)
_FLASH = Kernel("16-bit", ("flash_attn",), _OWN_ATTENTION)
_XFORMERS = Kernel("16-bit", ("xformers",), _OWN_ATTENTION)
_PYTORCH = Kernel("16-bit", (), _OWN_ATTENTION)

_SAGE_MODES = {
    "disabled": None,
    "auto": _SAGE,
    "False": None,  # the widget was once a boolean
    "True": _SAGE,
    "sageattn_qk_int8_pv_fp16_cuda": _SAGE,
    "sageattn_qk_int8_pv_fp16_triton": _SAGE,
    "sageattn_qk_int8_pv_fp8_cuda": _SAGE,
    "sageattn_qk_int8_pv_fp8_cuda++": _SAGE,
    "sageattn3": _SAGE_FP4,
    "sageattn3_per_block_mean": _SAGE_FP4,
}
_GGUF_OVERRIDES = {"none": None, "sdpa": _PYTORCH, "sageattn": _SAGE, "xformers": _XFORMERS, "flashattn": _FLASH}
_REGISTERED_BACKENDS: Mapping[str, Kernel | None] = {
    "default": None,
    "optimized": None,
    "comfy_kitchen_int8": _KITCHEN,
    "sage": _SAGE,
    "sage3": _SAGE_FP4,
    "flash": _FLASH,
    "xformers": _XFORMERS,
    **dict.fromkeys(("pytorch", "split", "sub_quad"), _PYTORCH),
}
_H3_SAGE_MODES = dict.fromkeys(("auto", "fp8++ (fastest)", "fp8", "fp16 (most accurate)"), _LEAN_SAGE)
_OPTIMIZER_BACKENDS: Mapping[str, Kernel | None] = {
    **_REGISTERED_BACKENDS,
    "auto": Kernel("auto"),  # the fastest that is installed
    "basic": _PYTORCH,
    **dict.fromkeys(("sage_auto", "sage_cuda", "sage_triton", "sage_fp8_cuda", "sage_fp8_cuda_fast"), _SAGE),
}


def sage(old: SavedValues) -> Conversion:
    return _dense(old.choice("sage_attention", _SAGE_MODES, "disabled"))


def lean_sage(old: SavedValues) -> Conversion:
    conversion = _dense(_LEAN_SAGE)
    conversion.drop(old.used("triton_kernels"))
    return conversion


def flash(old: SavedValues) -> Conversion:
    return _dense(_FLASH)


def h3_sage(old: SavedValues) -> Conversion:
    return _dense(old.choice("mode", _H3_SAGE_MODES, "auto"))


def lightning_sage(old: SavedValues) -> Conversion:
    return _dense(_SAGE if old.flag("use_SageAttention", True) else None)


def bleh_sage(old: SavedValues) -> Conversion:
    conversion = _dense(_SAGE)
    conversion.drop(old.used("yaml_parameters"))
    return conversion.unless_disabled(old)


def xb_sage(old: SavedValues) -> Conversion:
    """Every preset but "off", in Chinese, is a tile size for Sage."""
    return _dense(None if old.text("preset", None) == "\u5173\u95ed" else _SAGE)


def sage3_switch(old: SavedValues) -> Conversion:
    return _dense(_SAGE_FP4 if old.flag("enable", True) else None)


def flash_with_options(old: SavedValues) -> Conversion:
    changed = [*old.used("softmax_scale", "causal"), *old.used("window_size", off=(-1,))]
    if changed and old.flag("enabled", True):
        raise Unconvertible(f"its {changed[0]} changes the picture, and Winnow Attention has no such input")
    return _dense(_FLASH).unless_disabled(old)


def kitchen(old: SavedValues) -> Conversion:
    """These nodes fall back to ComfyUI's attention, so they need no package."""
    return _dense(Kernel("auto") if old.flag("comfy_kitchen_attention", True) else _PYTORCH)


def optimizer(old: SavedValues) -> Conversion:
    kernel = old.choice("attention_backend", _OPTIMIZER_BACKENDS, "auto")
    return _dense(kernel if old.flag("auto_apply", True) else None)


def gguf_override(old: SavedValues) -> Conversion:
    return _dense(old.choice("attention_override", _GGUF_OVERRIDES, "none"))


def registered_backend(old: SavedValues) -> Conversion:
    return _dense(old.choice("attention", _REGISTERED_BACKENDS, "default"))


def core_backend(old: SavedValues) -> Conversion:
    return _dense(Kernel("auto") if old.text("attention") == "comfy kitchen attention" else _PYTORCH)


def _dense(kernel: Kernel | None) -> Conversion:
    if kernel is None:
        return disabled()
    differences = [kernel.difference] if kernel.difference else []
    return Conversion({"sparsity": False, "precision": kernel.precision}, kernel.needs, differences)
