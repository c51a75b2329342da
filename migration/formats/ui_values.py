"""Reads and writes a UI node's widget values: a list by position, a dict by name, or both."""

from collections.abc import Sequence
from typing import Any

from ..rules.saved import Unconvertible
from ..rules.table import KnownNode
from .ui_graph import NAMED_VALUES, VALUES

_KINDS = {"n": (int, float), "b": (bool,), "s": (str,)}


def read_values(node: dict[str, Any], known_node: KnownNode) -> tuple[dict[str, Any], list[str]]:
    """The values by name, and remarks on how they were read. The list wins, as it does in the frontend."""
    saved, named = node.get(VALUES), node.get(NAMED_VALUES)
    named = named if isinstance(named, dict) else {}
    if not saved:
        remarks = [] if named or not known_node.omitted else ["It had no saved values, so its defaults were used"]
        return dict(named or {**known_node.omitted, **known_node.unsaved}), remarks
    if isinstance(saved, dict):
        return saved, []
    if not isinstance(saved, list):
        raise Unconvertible(f"its {VALUES} is damaged")
    values = dict(zip(widget_names(known_node.layouts, saved), saved, strict=False))
    remarks = []
    if len(saved) > len(values):
        remarks.append(f"Saved values past the first {len(values)} belong to no known widget, and were ignored")
    if stale := [name for name, value in values.items() if named.get(name, value) != value]:
        remarks.append(f"{NAMED_VALUES} disagreed on {', '.join(stale)}, and was ignored")
    return values, remarks


def replace_values(node: dict[str, Any], values: dict[str, Any]) -> None:
    node[VALUES] = list(values.values())
    if NAMED_VALUES in node:
        node[NAMED_VALUES] = values


def change_values(node: dict[str, Any], known_node: KnownNode, changes: dict[str, Any]) -> None:
    saved = node.get(VALUES)
    if isinstance(saved, list):
        for index, name in enumerate(widget_names(known_node.layouts, saved)):
            saved[index] = changes.get(name, saved[index])
    for named in (saved, node.get(NAMED_VALUES)):
        if isinstance(named, dict):
            named.update({name: value for name, value in changes.items() if name in named})


def widget_names(layouts: Sequence[str], values: list[Any]) -> list[str]:
    """The names of `values`, by the first layout that holds them all, or else by the longest that they begin with.

    One node id can have several widget orders. A layout is `name:kinds` in saved order, each kind being
    n (number), b (boolean) or s (string).
    """
    parsed = [dict(widget.split(":") for widget in layout.split()) for layout in layouts]
    fitting = [layout for layout in parsed if all(map(_is_of_kind, values, layout.values()))]
    if not fitting:
        raise Unconvertible("its saved values match no known version of that node")
    layout = next((layout for layout in fitting if len(values) <= len(layout)), max(fitting, key=len))
    return [_child_of(values[0]) if name == "selection.*" else name for name in list(layout)[: len(values)]]


def _is_of_kind(value: Any, kinds: str) -> bool:
    return value is None or any(type(value) in _KINDS[kind] for kind in kinds)  # null: the slot of a linked widget


def _child_of(key: Any) -> str:
    """A DynamicCombo saves its key, and then the one widget that the key shows."""
    return "selection.keep_percent" if key in ("sla", "top-k (SLA)") else "selection.tau"
