"""Nodes that choose a dense kernel: sparsity is off, and the kernel becomes a precision."""

from collections.abc import Mapping
from typing import NamedTuple

from .conversion import Conversion, disabled
from .saved import SavedValues


class Kernel(NamedTuple):
    precision: str
    needs: tuple[str, ...] = ()
    difference: str = ""


_UNQUANTISED = "attention runs unquantised, on the backend that ComfyUI started with"
_SAGE = Kernel("auto", ("sageattention",))
_SAGE_FP16 = Kernel("int8", ("sageattention",))
_SAGE_FP8 = Kernel("int8", ("sageattention",), "P.V was FP8 and is now 16-bit")
_SAGE_FP4 = Kernel("fp8", ("sageattn3",), "the kernel was FP4 and is now FP8")
_FLASH = Kernel("16-bit", ("flash_attn",), _UNQUANTISED)
_XFORMERS = Kernel("16-bit", ("xformers",), _UNQUANTISED)
_PYTORCH = Kernel("16-bit", (), _UNQUANTISED)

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


def sage(old: SavedValues) -> Conversion:
    return _dense(old.choice("sage_attention", _SAGE_MODES, "disabled"))


def lean_sage(old: SavedValues) -> Conversion:
    conversion = _dense(_SAGE._replace(difference="the old node also lowered peak memory"))
    conversion.drop(old.used("triton_kernels"))
    return conversion


def flash(old: SavedValues) -> Conversion:
    return _dense(_FLASH)


def gguf_override(old: SavedValues) -> Conversion:
    return _dense(old.choice("attention_override", _GGUF_OVERRIDES, "none"))


def registered_backend(old: SavedValues) -> Conversion:
    return _dense(old.choice("attention", _REGISTERED_BACKENDS, "default"))


def core_backend(old: SavedValues) -> Conversion:
    return _dense(Kernel("int8") if old.text("attention") == "comfy kitchen attention" else _PYTORCH)


def _dense(kernel: Kernel | None) -> Conversion:
    if kernel is None:
        return disabled()
    differences = [kernel.difference] if kernel.difference else []
    return Conversion({"sparsity": False, "precision": kernel.precision}, kernel.needs, differences)
