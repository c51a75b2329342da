"""The promoted widgets of a subgraph's instance, wherever a frontend has saved their values.

A widget is promoted in one of two ways. Today it is linked to an input of the subgraph. Older frontends instead list
it in `proxyWidgets`, which makes it a *proxy*. Newer ones turn a proxy into an input on loading, or, if its node is
missing, move it to `proxyWidgetErrorQuarantine`.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from ..text import plain
from .ui_graph import KEPT_VALUES, NAMED_VALUES, VALUES, UiNode, by_name, listed, objects

INPUT = "-1"  # in place of a node's id: the name is that of an input of the subgraph
_PROXIES, _QUARANTINE = "proxyWidgets", "proxyWidgetErrorQuarantine"
_NESTED_NAME = re.compile(r"(?:\s*(\d+)\s*:\s*)*(.*)", re.DOTALL)  # a proxy of a proxy, such as "8: steps"

Key = tuple[str, str]  # INPUT and an input's name, or an inner node's id and its widget's name


@dataclass(eq=False)
class Widget:
    entry: list[Any]  # as in proxyWidgets
    value: Any = None  # None leaves the value to the inner widget
    in_list: bool = False  # widgets_values has a place for it
    lost: bool = False  # a frontend that lacked the inner node has dropped the value
    quarantined: dict[str, Any] | None = None
    removed: bool = False

    @property
    def key(self) -> Key:
        return plain(self.entry[0]), self._name[2]

    @property
    def inner_id(self) -> str | None:
        """For a proxy of an inner instance's widget: the node behind that, where the entry names it."""
        return self._name[1] or next(map(plain, self.entry[2:]), None)

    @property
    def _name(self) -> re.Match[str]:
        match = _NESTED_NAME.fullmatch(str(self.entry[1]))
        assert match
        return match


class Instance:
    def __init__(self, node: UiNode, inputs: Collection[str], linked: Mapping[Key, str], prefer_named: bool) -> None:
        """`inputs` are the subgraph's inputs that feed widgets, and `linked` gives the input of each such widget."""
        self.node = node
        self.has_proxies = bool(listed(node.meta, _PROXIES))
        entries = listed(node.meta, _PROXIES) or [[INPUT, name] for name in inputs]
        self._widgets = [Widget(_entry(entry)) for entry in entries]
        quarantine = [
            Widget(_entry(item.get("originalEntry")), item.get("hostValue"), quarantined=item)
            for item in objects(node.meta, _QUARANTINE)
        ]
        self.inputs: dict[str, Widget] = {}
        self.proxies: dict[Key, list[Widget]] = defaultdict(list)
        self._set_aside: dict[str, list[Widget]] = defaultdict(list)  # in the quarantine, by input
        for widget in (*self._widgets, *quarantine):
            name = str(widget.entry[1]) if widget.key[0] == INPUT else linked.get(widget.key)
            if name is None:
                self.proxies[widget.key].append(widget)
            elif widget.quarantined:
                self._set_aside[name].append(widget)
            else:
                self.inputs.setdefault(name, widget)
        self._quarantine = quarantine
        self.is_misaligned = False  # values have left its list, and nothing says which widgets the others belong to
        self._read_values(prefer_named)
        self.is_complete = all(widget.in_list for widget in self._widgets) and not self.is_misaligned
        self.edited = bool(node.kept_values) and not self.is_misaligned

    def add_input(self, name: str, entry: list[str]) -> None:
        self.inputs[name] = Widget(entry, in_list=self.is_complete)
        self._widgets.append(self.inputs[name])
        self.edited = True

    def save(self) -> None:
        data, meta = self.node.data, self.node.meta
        # The frontend would load a null in the list as the value. Among the kept values, it means the inner widget's.
        unset: dict[str, None] = {}
        for name, widget in self.inputs.items():
            if widget.in_list and widget.value is None and not (widget.removed or self.has_proxies):
                unset[name], widget.in_list = None, False
        widgets = [widget for widget in self._widgets if not widget.removed]
        data[VALUES] = [widget.value for widget in widgets if widget.in_list]
        if NAMED_VALUES in data:
            inputs = (item for item in self.inputs.items() if not item[1].removed)
            data[NAMED_VALUES] = {name: widget.value for name, widget in inputs if widget.value is not None}
        if self.has_proxies:
            meta[_PROXIES] = [widget.entry for widget in widgets]
        for name, set_aside in self._set_aside.items():  # its value, which the frontend would prefer, is in the list
            for widget in set_aside:
                widget.removed = name in self.inputs
        if _QUARANTINE in meta:
            meta[_QUARANTINE] = [widget.quarantined for widget in self._quarantine if not widget.removed]
        meta.pop(KEPT_VALUES, None)
        meta.update({KEPT_VALUES: unset} if unset else {})

    def _read_values(self, prefer_named: bool) -> None:
        values, named = listed(self.node.data, VALUES), by_name(self.node.data, NAMED_VALUES)
        kept = self.node.kept_values
        holders, dropped = self._widgets, False
        if not self.has_proxies and len(values) < len(holders):
            # A frontend that writes previewExposures saves the value of every widget, but a missing node has none.
            dropped = bool(values or kept) or "previewExposures" in self.node.meta
            live = [name for name in self.inputs if name not in kept]
            if len(live) != len(values):
                live = [name for name in live if name in named]
            holders = [self.inputs[name] for name in live] if len(live) == len(values) else []
        for widget, value in zip(holders, values, strict=False):
            widget.value, widget.in_list = value, True

        for name, widget in self.inputs.items():
            set_aside = self._set_aside.get(name, [])
            places = [kept.get(name), named.get(name) if prefer_named else None]
            places += [each.value for each in set_aside if each.key[0] == INPUT]
            places += [widget.value, named.get(name), *(each.value for each in set_aside)]
            widget.value = next((value for value in places if value is not None), None)
            widget.lost = dropped and widget.value is None and not (widget.in_list or name in kept or set_aside)
        if not self.has_proxies and (dropped or any(widget.value is not None for widget in self._widgets)):
            self.is_misaligned = len(holders) < len(values) and any(widget.lost for widget in self._widgets)
            for widget in self._widgets:
                widget.in_list = True


def _entry(entry: Any) -> list[Any]:
    return entry if isinstance(entry, list) and len(entry) > 1 else ["", ""]
