"""A UI workflow's graphs, indexed. These classes edit the JSON in place, and ignore malformed parts."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..text import node_name, one_line, plain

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
        self.id = plain(self["id"])
        self.origin = plain(self["origin_id"]), plain(self["origin_slot"])  # as it was when the graph was read

    def __getitem__(self, field: str) -> Any:
        return self.data.get(field) if isinstance(self.data, dict) else self.data[_LINK_FIELDS.index(field)]

    def update(self, **fields: Any) -> None:
        for field, value in fields.items():
            self.data[field if isinstance(self.data, dict) else _LINK_FIELDS.index(field)] = value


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
        return any(socket.get("type") == "MODEL" or name == "model" for name, socket in self.sockets.items())

    @property
    def kept_values(self) -> dict[str, Any]:
        return by_name(self.meta, KEPT_VALUES)

    @cached_property
    def sockets(self) -> dict[str, dict[str, Any]]:
        """The inputs as they were read, by the name of their widget or else their own."""
        return {_input_name(socket): socket for socket in objects(self.data, "inputs")}

    @cached_property
    def links(self) -> dict[str, Link]:
        """The incoming links as they were read, by the same names."""
        links = ((name, self.graph.links.get(plain(socket.get("link")))) for name, socket in self.sockets.items())
        return {name: link for name, link in links if link}


def _input_name(socket: dict[str, Any]) -> str:
    widget = socket.get("widget")
    return str(widget["name"] if isinstance(widget, dict) and "name" in widget else socket.get("name"))


def add_widget_socket(node: dict[str, Any], name: str, kind: str, link_id: Any) -> int:
    """Returns its slot."""
    node["inputs"] = listed(node, "inputs")
    node["inputs"].append({"name": name, "type": kind, "widget": {"name": name}, "link": link_id})
    return len(node["inputs"]) - 1


class Graph:
    def __init__(self, data: dict[str, Any], is_root: bool) -> None:
        self.data = data
        self.id = None if is_root else str(data.get("id"))
        self.place = "" if is_root else f' in subgraph "{one_line(data.get("name", self.id))}"'
        self.nodes = [
            UiNode(self, node, plain(node.get("id")), str(node.get("type"))) for node in objects(data, "nodes")
        ]
        self.by_id = {node.id: node for node in self.nodes}
        links = [Link(link) for link in listed(data, "links") if _is_link(link)]
        self.links = {link.id: link for link in links}
        self._as_arrays = isinstance(links[0].data, list) if links else is_root and data.get("version") != 1
        self._removed: dict[str, Link] = {}
        self._leaving: dict[tuple[str, str], list[Link]] = defaultdict(list)
        for link in self.links.values():
            self._leaving[link.origin].append(link)
        self._targets = {link.id: (node, name) for node in self.nodes for name, link in node.links.items()}
        sockets = {str(slot): socket for slot, socket in enumerate(objects(data, "inputs"))}
        self.input_names = {slot: str(socket.get("name")) for slot, socket in sockets.items()}
        self.inputs = {self.input_names[slot]: (slot, socket) for slot, socket in sockets.items()}

    def leaving(self, origin: tuple[str, str]) -> list[Link]:
        return [link for link in self._leaving[origin] if link.id not in self._removed]

    def target(self, link: Link) -> tuple[UiNode, str] | None:
        """The node and the input that the link entered when the graph was read."""
        return self._targets.get(link.id)

    def inner_links(self, name: str) -> list[Link]:
        """The links from the subgraph's input of that name."""
        return self.leaving((SUBGRAPH_INPUTS, self.inputs[name][0])) if name in self.inputs else []

    def readers(self, name: str) -> list[tuple[UiNode, str]]:
        return list(filter(None, map(self.target, self.inner_links(name))))

    def add_link(self, *fields: Any) -> None:
        link = list(fields) if self._as_arrays else dict(zip(_LINK_FIELDS, fields, strict=True))
        self.data["links"] = listed(self.data, "links")
        self.data["links"].append(link)

    def remove_link(self, link: Link) -> None:
        self._removed[link.id] = link

    def finish(self) -> None:
        """Take the removed links out of every list that names them, in one pass."""
        if not self._removed:
            return
        gone = self._removed
        self.data["links"] = [link for link in self.data["links"] if not (_is_link(link) and Link(link).id in gone)]
        extra = self.data.get("extra")
        holders = [(output, "links") for node in objects(self.data, "nodes") for output in objects(node, "outputs")]
        holders += [(slot, "linkIds") for slot in objects(self.data, "inputs")]
        holders += [(reroute, "linkIds") for owner in (self.data, extra) for reroute in objects(owner, "reroutes")]
        for holder, key in holders:
            listed(holder, key)[:] = [link_id for link_id in listed(holder, key) if plain(link_id) not in gone]
        extensions = listed(extra, "linkExtensions")
        extensions[:] = [item for item in extensions if not (isinstance(item, dict) and plain(item.get("id")) in gone)]


def _is_link(link: Any) -> bool:
    return "id" in link if isinstance(link, dict) else isinstance(link, list) and len(link) >= len(_LINK_FIELDS)
