"""A UI workflow's graphs, indexed. These classes edit the JSON in place, and ignore malformed parts."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Any

from ..text import node_name, one_line

SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS = "-10", "-20"  # the ids at the outer end of a subgraph's links
BYPASSED, MUTED = 4, 2
VALUES, NAMED_VALUES = "widgets_values", "widgets_values_named"  # a node's keys
# The frontend drops a value that has no widget, as when its node is missing. web/conversion/kept_values.js puts such
# values into this property, by name.
KEPT_VALUES = "winnow_kept_values"
_LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")


def listed(owner: Any, key: str) -> list[Any]:
    value = owner.get(key) if isinstance(owner, dict) else None
    return value if isinstance(value, list) else []


def by_name(owner: dict[str, Any], key: str) -> dict[str, Any]:
    value = owner.get(key)
    return value if isinstance(value, dict) else {}


def objects(owner: Any, key: str) -> list[dict[str, Any]]:
    return [item for item in listed(owner, key) if isinstance(item, dict)]


def graphs_of(workflow: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """The workflow, then every subgraph that it or another subgraph defines."""
    pending = [workflow]
    for graph in pending:
        yield graph
        pending += objects(graph.get("definitions"), "subgraphs")


def grouped_nodes(workflow: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """The nodes inside group nodes, the forerunner of subgraphs, each with its group's name."""
    for name, group in by_name(by_name(workflow, "extra"), "groupNodes").items():
        for node in objects(group, "nodes"):
            yield name, node


class Link:
    """An array in a version 0.4 graph, and an object in later ones and in subgraphs."""

    def __init__(self, data: Any) -> None:
        self.data = data

    def __getitem__(self, field: str) -> Any:
        return self.data.get(field) if isinstance(self.data, dict) else self.data[_LINK_FIELDS.index(field)]

    def update(self, **fields: Any) -> None:
        for field, value in fields.items():
            self.data[field if isinstance(self.data, dict) else _LINK_FIELDS.index(field)] = value

    @property
    def origin(self) -> tuple[str, str]:
        return str(self["origin_id"]), str(self["origin_slot"])


@dataclass(eq=False)
class UiNode:
    graph: "Graph"
    data: dict[str, Any]
    id: str
    type: str

    @property
    def name(self) -> str:
        return node_name(self.id, self.data.get("title"), self.type, self.graph.place)

    @property
    def meta(self) -> dict[str, Any]:
        return by_name(self.data, "properties")

    @property
    def runs(self) -> bool:
        return self.data.get("mode") not in (BYPASSED, MUTED)

    @property
    def takes_a_model(self) -> bool:
        return any(socket.get("type") == "MODEL" or socket.get("name") == "model" for socket in self.inputs)

    @property
    def kept_values(self) -> dict[str, Any]:
        return by_name(self.meta, KEPT_VALUES)

    @property
    def key(self) -> Hashable:
        return self.graph, self.id

    @property
    def sparsity(self) -> bool:
        """The value of that widget, if this is a WinnowAttention."""
        return listed(self.data, VALUES)[:1] != [False]

    @property
    def inputs(self) -> list[dict[str, Any]]:
        return objects(self.data, "inputs")

    def links_in(self) -> dict[str, Link]:
        """The incoming links, by the name of their widget or socket."""
        links = ((input_name(socket), self.graph.links.get(str(socket.get("link")))) for socket in self.inputs)
        return {name: link for name, link in links if link}


def input_name(socket: dict[str, Any]) -> str:
    widget = socket.get("widget")
    return str(widget["name"] if isinstance(widget, dict) and "name" in widget else socket.get("name"))


class Graph:
    def __init__(self, data: dict[str, Any], is_root: bool) -> None:
        self.data = data
        self.id = None if is_root else str(data.get("id"))
        self.place = "" if is_root else f' in subgraph "{one_line(data.get("name", self.id))}"'
        self.nodes = [UiNode(self, node, str(node.get("id")), str(node.get("type"))) for node in objects(data, "nodes")]
        self.by_id = {node.id: node for node in self.nodes}
        links = [Link(link) for link in listed(data, "links") if _is_link(link)]
        self.links = {str(link["id"]): link for link in links}
        self._as_arrays = isinstance(links[0].data, list) if links else is_root and data.get("version") != 1
        self._removed: dict[str, Link] = {}
        self._leaving: dict[tuple[str, str], list[Link]] = defaultdict(list)
        for link in self.links.values():
            self._leaving[link.origin].append(link)
        self._sockets = {str(socket.get("link")): (node, socket) for node in self.nodes for socket in node.inputs}

    def leaving(self, origin: tuple[str, str]) -> list[Link]:
        return [link for link in self._leaving[origin] if str(link["id"]) not in self._removed]

    def target(self, link: Link) -> tuple[UiNode, dict[str, Any]] | None:
        """The node and the socket that the link entered when the graph was read."""
        return self._sockets.get(str(link["id"]))

    def add_link(self, *fields: Any) -> None:
        link = list(fields) if self._as_arrays else dict(zip(_LINK_FIELDS, fields, strict=True))
        self.data["links"] = listed(self.data, "links")
        self.data["links"].append(link)

    def remove_link(self, link: Link) -> None:
        self._removed[str(link["id"])] = link

    def finish(self) -> None:
        """Take the removed links out of every list that names them, in one pass."""
        if not self._removed:
            return
        gone = self._removed
        self.data["links"] = [
            link for link in self.data["links"] if not (_is_link(link) and str(Link(link)["id"]) in gone)
        ]
        extra = self.data.get("extra")
        holders = [(output, "links") for node in objects(self.data, "nodes") for output in objects(node, "outputs")]
        holders += [(slot, "linkIds") for slot in objects(self.data, "inputs")]
        holders += [(reroute, "linkIds") for owner in (self.data, extra) for reroute in objects(owner, "reroutes")]
        for holder, key in holders:
            listed(holder, key)[:] = [link_id for link_id in listed(holder, key) if str(link_id) not in gone]
        extensions = listed(extra, "linkExtensions")
        extensions[:] = [item for item in extensions if not (isinstance(item, dict) and str(item.get("id")) in gone)]


def _is_link(link: Any) -> bool:
    return "id" in link if isinstance(link, dict) else isinstance(link, list) and len(link) >= len(_LINK_FIELDS)
