"""Reads and writes a UI node's widget values: a list by position, a dict by name, or both."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from ..rules.saved import Unconvertible
from ..rules.sol import SELECTIONS
from ..rules.table import KnownNode
from ..text import one_line
from .ui_graph import KEPT_VALUES, NAMED_VALUES, VALUES, UiNode, by_name, listed

_NUMBER = re.compile(r"-?[0-9.]+([eE][-+]?[0-9]+)?")
_KINDS = {"n": (int, float), "b": (bool,), "s": (str,)}


def read_values(node: UiNode, known_node: KnownNode, prefer_named: bool) -> tuple[dict[str, Any], list[str]]:
    """The values by name, and remarks on how they were read."""
    if KEPT_VALUES in node.meta and not node.data.get(VALUES):  # the inputs of an API file's node
        return {**known_node.omitted, **node.kept_values}, []
    values, remarks = _saved_values(node, known_node, prefer_named)
    return values | node.kept_values, remarks  # those are from a subgraph that was unpacked


def _saved_values(node: UiNode, known_node: KnownNode, prefer_named: bool) -> tuple[dict[str, Any], list[str]]:
    saved, named = node.data.get(VALUES), by_name(node.data, NAMED_VALUES)
    if not saved:
        remarks = [] if named or not known_node.omitted else ["It had no saved values, so its defaults were used"]
        return dict(named or {**known_node.omitted, **known_node.unsaved}), remarks
    if not isinstance(saved, (dict, list)):
        raise Unconvertible("its saved values are damaged")
    try:
        values = (
            saved
            if isinstance(saved, dict)
            else dict(zip(widget_names(known_node.layouts, saved), saved, strict=False))
        )
    except Unconvertible:
        if prefer_named and any(map(known_node.has_input, named)):
            return named, []
        raise
    remarks = []
    if len(saved) > len(values):
        remarks.append(f"Saved values past the first {len(values)} belong to no known widget, and were ignored")
    if stale := [one_line(name) for name, value in values.items() if named.get(name, value) != value]:
        used = "saved by name" if prefer_named else "in the list"
        remarks.append(f"The file has two values for {', '.join(stale)}, and the one {used} was used")
    return values | named if prefer_named else values, remarks


def replace_values(node: dict[str, Any], values: dict[str, Any]) -> None:
    node[VALUES] = list(values.values())
    if NAMED_VALUES in node:
        node[NAMED_VALUES] = values


def change_values(node: dict[str, Any], known_node: KnownNode, changes: dict[str, Any]) -> None:
    with contextlib.suppress(Unconvertible):  # a list of unknown order, whose values were read by name
        for index, name in enumerate(widget_names(known_node.layouts, listed(node, VALUES))):
            node[VALUES][index] = changes.get(name, node[VALUES][index])
    for named in (node.get(VALUES), node.get(NAMED_VALUES), node["properties"].get(KEPT_VALUES)):
        if isinstance(named, dict):
            named.update({name: value for name, value in changes.items() if name in named})


def restore_primitive(node: UiNode) -> None:
    """A PrimitiveNode has no widgets, and so no list, while the node that it feeds is missing."""
    if node.type == "PrimitiveNode" and node.kept_values:
        kept = node.meta.pop(KEPT_VALUES)
        node.data[VALUES] = [kept[name] for name in ("value", "control_after_generate") if name in kept]


def widget_names(layouts: Sequence[str], values: list[Any]) -> list[str]:
    """The names of `values`, by the first layout that holds them all, or else by the longest that they begin with.

    One node id can have several widget orders. A layout is `name:kinds` in saved order, each kind being
    n (number), b (boolean) or s (string).
    """
    parsed = [dict(widget.split(":") for widget in layout.split()) for layout in layouts]
    fitting = [layout for layout in parsed if all(map(_is_of_kind, values, layout.values()))]
    fitting = fitting or [layout for layout in parsed if all(map(_reads_as_kind, values, layout.values()))]
    if not fitting:
        raise Unconvertible("its saved values match no known version of that node")
    layout = next((layout for layout in fitting if len(values) <= len(layout)), max(fitting, key=len))
    return [_child_of(values[0]) if name == "selection.*" else name for name in list(layout)[: len(values)]]


def _is_of_kind(value: Any, kinds: str) -> bool:
    return value is None or any(type(value) in _KINDS[kind] for kind in kinds)  # null: the slot of a linked widget


def _reads_as_kind(value: Any, kinds: str) -> bool:
    """ComfyUI takes "0.8" for a number too."""
    return _is_of_kind(value, kinds) or ("n" in kinds and isinstance(value, str) and bool(_NUMBER.fullmatch(value)))


def _child_of(key: Any) -> str:
    """A DynamicCombo saves its key, and then the one widget that the key shows."""
    return "selection.tau" if SELECTIONS.get(key) == "threshold" else "selection.keep_percent"
