"""Names the values of a UI save. One node id can have several widget orders, told apart by length and by type."""

from collections.abc import Sequence
from typing import Any

from .saved import Unconvertible

_KINDS = {"n": (int, float), "b": (bool,), "s": (str,)}


def widget_names(layouts: Sequence[str], values: list[Any]) -> list[str]:
    """The names of `values`, by the first layout that holds them all, or else by the longest that they begin with.

    A layout is `name:kinds` in saved order, each kind being n (number), b (boolean) or s (string).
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
