"""Reads the node's inputs from Python keywords. Unlike a saved workflow's, each was written on purpose."""

from collections.abc import Iterable
from dataclasses import fields, replace
from numbers import Real
from typing import Any

from ..kernels.library.api import Sparsity
from ..kernels.library.fallback import warn_once
from ..kernels.spec.sparsity import SparsityConfig
from ..sampling.settings import BLOCK_SIZE_NAMES, IGNORED_WHEN, NodeInputs, Settings

NAMES = [field.name for field in fields(NodeInputs)]
SET_BY_A_SPARSITY = ("quality", "method", "density", "error_limit", "block_size")


def settings_from(keywords: dict[str, Any]) -> Settings:
    """Raises for a keyword or a value that is wrong, and warns of one that the others leave without effect."""
    if unknown := [name for name in keywords if name not in NAMES]:
        raise TypeError(f"Winnow has no input called {unknown[0]!r}. Its inputs are: {', '.join(NAMES)}.")
    sparsity = keywords.get("sparsity")
    values = keywords | (_fields_of(sparsity, keywords) if isinstance(sparsity, SparsityConfig) else {})
    inputs = NodeInputs(**_as_widget_values(values))
    Settings.from_inputs(replace(inputs, sparsity=True))  # with sparsity off, it would not check the other inputs
    settings = Settings.from_inputs(inputs)
    if "save_vram" in keywords:
        warn_once("Winnow ignores save_vram, since only the ComfyUI node can run a model in pieces.")
    for name in keywords:
        for other, idle in IGNORED_WHEN.get(name, {}).items():
            if (value := getattr(inputs, other)) in idle:
                warn_once(f"Winnow ignores {name}, since {other} is {value!r}.")
                break
    return replace(settings, sparsity=sparsity) if isinstance(sparsity, SparsityConfig) else settings


def _fields_of(sparsity: SparsityConfig, keywords: dict[str, Any]) -> dict[str, Any]:
    if twice := [name for name in SET_BY_A_SPARSITY if name in keywords]:
        raise ValueError(f"The Sparsity already sets {' and '.join(twice)}. Give one or the other.")
    if sparsity.protected or sparsity.protected_keys or sparsity.grid:
        raise ValueError(
            "Leave protected, protected_keys and grid out of this Sparsity, since they belong to each call. "
            "SamplingRun.attention takes protected and grid, and patch_diffusers finds them itself."
        )
    numbers = {"density": sparsity.density, "error_limit": sparsity.limit, "block_size": sparsity.block_size}
    return {"sparsity": True, "method": sparsity.method, **numbers}


def _as_widget_values(given: dict[str, Any]) -> dict[str, Any]:
    values = given | {name: _as_text(given[name]) for name in ("dense_steps", "dense_layers") if name in given}
    chosen = {name: given[name] for name in ("method", "density", "error_limit", "block_size") if name in given}
    if isinstance(block_size := chosen.get("block_size"), str):
        chosen["block_size"] = BLOCK_SIZE_NAMES.get(block_size, block_size)
    sparsity = Sparsity.preset(NodeInputs.quality, **chosen)  # which checks them, and fills in those that are missing
    values["block_size"] = "{}x{}".format(*sparsity.block_size)
    if "density" in given or "error_limit" in given:
        values = {"quality": "custom"} | values | {"density": sparsity.density, "error_limit": sparsity.limit}
    if (is_sparse := given.get("sparsity", True)) not in (True, False, None):
        raise ValueError(f"sparsity cannot be {is_sparse!r}. Give True, False or a Sparsity.")
    for name in ("start_percent", "end_percent", "min_tokens"):
        if not (isinstance(number := given.get(name, 0), Real) and float(number) >= 0):
            raise ValueError(f"{name} is {number!r}. Give a number, from 0.")
    return values | {"sparsity": bool(is_sparse)}


def _as_text(indices: Any) -> str:
    """A list of steps or layers as the node takes it, from one index or from any collection of them."""
    indices = indices.tolist() if hasattr(indices, "tolist") else indices  # a tensor, or NumPy's array or number
    if isinstance(indices, Iterable) and not isinstance(indices, str):
        return ", ".join(_as_text(index) for index in indices)
    return "" if indices is None else str(indices)
