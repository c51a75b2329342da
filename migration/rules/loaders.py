"""Whether a core loader can do the rest of an old loader's job, and with which values."""

from typing import Any

from .saved import SavedValues
from .table import Loader
from .target import LOADER_OUTPUTS, UNET_LOADER, UNET_WEIGHT_DTYPES

_SWITCHES = ("fp16_accumulation", "enable_fp16_accumulation", "patch_cublaslinear", "int8_convrot", "mxfp8")


def beyond_core(loader: Loader, old: SavedValues, outputs_used: int) -> list[str]:
    """What this node uses that the core loader lacks."""
    if loader.core_type is None or str(old.values.get("model_name")).lower().endswith(".gguf"):
        return ["GGUF"]
    dtypes = UNET_WEIGHT_DTYPES if loader.core_type == UNET_LOADER else ("default",)
    return [
        *old.used("weight_dtype", off=dtypes),
        *old.used("compute_dtype", off=("default",)),
        *old.used("raven_lora", off=("None",)),
        *old.used(*_SWITCHES, "extra_state_dict"),
        *["the status output"] * (outputs_used > LOADER_OUTPUTS[loader.core_type]),
    ]


def core_inputs(loader: Loader, old: SavedValues) -> dict[str, Any]:
    file = old.keep_link("ckpt_name" if "ckpt_name" in old else "model_name", lambda name: old.text(name, None))
    if loader.core_type == UNET_LOADER:
        return {
            "unet_name": file,
            "weight_dtype": old.keep_link("weight_dtype", lambda name: old.text(name, "default")),
        }
    return {"ckpt_name": file}
