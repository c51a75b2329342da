"""Reads and writes a UI node's widget values: a list by position, a dict by name, or both."""

from typing import Any

from .layouts import widget_names
from .saved import Unconvertible
from .table import Entry
from .ui_graph import NAMED_VALUES, VALUES


def read_values(node: dict[str, Any], entry: Entry) -> tuple[dict[str, Any], list[str]]:
    """The values by name, and remarks on how they were read. The list wins, as it does in the frontend."""
    saved, named = node.get(VALUES), node.get(NAMED_VALUES)
    named = named if isinstance(named, dict) else {}
    if not saved:
        remarks = [] if named or not entry.omitted else ["It had no saved values, so its defaults were used"]
        return dict(named or {**entry.omitted, **entry.unsaved}), remarks
    if isinstance(saved, dict):
        return saved, []
    if not isinstance(saved, list):
        raise Unconvertible(f"its {VALUES} is damaged")
    values = dict(zip(widget_names(entry.layouts, saved), saved, strict=False))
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


def change_values(node: dict[str, Any], entry: Entry, changes: dict[str, Any]) -> None:
    saved = node.get(VALUES)
    if isinstance(saved, list):
        for index, name in enumerate(widget_names(entry.layouts, saved)):
            saved[index] = changes.get(name, saved[index])
    for named in (saved, node.get(NAMED_VALUES)):
        if isinstance(named, dict):
            named.update({name: value for name, value in changes.items() if name in named})
