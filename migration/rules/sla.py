"""H3 SLA and its ports, which drop a fixed share of the key blocks."""

from .conversion import Conversion
from .dense import registered_backend
from .index_lists import joined, last, read_list
from .saved import SavedValues, Unconvertible

_ON_KITCHEN = {"comfy_kitchen": True, "triton": False, "hybrid": False}
_BLOCK_SIZES = {"32": "32x32", "64": "64x64", "128": "128x64"}
# Some saves hold the boolean true, which was the light setting, and others the word, which was the heavy one.
_REFERENCES = {
    **dict.fromkeys(("Off", "off", "False"), "off"),
    **dict.fromkeys(("Light", "light", "Manual"), "light"),
    **dict.fromkeys(("Heavy Enforcement", "heavy", "True"), "heavy"),
}


def h3_sla(old: SavedValues) -> Conversion:
    conversion = _engine(old, "")
    conversion.keep_share(1 - old.number("sparsity_ratio", 0, 1))
    if old.choice("engine", _ON_KITCHEN, "triton"):  # which ignores reference_protection
        conversion.inputs["protect"] = "text and audio" if old.flag("protect_audio") else "off"
    else:
        _protect(conversion, old, "protect_audio", "reference_protection")
    conversion.carry_min_tokens(old, "min_seq_len")
    if tail := last(old.count("dense_last_steps")):
        conversion.inputs["dense_steps"] = joined(read_list(old, "dense_steps"), tail)
    else:
        conversion.inputs["dense_steps"] = old.keep_link("dense_steps", lambda name: read_list(old, name))
    conversion.take_dense_calls(*old.used("dense_backend", off=("auto",)))
    if str(old.values.get("dense_backend")).startswith("sage:"):
        conversion.needs += ("sageattention",)
    conversion.drop(old.used("stabilize_motion", "tail_correction", "use_int8_pv", "disable_fp16_accum"))
    conversion = conversion.unless_disabled(old)
    conversion.drop(old.used("h3_cache"))  # it ran on a disabled node too
    return conversion


def fun_loader(old: SavedValues) -> Conversion:
    dense = registered_backend(old)
    if not old.flag("sla"):
        return dense
    conversion = _engine(old, "sla_")
    method = old.choice("sla_method", {name: name for name in ("sla", "sol-attn", "vsa", "veda")}, "sla")
    if method == "sla":
        conversion.keep_share(1 - old.number("sla_sparsity", 0, 1))
    elif method == "sol-attn":
        conversion.replace_threshold()
    else:
        raise Unconvertible(f"{method} relies on trained weights, and Winnow has no such method")
    _protect(conversion, old, "sla_protect_audio", "sla_references")
    conversion.carry_min_tokens(old, "sla_min_seq_len")
    steps = read_list(old, "sla_dense_steps", base=1)
    conversion.inputs["dense_steps"] = joined(steps, last(old.count("sla_dense_last_steps")))
    conversion.take_dense_calls(None if dense.disabled else "attention")
    conversion.needs += dense.needs
    conversion.differences.append("the old node skipped attention on MiniMax H3 only, and Winnow does on any model")
    conversion.drop(old.used("sla_tail", "sla_stabilize_motion", "sla_sparsity_start"))
    return conversion


def _engine(old: SavedValues, prefix: str) -> Conversion:
    if old.choice(prefix + "engine", _ON_KITCHEN, "triton"):
        return Conversion({"precision": "auto", "block_size": "64x64"}, ("comfy_kitchen",))
    precision = "auto" if old.flag("use_int8_qk") else "16-bit"
    block_size = old.choice(prefix + "block_size", _BLOCK_SIZES, "64")
    return Conversion({"precision": precision, "block_size": block_size}, ("triton",))


def _protect(conversion: Conversion, old: SavedValues, audio_name: str, references_name: str) -> None:
    audio = old.flag(audio_name)
    if references_name not in old:  # the audio switch then covered references too
        conversion.inputs["protect"] = "all" if audio else "off"
        return
    references = "light" if old.get(references_name) is True else old.choice(references_name, _REFERENCES)
    if references == "off":
        conversion.inputs["protect"] = "text and audio" if audio else "off"
        return
    conversion.inputs["protect"] = "all"
    if references == "light":
        conversion.differences.append("every reference token is protected, not the best 15%")
    if not audio:
        conversion.differences.append("text and audio are protected along with the references")
