"""H3SparseAttention and Radial attention, which thin out video tokens only."""

from .conversion import Conversion
from .index_lists import first, joined, last
from .saved import SavedValues

_KITCHEN, _TRITON, _SPARGE = ("comfy_kitchen",), ("triton",), ("spas_sage_attn",)
_BACKENDS = {  # precision, block size, packages
    "auto": ("auto", "64x64", ()),
    "Kitchen INT8": ("auto", "64x64", _KITCHEN),
    "Kitchen INT8 (experimental)": ("auto", "64x64", _KITCHEN),
    "Kitchen INT8 64Q x 64KV (Quality)": ("auto", "64x64", _KITCHEN),
    "Kitchen INT8 64x128 (experimental)": ("auto", "64x128", _KITCHEN),
    "Sparse Sage": ("auto", "128x64", _SPARGE),
    "FROST BF16 (SM89)": ("16-bit", "64x64", ()),
    "BF16 Triton": ("16-bit", "64x64", _TRITON),
    "INT8 Triton": ("16-bit", "64x64", _TRITON),  # its pack runs this as BF16
    "FP8 FlexAttention": ("auto", "64x64", _TRITON),
}


def h3_sparse(old: SavedValues) -> Conversion:
    conversion = _budget(old)
    if "enabled" in old or "layer_video_budgets" in old:  # widgets of the releases that had larger tiles
        conversion.inputs["block_size"] = "128x64"
    conversion.drop(old.used("denser_early_late_steps", "layer_video_budgets"))
    return conversion.unless_disabled(old)


def h3_sparse_advanced(old: SavedValues) -> Conversion:
    conversion = _budget(old)
    held = old.choice("early_schedule", {"Hold": True, "Ramp": False}, "Hold")
    dense = {}
    for end in ("early", "late"):
        steps = old.count(f"{end}_steps")
        whole = steps and old.number(f"{end}_kv", 0, 1, 0) == 1 and (held or end == "late")
        dense[end] = steps if whole else 0
        if steps and not whole:
            conversion.differences.append(f"the {end} steps run at the same density as the others")
    conversion.inputs["dense_steps"] = joined(first(dense["early"]), last(dense["late"]))
    return conversion


def radial(old: SavedValues) -> Conversion:
    inputs = {
        "method": "window",
        "precision": "auto",
        "dense_layers": first(old.count("dense_block")),
        "dense_steps": joined(first(old.count("dense_timestep")), last(old.count("last_dense_timestep"))),
        "block_size": old.choice("block_size", {"64": "64x64", "128": "128x128"}, "128"),
    }
    difference = "quality takes the place of decay_factor"
    conversion = Conversion(inputs, _SPARGE, [difference])
    conversion.take_dense_calls()
    conversion.carry_min_tokens(old, "min_tokens")
    return conversion


def _budget(old: SavedValues) -> Conversion:
    precision, block_size, needs = old.choice("backend", _BACKENDS, "auto")
    conversion = Conversion({"precision": precision, "block_size": block_size, "protect": "all"}, needs)
    conversion.keep_share(old.keep_link("video_budget", lambda name: old.number(name, 0, 1)))
    if old.values.get("video_token_order") != "Raster (stock H3 order)":
        conversion.differences.append("video tokens are not reordered into tiles")
    conversion.take_dense_calls()
    conversion.carry_min_tokens(old, "min_tokens")
    return conversion
