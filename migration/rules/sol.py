"""The Sol-Attn nodes and core's BlockSparseAttention: a threshold or a fixed share, within part of the denoising."""

from .conversion import Conversion
from .index_lists import first, joined, last, read_list
from .saved import SavedValues, Unconvertible
from .target import DEFAULTS

SELECTIONS = {
    **dict.fromkeys(("sol-attn", "adaptive tau", "Sol-Attn (adaptive tau)"), "threshold"),
    **dict.fromkeys(("sla", "top-k (SLA)"), "share"),
    "spark-attn": "spark",
    **dict.fromkeys(("vsa", "VSA (FastVideo)"), "vsa"),
}
_SINKS = {"exact_kv": "all", "exact_kv_and_rows": "all", "text_and_audio": "text and audio", "off": "off"}
_NOW_PROTECTED = "text, audio and references are now protected"


def sol_triton(old: SavedValues) -> Conversion:
    return _with_layer_list(_sol(old, old.flag("int8_qk"), ("triton",)), old)


def sol_kitchen(old: SavedValues) -> Conversion:
    return _with_layer_list(_sol(old, True, ("comfy_kitchen",)), old)


def sol_h3(old: SavedValues) -> Conversion:
    conversion = sol_triton(old)
    if "sink_conditioning" not in old:
        conversion.differences.append(_NOW_PROTECTED)
    if "dense_percent" in old:
        conversion.inputs["start_percent"] = old.keep_link("dense_percent", lambda name: old.number(name, 0, 1))
        if conversion.inputs["start_percent"]:
            conversion.differences.append(
                "start_percent may end the dense start at another step than dense_percent did"
            )
    return conversion.unless_disabled(old)


def sol_shared_id(old: SavedValues) -> Conversion:
    """Two packs' SolAttentionPatch. Here dense_blocks is a count of the layers at each end."""
    flex = old.values.get("backend") == "flex"
    conversion = _sol(old, old.flag("int8_qk"), ("triton",))
    if flex:
        conversion.inputs["block_size"] = "128x128"
    if conversion.inputs["protect"] == "all" and (flex or "sink_conditioning" not in old):
        conversion.differences.append(_NOW_PROTECTED)
    ends = old.count("dense_blocks")
    conversion.inputs["dense_layers"] = read_list(old, "dense_block_ranges") or joined(first(ends), last(ends))
    return conversion.unless_disabled(old)


def _with_layer_list(conversion: Conversion, old: SavedValues) -> Conversion:
    conversion.inputs["dense_layers"] = old.keep_link("dense_blocks", lambda name: read_list(old, name))
    return conversion


def _sol(old: SavedValues, int8: bool, needs: tuple[str, ...]) -> Conversion:
    conversion = Conversion({"precision": "auto" if int8 else "16-bit"}, needs)
    selection = old.choice("selection", SELECTIONS, "sol-attn")
    if selection == "vsa":
        raise Unconvertible("vsa relies on trained weights, and Winnow has no such method")
    if selection == "share":
        conversion.keep_share(old.number("selection.keep_percent", 0, 100) / 100)
        conversion.inputs["block_size"] = "64x64"
        conversion.differences.append("what is skipped is no longer estimated. Method clustered does estimate it")
    elif selection == "spark":
        share = old.number("selection.keep_percent", 0, 100) / 100
        conversion.keep_share(share if share == 1 else share / 2, "clustered")
        if share < 1:
            conversion.differences.append("density is half of keep_percent, since single keys are kept, not blocks")
    else:
        conversion.replace_threshold()
    for name in ("start_percent", "end_percent"):
        conversion.inputs[name] = old.keep_link(name, lambda name: old.number(name, 0, 1, DEFAULTS[name]))
    start, end = conversion.inputs["start_percent"], conversion.inputs["end_percent"]
    if isinstance(start, float) and isinstance(end, float) and start > end:
        raise Unconvertible("its start_percent is after its end_percent. Swap them and try again")
    conversion.carry_min_tokens(old, "min_tokens")
    conversion.inputs["protect"] = old.choice("sink_conditioning", _SINKS, "exact_kv")
    conversion.take_dense_calls()
    conversion.drop(old.used("morton", "extra_tokens", "routed_cap_percent", "tau_end", "tau_profile"))
    if int8:
        conversion.drop(old.used("int8_pv"))
    return conversion
