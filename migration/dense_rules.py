"""Nodes that choose a dense kernel: sparsity is off, and the kernel becomes a precision."""

from collections.abc import Mapping
from typing import NamedTuple

from .recipe import Recipe, idle
from .saved import Saved


class Kernel(NamedTuple):
    precision: str
    needs: tuple[str, ...] = ()
    difference: str = ""


_HANDED_ON = "attention runs unquantised, on the backend that ComfyUI started with"
_SAGE = Kernel("auto", ("sageattention",))
_SAGE_FP16 = Kernel("int8", ("sageattention",))
_SAGE_FP8 = Kernel("int8", ("sageattention",), "P.V was FP8 and is now 16-bit")
_SAGE_FP4 = Kernel("fp8", ("sageattn3",), "the kernel was FP4 and is now FP8")
_FLASH = Kernel("16-bit", ("flash_attn",), _HANDED_ON)
_XFORMERS = Kernel("16-bit", ("xformers",), _HANDED_ON)
_PYTORCH = Kernel("16-bit", (), _HANDED_ON)

_SAGE_MODES = {
    "disabled": None,
    "auto": _SAGE,
    "False": None,  # the widget was once a boolean
    "True": _SAGE,
    "sageattn_qk_int8_pv_fp16_cuda": _SAGE_FP16,
    "sageattn_qk_int8_pv_fp16_triton": _SAGE_FP16,
    "sageattn_qk_int8_pv_fp8_cuda": _SAGE_FP8,
    "sageattn_qk_int8_pv_fp8_cuda++": _SAGE_FP8,
    "sageattn3": _SAGE_FP4,
    "sageattn3_per_block_mean": _SAGE_FP4,
}
_GGUF_OVERRIDES = {"none": None, "sdpa": _PYTORCH, "sageattn": _SAGE, "xformers": _XFORMERS, "flashattn": _FLASH}
_REGISTERED_BACKENDS: Mapping[str, Kernel | None] = {
    "default": None,
    "comfy_kitchen_int8": Kernel("int8", ("comfy_kitchen",)),
    "sage": _SAGE,
    "sage3": _SAGE_FP4,
    "flash": _FLASH,
    "xformers": _XFORMERS,
    **dict.fromkeys(("pytorch", "split", "sub_quad"), _PYTORCH),
}


def sage(old: Saved) -> Recipe:
    return _dense(old.choice("sage_attention", _SAGE_MODES, "disabled"))


def lean_sage(old: Saved) -> Recipe:
    recipe = _dense(_SAGE._replace(difference="the old node also lowered peak memory"))
    recipe.drop(old.used("triton_kernels"))
    return recipe


def flash(old: Saved) -> Recipe:
    return _dense(_FLASH)


def gguf_override(old: Saved) -> Recipe:
    return _dense(old.choice("attention_override", _GGUF_OVERRIDES, "none"))


def registered_backend(old: Saved) -> Recipe:
    return _dense(old.choice("attention", _REGISTERED_BACKENDS, "default"))


def core_backend(old: Saved) -> Recipe:
    return _dense(Kernel("int8") if old.text("attention") == "comfy kitchen attention" else _PYTORCH)


def _dense(kernel: Kernel | None) -> Recipe:
    if kernel is None:
        return idle()
    differences = [kernel.difference] if kernel.difference else []
    return Recipe({"sparsity": False, "precision": kernel.precision}, kernel.needs, differences)
