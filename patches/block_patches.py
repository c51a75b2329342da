"""Marks the attention that another node's block patch calls itself, as a control tower does. It stays dense.

The mark is a key of the options that the patch is given, so torch.compile traces it like any other of their keys.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

IN_PATCH_KEY = "winnow_in_patch"
BLOCK_PATCHES = ("double_block", "single_block", "noise_refiner", "post_input")

Patch = Callable[..., Any]  # takes a dict of the block's inputs; one that replaces a block also gets that block


def marking_patches(options: Mapping[str, Any]) -> dict[str, Any]:
    """The entries that replace those in one forward's options, with each block patch wrapped to mark its calls."""
    changes: dict[str, Any] = {}
    if patches := options.get("patches"):
        marked = {name: [_Marking(patch) for patch in patches[name]] for name in BLOCK_PATCHES if name in patches}
        changes["patches"] = patches | marked
    if blocks := (options.get("patches_replace") or {}).get("dit"):
        marked_blocks = {block: _Marking(patch) for block, patch in blocks.items()}
        changes["patches_replace"] = options["patches_replace"] | {"dit": marked_blocks}
    return changes


class _Marking:
    """Stands in for a patch, whose attributes other nodes may still ask for."""

    def __init__(self, patch: Patch) -> None:
        self.__wrapped__ = patch

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "__wrapped__"), name)

    def __call__(self, inputs: Any, *rest: Any) -> Any:
        options = inputs.get("transformer_options") if isinstance(inputs, dict) else None
        if options is None:
            return self.__wrapped__(inputs, *rest)
        if rest and "original_block" in rest[0]:
            block = functools.partial(_run_own_block, rest[0]["original_block"], options)
            rest = (rest[0] | {"original_block": block}, *rest[1:])
        return _with_mark([options], True, self.__wrapped__, inputs, *rest)


def _run_own_block(block: Patch, given: dict[str, Any], inputs: dict[str, Any]) -> Any:
    """The block reads the options that the patch was given, or a copy that the patch passes to it."""
    return _with_mark([given, inputs.get("transformer_options", given)], False, block, inputs)


def _with_mark(dicts: list[dict[str, Any]], mark: bool, function: Patch, *args: Any) -> Any:
    before = [options.get(IN_PATCH_KEY, False) for options in dicts]
    for options in dicts:
        options[IN_PATCH_KEY] = mark
    result = function(*args)  # after an exception the forward is over, and its options with it
    for options, earlier in zip(dicts, before, strict=True):
        options[IN_PATCH_KEY] = earlier
    return result
