"""The nodes that a migration writes."""

from typing import Any

WINNOW = "WinnowAttention"
TITLE = "Winnow Attention"
RECORD = "winnow_migrated_from"  # in a node's properties or _meta: what it was

# In the order of widgets_values.
DEFAULTS: dict[str, Any] = {
    "sparsity": True,
    "precision": "auto",
    "quality": "balanced",
    "method": "clustered",
    "density": 0.04,
    "error_limit": 0.12,
    "start_percent": 0.0,
    "end_percent": 1.0,
    "dense_steps": "",
    "dense_layers": "",
    "min_tokens": 8192,
    "block_size": "128x64",
    "protect": "all",
    "save_vram": True,
}
BASIC_INPUTS = ("sparsity", "precision", "quality")  # the others are advanced
MIN_DENSITY = 0.001
MAX_MIN_TOKENS = 2**24

UNET_LOADER = "UNETLoader"
CHECKPOINT_LOADER = "CheckpointLoaderSimple"
LOADER_OUTPUTS = {UNET_LOADER: 1, CHECKPOINT_LOADER: 3}
UNET_WEIGHT_DTYPES = ("default", "fp8_e4m3fn", "fp8_e4m3fn_fast", "fp8_e5m2")


def socket_type(name: str) -> str:
    """The type of a link to this widget of WinnowAttention, or of a core loader."""
    if name in ("dense_steps", "dense_layers"):
        return "STRING"
    return {bool: "BOOLEAN", int: "INT", float: "FLOAT"}.get(type(DEFAULTS.get(name)), "COMBO")
