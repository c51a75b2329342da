"""The prompt that a frontend must give after a conversion, worked out from the one that it gave before.

Each use of an old node is converted by itself, as in an API prompt. None of the editing of links, promoted widgets
and lists is involved, so the browser can check that against this.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ..parsing import checked_copy
from ..rewrite import NodeRewrite, Variant, convert_values
from ..rules.saved import Linked, Unconvertible
from .api import ApiPrompt, is_link, is_node
from .ui_graph import UiNode


def expected_prompt(
    before: dict[str, Any], rewrites: Mapping[UiNode, NodeRewrite], patch_ids: Mapping[UiNode, Any]
) -> dict[str, Any]:
    """`patch_ids` are the ids of the nodes that were put after loaders."""
    prompt, planned = checked_copy(before), []
    for node, rewrite in rewrites.items():
        for use, variant in rewrite.variants.items():
            entry = None if use.prefix is None else prompt.get(use.prefix + node.id)
            if isinstance(entry, dict) and isinstance(entry.get("inputs"), dict):
                ids = use.prefix + node.id, f"{use.prefix}{patch_ids.get(node)}"
                planned.append((*ids, _for_one_use(node, rewrite, variant, entry)))
                entry["class_type"] = entry.get("class_type") or node.type
    document = ApiPrompt(prompt)
    for node_id, patch_id, rewrite in planned:
        document.apply(document.by_id[node_id], rewrite, patch_id)
    document.finish()
    bypassed = {node_id for node_id, _, rewrite in planned if rewrite.bypassed}
    return {node_id: entry for node_id, entry in prompt.items() if node_id not in bypassed}


def _for_one_use(node: UiNode, rewrite: NodeRewrite, variant: Variant, entry: dict[str, Any]) -> NodeRewrite:
    links = {name for name, value in entry["inputs"].items() if is_link(value)}
    if is_node(entry):  # The old node is installed, so the frontend has named its values, whatever their order.
        named = {name: value for name, value in entry["inputs"].items() if name not in links and value is not None}
        try:
            old = replace(variant.old, values={**variant.old.values, **named})
            variant = convert_values(rewrite.known_node, old, variant.outputs_used)
        except Unconvertible as reason:
            raise ValueError(f"{node.name} cannot be converted: {reason}.") from None
    values, rewired = {}, {}
    for new, value in variant.values.items():
        if isinstance(value, Linked):
            if value.name in links and rewrite.rewired.get(value.name) == new:
                rewired[value.name] = new
            value = rewrite.values[new] if value.value is None else value.value
        values[new] = value
    return replace(rewrite, values=values, rewired=rewired)
