"""Where a subgraph's instance keeps the values of its promoted widgets."""

from typing import Any

from .ui_graph import KEPT_VALUES, NAMED_VALUES, VALUES, UiNode, by_name, listed

OWN = "-1"  # in proxyWidgets: the widget is an input of the subgraph, not a view of an inner node's
Key = tuple[str, str]  # OWN and an input's name, or an inner node's id and its widget's name


class Instance:
    """Values are saved in the order of `proxyWidgets` if there is one, else in that of the inputs that are widgets."""

    def __init__(self, node: UiNode, widget_inputs: list[str], prefer_named: bool) -> None:
        self.node = node
        self._prefer_named = prefer_named
        self._proxies = listed(node.meta, "proxyWidgets")
        self.keys = [_key(proxy) for proxy in self._proxies] or [(OWN, name) for name in widget_inputs]
        self._quarantine = listed(node.meta, "proxyWidgetErrorQuarantine")
        self._dropped: set[Key] = set()
        if not self._proxies:
            self._restore_kept_values(widget_inputs)
            self._find_dropped_values()

    def has_lost(self, key: Key) -> bool:
        if key[0] != OWN:  # a view cannot be promoted again among values whose order is unknown
            return bool(self._dropped)
        return key in self._dropped and self.get(key) is None

    def views(self) -> list[Key]:
        """The inner widgets that the instance shows, or showed until the frontend found their node missing."""
        return list(dict.fromkeys([*self.keys, *(_original_key(entry) for entry in self._quarantine)]))

    def get(self, key: Key) -> Any:
        """None if nothing is saved, and the inner widget's value therefore counts."""
        return next((owner[at] for owner, at in self._places(key) if owner[at] is not None), None)

    def set(self, key: Key, value: Any) -> None:
        for owner, at in self._places(key):
            owner[at] = value

    def rename(self, key: Key, node_id: Any, name: str) -> None:
        """Point a view of an inner widget at the widget that replaces it."""
        if key not in self.keys and not self._dropped:
            self._promote_again(key)
        if key[0] != OWN and key in self.keys:
            self._proxies[self.keys.index(key)][:2] = [str(node_id), name]

    def remove(self, key: Key) -> None:
        for owner, at in self._places(key):
            del owner[at]
        self._quarantine[:] = [entry for entry in self._quarantine if _original_key(entry) != key]
        if key in self.keys:
            index = self.keys.index(key)
            del self.keys[index], self._proxies[index : index + 1]

    def _promote_again(self, key: Key) -> None:
        """Move a view from the frontend's quarantine back into proxyWidgets, which it promotes on loading."""
        value = self.get(key)
        self.remove(key)
        values = [*listed(self.node.data, VALUES), *[None] * len(self.keys)][: len(self.keys)]
        self.node.data[VALUES] = [*values, value]
        self._proxies = self.node.meta["proxyWidgets"] = [*(self._proxies or map(list, self.keys)), list(key)]
        self.keys.append(key)

    def _restore_kept_values(self, names: list[str]) -> None:
        data, kept = self.node.data, self.node.kept_values
        others = [name for name in names if name not in kept]
        if kept and len(others) == len(listed(data, VALUES)):
            values = kept | dict(zip(others, listed(data, VALUES), strict=True))
            data[VALUES] = [values[name] for name in names]
            if NAMED_VALUES in data:
                data[NAMED_VALUES] = kept | by_name(data, NAMED_VALUES)
            del self.node.meta[KEPT_VALUES]

    def _find_dropped_values(self) -> None:
        """A frontend that writes previewExposures saves the value of every widget, but a missing node has none."""
        values = listed(self.node.data, VALUES)
        if len(values) < len(self.keys) and (values or "previewExposures" in self.node.meta):
            named = [key for key in self.keys if key[1] in by_name(self.node.data, NAMED_VALUES)]
            placed = named if len(named) == len(values) else []
            self._dropped, self.keys = set(self.keys) - set(placed), placed

    def _places(self, key: Key) -> list[tuple[Any, Any]]:
        """Every copy of the value, the one that the frontend prefers first."""
        data = self.node.data
        places: list[tuple[Any, Any]] = [
            (entry, "hostValue") for entry in self._quarantine if _original_key(entry) == key and "hostValue" in entry
        ]
        values = listed(data, VALUES)
        if key in self.keys[: len(values)]:
            places.append((values, self.keys.index(key)))
        for named in (data.get(VALUES), data.get(NAMED_VALUES)):
            if isinstance(named, dict) and key[0] == OWN and key[1] in named:
                places.append((named, key[1]))
        if self._prefer_named and NAMED_VALUES in data:
            places.sort(key=lambda place: place[0] is not data[NAMED_VALUES])
        return places


def _original_key(entry: Any) -> Key:
    return _key(entry.get("originalEntry") if isinstance(entry, dict) else None)


def _key(proxy: Any) -> Key:
    return (str(proxy[0]), str(proxy[1])) if isinstance(proxy, list) and len(proxy) > 1 else ("", "")
