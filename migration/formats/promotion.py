"""Follows a widget's value out of its node: to a primitive, or through subgraph inputs to their instances."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from ..rewrite import PRIMITIVES, is_scalar
from .instances import OWN, Instance, Key
from .ui_graph import (
    KEPT_VALUES,
    NAMED_VALUES,
    SUBGRAPH_INPUTS,
    VALUES,
    Graph,
    Link,
    UiNode,
    by_name,
    input_name,
    listed,
    objects,
)

Slot = tuple[Graph, str]  # a subgraph and the index of one of its inputs
MAX_PROMOTIONS = 50  # subgraphs that one widget is promoted through
MAX_REROUTES = 100  # Reroute nodes in a row


@dataclass(eq=False)
class Source:
    """Where one input of a node gets its values. A cell is one promoted widget of one instance."""

    values: dict[Any, None] = field(default_factory=dict)  # in order; None stands for the inner widget's own
    known: bool = True
    lost: bool = False  # a frontend has dropped one of the values
    rewritable: bool = True  # every value sits in a cell
    cells: dict[tuple[Instance, Key], Any] = field(default_factory=dict)  # with the values that they had
    slots: dict[Slot, None] = field(default_factory=dict)
    outers: set["Source"] = field(default_factory=set)

    def add(self, outer: "Source", fallback: Any) -> None:
        if outer in self.outers:  # many instances may share one outer input
            if None in outer.values:
                self.values[fallback] = None
            return
        self.outers.add(outer)
        self.values.update(dict.fromkeys(fallback if value is None else value for value in outer.values))
        self.known &= outer.known
        self.lost |= outer.lost
        self.rewritable &= outer.rewritable
        self.cells.update(outer.cells)
        self.slots.update(outer.slots)

    def add_cell(self, instance: Instance, keys: list[Key]) -> Any:
        """Record the instance's value under any of `keys`, and return it."""
        found = {(instance, key): instance.get(key) for key in keys}
        self.known &= all(value is None or is_scalar(value) for value in found.values())
        self.cells.update({cell: value if is_scalar(value) else None for cell, value in found.items()})
        return next(filter(is_scalar, found.values()), None)


class Promotions:
    def __init__(self, graphs: list[Graph], prefer_named: bool) -> None:
        for node in (node for graph in graphs for node in graph.nodes if node.kept_values):
            _restore_widgets(node)
        self._prefer_named = prefer_named
        self.subgraphs = {graph.id: graph for graph in graphs[1:]}
        self.instances: dict[Graph, list[Instance]] = defaultdict(list)
        self._views: dict[tuple[Graph, str], dict[str, list[Instance]]] = defaultdict(lambda: defaultdict(list))
        self._sources: dict[Slot, Source] = {}
        self._retired: set[Slot] = set()
        self._inputs = {
            (graph, str(index)): socket
            for graph in graphs[1:]
            for index, socket in enumerate(objects(graph.data, "inputs"))
        }
        widget_inputs = defaultdict(list)
        for slot, socket in self._inputs.items():
            if self._feeds_a_widget(slot):
                widget_inputs[slot[0]].append(str(socket.get("name")))
        for node in (node for graph in graphs for node in graph.nodes):
            if subgraph := self.subgraphs.get(node.type):
                instance = Instance(node, widget_inputs[subgraph], prefer_named)
                self.instances[subgraph].append(instance)
                for node_id, name in instance.views():
                    self._views[subgraph, node_id][name].append(instance)
        self._slots = {(slot[0], str(socket.get("name"))): slot for slot, socket in self._inputs.items()}

    def sources(self, node: UiNode) -> dict[str, Source]:
        """The source of each input of `node` that is linked, or shown on an instance."""
        sources = {name: self._follow(node.graph, link, 0) for name, link in node.links_in().items() if name != "model"}
        for name, instances in self._views[node.graph, node.id].items():
            if name not in sources:
                source = sources[name] = Source()
                for instance in instances:
                    source.values[source.add_cell(instance, [(node.id, name)])] = None
                    source.lost |= instance.has_lost((node.id, name))
                if len(instances) < len(self.instances[node.graph]):
                    source.values[None] = None
        return sources

    def slot_entered(self, node: UiNode, socket: dict[str, Any]) -> Slot | None:
        """The subgraph input behind this socket, if `node` is an instance."""
        subgraph = self.subgraphs.get(node.type)
        return self._slots.get((subgraph, str(socket.get("name")))) if subgraph else None

    def readers(self, source: Source) -> list[tuple[UiNode, dict[str, Any]] | None]:
        """Every socket at which the source's values end up. None for a link that leaves the subgraph."""
        targets = (graph.target(link) for graph, index in source.slots for link in _inner_links((graph, index)))
        return [target for target in targets if not (target and self.slot_entered(*target) in source.slots)]

    def show_advanced(self, source: Source) -> None:
        """Nodes 2.0 hides a promoted widget that is advanced on its own node, unless the instance is told not to."""
        for instance, _ in source.cells:
            instance.node.data["showAdvanced"] = True

    def fill_gaps(self, node: UiNode, source: Source, own: Any) -> None:
        """The frontend would load a null in an instance's list as the value, so write the one that it stands for."""
        inner = [cell for cell in source.cells if cell[0].node.type == node.graph.id]
        for instance, key in (*inner, *source.cells):
            if instance.get(key) is None:
                values = [] if instance.node.type == node.graph.id else [each.get(its) for each, its in inner]
                instance.set(key, next((value for value in values if value is not None), own))

    def recode(self, source: Source, table: dict[Any, Any], label: str, socket_type: str) -> None:
        """Rewrite the promoted values. The inputs keep their names, by which the instances' links find them."""
        for (instance, key), old in source.cells.items():
            if old is not None:
                instance.set(key, table.get(old, next(iter(table.values()))))
        for slot in source.slots:
            for socket in (self._inputs[slot], *(socket for _, socket in self._outer_sockets(slot))):
                socket.update(label=label, type=socket_type)
            for link in _inner_links(slot):
                link.update(type=socket_type)

    def rename_views(self, node: UiNode, name: str, new_id: Any, new_name: str) -> None:
        for instance in self._views[node.graph, node.id].get(name, []):
            instance.rename((node.id, name), new_id, new_name)

    def remove_views(self, node: UiNode, name: str) -> None:
        for instance in self._views[node.graph, node.id].get(name, []):
            instance.remove((node.id, name))

    def retire(self, slots: list[Slot]) -> None:
        """Remove the saved values of inputs that no longer feed a widget: they would shift the values after them."""
        pending = list(dict.fromkeys(slots))
        for slot in pending:
            if slot in self._retired or slot not in self._inputs or self._feeds_a_widget(slot):
                continue
            self._retired.add(slot)
            for instance in self.instances[slot[0]]:
                instance.remove((OWN, str(self._inputs[slot].get("name"))))
            for node, socket in self._outer_sockets(slot):
                socket.pop("widget", None)
                self.remove_views(node, str(socket.get("name")))
                link = node.graph.links.get(str(socket.get("link")))
                if link and link.origin[0] == SUBGRAPH_INPUTS:
                    pending.append((node.graph, link.origin[1]))

    def _outer_sockets(self, slot: Slot) -> list[tuple[UiNode, dict[str, Any]]]:
        name = self._inputs[slot].get("name")
        nodes = (instance.node for instance in self.instances[slot[0]])
        return [(node, socket) for node in nodes for socket in node.inputs if socket.get("name") == name]

    def _feeds_a_widget(self, slot: Slot) -> bool:
        return any(target and "widget" in target[1] for target in map(slot[0].target, _inner_links(slot)))

    def _follow(self, graph: Graph, link: Link, depth: int) -> Source:
        if link.origin[0] == SUBGRAPH_INPUTS:
            return self._promoted((graph, link.origin[1]), depth)
        origin = _origin(graph, link)
        if origin is None or origin.type not in PRIMITIVES or not origin.runs or origin.links_in():
            return Source(known=False, rewritable=False)
        value, control, *_ = [*listed(origin.data, VALUES), None, None]
        if self._prefer_named:
            value = by_name(origin.data, NAMED_VALUES).get("value", value)
        if not is_scalar(value) or control not in (None, "fixed"):  # the value changes from run to run
            return Source(known=False, lost=value is None and origin.type == "PrimitiveNode", rewritable=False)
        return Source({value: None}, rewritable=False)

    def _promoted(self, slot: Slot, depth: int) -> Source:
        if slot in self._sources:
            return self._sources[slot]
        if slot not in self._inputs or depth == MAX_PROMOTIONS:
            return Source(known=False)
        self._sources[slot] = Source(known=False)  # ends the recursion in a subgraph that contains itself
        graph, name = slot[0], str(self._inputs[slot].get("name"))
        targets = filter(None, map(graph.target, _inner_links(slot)))
        views = [(node.id, input_name(socket)) for node, socket in targets]
        keys = [(OWN, name), *(key for key in views if key[1] in self._views[graph, key[0]])]
        source = Source(slots={slot: None})
        for instance in self.instances[graph]:
            own = source.add_cell(instance, keys)
            if link := instance.node.links_in().get(name):
                source.add(self._follow(instance.node.graph, link, depth + 1), own)
            else:
                source.values[own] = None
                source.lost |= instance.has_lost(keys[0])
        source.values = source.values or {None: None}
        self._sources[slot] = source
        return source


def _inner_links(slot: Slot) -> list[Link]:
    return slot[0].leaving((SUBGRAPH_INPUTS, slot[1]))


def _origin(graph: Graph, link: Link) -> UiNode | None:
    """The node that the link comes from, past any Reroute nodes."""
    origin = graph.by_id.get(link.origin[0])
    for _ in range(MAX_REROUTES):
        if origin is None or origin.type != "Reroute":
            break
        origin = next((graph.by_id.get(link.origin[0]) for link in origin.links_in().values()), None)
    return origin


def _restore_widgets(node: UiNode) -> None:
    """Undo what the frontend did to a primitive or to an instance's sockets, for lack of the widget that they feed."""
    if node.type == "PrimitiveNode":
        kept = node.meta.pop(KEPT_VALUES)
        node.data[VALUES] = [kept[name] for name in ("value", "control_after_generate") if name in kept]
    for socket in node.inputs:
        if (name := str(socket.get("name"))) in node.kept_values:
            socket.setdefault("widget", {"name": name})
