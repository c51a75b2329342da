"""Ids for new nodes and links."""

import re
from collections.abc import Iterable
from typing import Any

from ..text import plain
from .ui_graph import Graph

_WHOLE_NUMBER = re.compile(r"[0-9]{1,100}")
_COUNTERS = {"node": ("last_node_id", "lastNodeId"), "link": ("last_link_id", "lastLinkId")}


def next_id(taken: Iterable[Any]) -> int:
    """The number after the highest of `taken`, which may hold numbers as text, and ids that are no numbers."""
    return 1 + max((int(used) for used in map(plain, taken) if _WHOLE_NUMBER.fullmatch(used)), default=0)


class UiIds:
    """The frontend counts ids across all the graphs of a workflow, of which the first is the root."""

    def __init__(self, graphs: list[Graph]) -> None:
        self._graphs = graphs
        self._next_ids: dict[str, int] = {}

    def take(self, kind: str, graph: Graph) -> int:
        """An id for a "node" or a "link" of `graph`. The workflow's saved counters are updated."""
        if kind not in self._next_ids:
            taken: list[Any] = [owner[key] for each in self._graphs for owner, key in _counters(each, kind)]
            taken += [used for each in self._graphs for used in (each.by_id if kind == "node" else each.links)]
            self._next_ids[kind] = next_id(taken)
        new_id = self._next_ids[kind]
        self._next_ids[kind] += 1
        for owner, key in _counters(self._graphs[0], kind) + _counters(graph, kind):
            owner[key] = new_id
        return new_id


def _counters(graph: Graph, kind: str) -> list[tuple[dict[str, Any], str]]:
    places = zip((graph.data, graph.data.get("state")), _COUNTERS[kind], strict=True)
    return [(owner, key) for owner, key in places if isinstance(owner, dict) and key in owner]
