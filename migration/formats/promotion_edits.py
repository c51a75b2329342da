"""Carries a converted widget's promotions over to the widget that replaces it, or ends them."""

import uuid
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from ..rewrite import is_scalar
from ..rules.target import BASIC_INPUTS, DEFAULTS, socket_type
from ..text import plain
from .ids import UiIds
from .instances import INPUT, Key
from .promotion import Promotions, Source, Step
from .ui_graph import SUBGRAPH_INPUTS, Graph, UiNode, add_widget_socket, listed
from .uses import Use


class PromotionEdits:
    def __init__(self, promotions: Promotions, ids: UiIds) -> None:
        self._promotions = promotions
        self._ids = ids
        self._new_inputs: dict[tuple[Graph, Key], str] = {}  # by the key of the widget that each feeds
        self._relabelled: set[tuple[Graph, str]] = set()
        self._cut: list[tuple[Source, UiNode]] = []

    def move(
        self, source: Source, old: UiNode, owner: dict[str, Any], new: str, table: Mapping[Any, Any] | None
    ) -> None:
        """Make the widgets on `source` stand for the widget `new` of `owner`, which replaces `old`.

        `table` converts their values. Without one they mean the same as before.
        """
        name, proxy_name = new, new  # of the widget that the next step promotes
        for step in source.steps:
            instance, widget, key = step.instance, step.widget, step.key
            if key[0] == INPUT:
                if table is not None:
                    self._relabel(step, new)
                if widget and widget.key[0] == old.id:
                    widget.entry = [plain(owner["id"]), proxy_name]
                name = proxy_name = key[1]
            elif instance and not instance.has_proxies and self._is_quarantined(step):
                name = proxy_name = self._add_input(step.graph, owner, name, new)
                if widget:
                    widget.removed = True
                widget = instance.inputs[name]
            else:
                if widget:
                    widget.entry = [plain(owner["id"]), proxy_name]
                proxy_name = f"{plain(owner['id'])}: {proxy_name}"
            if instance is None:
                return
            if widget and table is not None:
                # A value that is in no use's table is overridden further out.
                widget.value = table.get(step.value if is_scalar(step.value) else None, table[source.value])
            elif widget and is_scalar(step.value):
                widget.value = step.value
            _show(instance.node, new)
            instance.edited = True
            old, owner = instance.node, instance.node.data

    def can_promote(self, use: Use) -> bool:
        """Whether each instance around the use can take one more value."""
        while use.outer:
            use, node = use.outer
            if not self._promotions.instance_of[node].is_complete:
                return False
        return True

    def promote(self, owner: dict[str, Any], widget: str, new: str, values: Mapping[Use, Any]) -> None:
        """Give each use its value for `owner`'s widget, by promoting that until the uses no longer differ."""
        if len(set(values.values())) == 1:
            return
        name = self._add_input(next(iter(values)).graph, owner, widget, new)
        by_instance: dict[UiNode, dict[Use, Any]] = defaultdict(dict)
        for use, value in values.items():
            assert use.outer  # a graph with no instance has one use
            by_instance[use.outer[1]][use.outer[0]] = value
        for node, outer_values in by_instance.items():
            self._promotions.instance_of[node].inputs[name].value = next(iter(outer_values.values()))
            _show(node, new)
            self.promote(node.data, name, new, outer_values)

    def cut(self, source: Source, old: UiNode) -> None:
        self._cut.append((source, old))

    def finish(self) -> None:
        """Remove the values that no widget is left for, as they would shift the ones after them. Save the instances."""
        remaining = self._promotions.find_widget_inputs()
        for source, old in self._cut:
            for step in source.steps:
                is_shared = step.key[0] == INPUT and step.key[1] in remaining.get(step.graph, ())
                if step.instance and step.widget:
                    step.instance.edited = True
                    step.widget.removed = not is_shared
                    if is_shared and step.widget.key[0] == old.id:
                        step.widget.entry = list(step.key)
                    elif not is_shared and step.key[0] == INPUT:
                        step.instance.node.sockets.get(step.key[1], {}).pop("widget", None)
                if is_shared:
                    break
        for instances in self._promotions.instances.values():
            for instance in instances:
                if instance.edited:
                    instance.save()

    def _is_quarantined(self, step: Step) -> bool:
        """An instance that has no proxyWidgets, and no proxy of its own, goes by the subgraph's first instance."""
        return step.widget is not None or not self._promotions.instances[step.graph][0].has_proxies

    def _relabel(self, step: Step, new: str) -> None:
        """The input keeps its name, by which the instances' links find it."""
        graph, name = step.graph, step.key[1]
        if step.instance:
            step.instance.node.sockets.get(name, {}).update(label=new, type=socket_type(new))
        if (graph, name) not in self._relabelled and name in graph.inputs:
            self._relabelled.add((graph, name))
            graph.inputs[name][1].update(label=new, type=socket_type(new))
            for link in graph.inner_links(name):
                link.update(type=socket_type(new))

    def _add_input(self, graph: Graph, node: dict[str, Any], widget: str, new: str) -> str:
        """Promote the widget as today's frontends do, on every instance. Returns the name of the subgraph's input."""
        key = graph, (plain(node["id"]), widget)
        if key in self._new_inputs:
            return self._new_inputs[key]
        link_id, kind = self._ids.take("link", graph), socket_type(new)
        name = self._new_inputs[key] = f"{new}_{link_id}"  # the link's id makes it unique
        inputs = graph.data["inputs"] = listed(graph.data, "inputs")
        slot = add_widget_socket(node, widget, kind, link_id)
        graph.add_link(link_id, int(SUBGRAPH_INPUTS), len(inputs), node["id"], slot, kind)
        input_id = str(uuid.uuid5(uuid.NAMESPACE_OID, f"{graph.id} {name}"))
        inputs.append({"id": input_id, "name": name, "label": new, "type": kind, "linkIds": [link_id]})
        for instance in self._promotions.instances[graph]:
            instance.add_input(name, [plain(node["id"]), widget])
        return name


def _show(instance: UiNode, new: str) -> None:
    """Nodes 2.0 hides a promoted widget that is advanced on its own node, unless the instance is told not to."""
    if new in DEFAULTS and new not in BASIC_INPUTS:
        instance.data["showAdvanced"] = True
