"""Follows a widget's value out of its node: to a primitive, or through the instances around its subgraph."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any

from ..parsing import MAX_DEPTH
from ..rewrite import PRIMITIVES
from .instances import INPUT, Instance, Key, Widget
from .ui_graph import MUTED, NAMED_VALUES, SUBGRAPH_INPUTS, VALUES, Graph, Link, UiNode, by_name, listed
from .uses import Use

MAX_REROUTES = 100  # Reroute nodes in a row
UNKNOWN = object()  # in place of a value that the workflow does not hold


@dataclass(frozen=True)
class Step:
    """One subgraph that a widget is promoted out of, by an input or by a proxy."""

    graph: Graph
    key: Key
    instance: Instance | None  # None in a subgraph that has no instance
    widget: Widget | None
    value: Any  # what the instance shows


@dataclass
class Source:
    """Where one widget gets its value, in one use of its node."""

    value: Any
    steps: list[Step] = field(default_factory=list)  # from the inside out, as far as the first node in between
    from_node: bool = False  # the value comes from a node's output, or through a Reroute
    lost: bool = False  # a frontend has dropped it


class Promotions:
    def __init__(self, graphs: list[Graph], subgraphs: dict[str, Graph], prefer_named: bool) -> None:
        self.subgraphs = subgraphs
        self._prefer_named = prefer_named
        self.widget_inputs = self.find_widget_inputs()
        self.instances: dict[Graph, list[Instance]] = {graph: [] for graph in graphs}
        self.instance_of: dict[UiNode, Instance] = {}
        self._proxied: dict[tuple[Graph, str], dict[str, None]] = {}  # the names of each node's proxied widgets
        # Pasting a subgraph renumbers its nodes, but not the quarantine, whose values then belong to no node.
        self.orphaned: dict[Graph, dict[str, None]] = {}
        linked = {
            graph: {(node.id, name): each for each in inputs for node, name in graph.readers(each)}
            for graph, inputs in self.widget_inputs.items()
        }
        for node in (node for graph in graphs for node in graph.nodes):
            if graph := subgraphs.get(node.type):
                instance = self.instance_of[node] = Instance(
                    node, self.widget_inputs[graph], linked[graph], prefer_named
                )
                self.instances[graph].append(instance)
                for (node_id, name), (widget, *_) in instance.proxies.items():
                    self._proxied.setdefault((graph, node_id), {})[name] = None
                    was_missing = (widget.quarantined or {}).get("reason") == "missingSourceWidget"
                    if was_missing and widget.value is not None and node_id not in graph.by_id:
                        self.orphaned.setdefault(graph, {})[name] = None

    def find_widget_inputs(self) -> dict[Graph, dict[str, tuple[UiNode, str]]]:
        """The inputs of each subgraph that an instance shows as widgets, in order, each with its first inner widget."""
        found: dict[Graph, dict[str, tuple[UiNode, str]]] = {}

        def is_widget(node: UiNode, name: str) -> bool:
            inner = self.subgraphs.get(node.type)
            return name in inputs_of(inner) if inner else "widget" in node.sockets[name]

        def inputs_of(graph: Graph) -> dict[str, tuple[UiNode, str]]:
            if graph not in found:
                widgets = ((name, [to for to in graph.readers(name) if is_widget(*to)]) for name in graph.inputs)
                found[graph] = {name: readers[0] for name, readers in widgets if readers}
            return found[graph]

        return {graph: inputs_of(graph) for graph in self.subgraphs.values()}

    def fed_inputs(self, node: UiNode) -> list[str]:
        """The inputs of `node`, but for its model, that are linked or proxied."""
        return [name for name in node.links | self._proxied.get((node.graph, node.id), {}) if name != "model"]

    def follow(self, use: Use, node: UiNode, name: str, saved: Callable[[UiNode, str], Any]) -> Source:
        """The outermost value counts, as in the frontend. `saved` gives a node's own value for a widget, or UNKNOWN."""
        source = Source(own := saved(node, name))
        inner: list[Key] = []  # the widgets that were passed on the way to `node`
        for _ in range(3 * MAX_DEPTH):  # primitives may feed each other in a circle
            link, graph = node.links.get(name), use.graph
            origin = link and _past_reroutes(graph, link)
            source.from_node |= origin is not link
            instance = self.instance_of[use.outer[1]] if use.outer else None
            if origin and origin.origin[0] != SUBGRAPH_INPUTS:
                primitive = graph.by_id.get(origin.origin[0])
                source.from_node = True
                if primitive and primitive.type in PRIMITIVES and primitive.data.get("mode") == MUTED:
                    return Source(own, source.steps, from_node=True)
                source.value, source.lost = self._value_of(primitive)
                if primitive is None or source.value is UNKNOWN:
                    return source
                node, name, own, inner = primitive, "value", source.value, []
                continue
            if origin:
                key = INPUT, graph.input_names.get(origin.origin[1], "")
                widget = instance.inputs.get(key[1]) if instance else None
                first = self.widget_inputs.get(graph, {}).get(key[1])
                if instance and first not in (None, (node, name)):
                    source.value = self._initial_value(*first, saved)
            else:
                proxy = self._proxy(graph, instance, (node.id, name), inner)
                if proxy is None:
                    return source
                key, widget = proxy
            if instance and instance.is_misaligned:
                return Source(UNKNOWN, lost=True)
            if widget and widget.value is not None:
                source.value, source.lost = widget.value, False
            source.lost |= bool(widget and widget.lost)
            if not source.from_node:
                source.steps.append(Step(graph, key, instance, widget, source.value))
            if use.outer is None:
                return source
            inner.append((node.id, name))
            (use, node), name = use.outer, key[1]
        return Source(UNKNOWN, from_node=True)

    def readers(self, inputs: Collection[tuple[Graph, str]]) -> Iterator[tuple[UiNode, str] | None]:
        """Every socket at which these subgraph inputs end up. None for a link that leaves its subgraph."""
        for graph, name in inputs:
            for target in map(graph.target, graph.inner_links(name)):
                if target is None or (self.subgraphs.get(target[0].type), target[1]) not in inputs:
                    yield target

    def _proxy(
        self, graph: Graph, instance: Instance | None, widget: Key, inner: list[Key]
    ) -> tuple[Key, Widget | None] | None:
        """The key under which any instance of `graph` has a proxy of the widget, and `instance`'s own proxy.

        Where the widget is itself promoted, a proxy names it, or the widget behind it, with or without that one's node.
        """
        node_id, names = widget[0], [widget[1], *(name for _, name in inner[::-1])]
        key = next(((node_id, name) for name in names if name in self._proxied.get((graph, node_id), ())), None)
        ids = (None, *(inner_id for inner_id, _ in inner))
        proxies = instance.proxies.get(key, []) if instance and key else []
        own = next((proxy for proxy in proxies if proxy.inner_id in ids), None)
        return None if key is None or (proxies and not own) else (key, own)

    def _initial_value(self, node: UiNode, name: str, saved: Callable[[UiNode, str], Any]) -> Any:
        """An input that feeds several widgets starts with the value of the first, which is this one."""
        while instance := self.instance_of.get(node):
            if (widget := instance.inputs.get(name)) and widget.value is not None:
                return widget.value
            node, name = self.widget_inputs[self.subgraphs[node.type]][name]
        return saved(node, name)

    def _value_of(self, node: UiNode | None) -> tuple[Any, bool]:
        """The value that a primitive holds, and whether a frontend has dropped it."""
        if node is None or node.type not in PRIMITIVES or not node.runs:
            return UNKNOWN, False
        value, control, *_ = [*listed(node.data, VALUES), None, None]
        named = (by_name(node.data, NAMED_VALUES) if self._prefer_named else {}) | node.kept_values
        value, control = named.get("value", value), named.get("control_after_generate", control)
        if value is None or control not in (None, "fixed"):  # with any other, the value changes from run to run
            return UNKNOWN, value is None and node.type == "PrimitiveNode"
        return value, False


def _past_reroutes(graph: Graph, link: Link) -> Link:
    for _ in range(MAX_REROUTES):
        origin = graph.by_id.get(link.origin[0])
        if origin is None or origin.type != "Reroute" or not origin.links:
            break
        link = next(iter(origin.links.values()))
    return link
