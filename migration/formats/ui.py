"""UI workflows, with their subgraphs: finds each old node's values, and rewrites the node and its links."""

import copy
import itertools
from collections.abc import Hashable, Iterator
from typing import Any

from ..rewrite import MAX_VARIANTS, Feed, NodeRewrite, check_outputs, is_scalar, plan_rewrite
from ..rules.saved import Unconvertible
from ..rules.table import KnownNode
from ..rules.target import BASIC_INPUTS, DEFAULTS, LOADER_OUTPUTS, RECORD, WINNOW, socket_type
from ..rules.titles import is_default_title
from .ids import UiIds
from .placement import Canvas
from .promotion import Promotions, Slot, Source
from .ui_graph import (
    BYPASSED,
    KEPT_VALUES,
    NAMED_VALUES,
    SUBGRAPH_INPUTS,
    SUBGRAPH_OUTPUTS,
    VALUES,
    Graph,
    UiNode,
    graphs_of,
    input_name,
    listed,
)
from .ui_values import change_values, read_values, replace_values

_SEARCH_NAME = "Node name for S&R"
_PACK_PROPERTIES = ("cnr_id", "aux_id", "ver")  # from which the Manager works out what to install


class UiWorkflow:
    def __init__(self, workflow: dict[str, Any], prefer_named: bool) -> None:
        self._prefer_named = prefer_named
        self._graphs = [Graph(data, data is workflow) for data in graphs_of(workflow)]
        self.nodes = [node for graph in self._graphs for node in graph.nodes]
        self._promotions = Promotions(self._graphs, prefer_named)
        self._sources: dict[UiNode, dict[str, Source]] = {}
        self._rewritable: dict[Source, bool] = {}
        self._recoded: set[Source] = set()
        self._cut_slots: list[Slot] = []
        self._canvases: dict[Graph, Canvas] = {}
        self._ids = UiIds(self._graphs)

    def plan(self, node: UiNode, known_node: KnownNode) -> NodeRewrite:
        sockets = (node.data.get(key) or [] for key in ("inputs", "outputs"))
        if not all(isinstance(side, list) and all(isinstance(socket, dict) for socket in side) for side in sockets):
            raise Unconvertible("its inputs or outputs are damaged")
        if node.graph.by_id[node.id] is not node or type(node.data.get("id")) not in (int, str):
            raise Unconvertible("it has no id of its own")
        slots = range(len(listed(node.data, "outputs")))
        outputs_used = max((slot + 1 for slot in slots if node.graph.leaving((node.id, str(slot)))), default=0)
        check_outputs(known_node, outputs_used)
        values, remarks = read_values(node, known_node, self._prefer_named)
        self._sources[node] = self._promotions.sources(node)
        feeds = {name: self._feed(source, values.get(name)) for name, source in self._sources[node].items()}
        rewrite = plan_rewrite(known_node, values, feeds, outputs_used)
        rewrite.remarks += remarks
        return rewrite

    def apply(self, node: UiNode, rewrite: NodeRewrite) -> None:
        data, loader = node.data, rewrite.known_node.loader
        record = {"type": node.type} | {key: copy.deepcopy(data[key]) for key in (VALUES, NAMED_VALUES) if key in data}
        if KEPT_VALUES in node.meta:
            record["inputs"] = dict(node.kept_values)
        data["properties"] = node.meta
        if node.graph not in self._canvases:
            self._canvases[node.graph] = Canvas(node.graph.data)
        patch = data if loader is None else self._insert_after(node)
        self._rewire(node, rewrite, patch)
        if loader is None:
            record |= _retype(data, WINNOW, rewrite.inputs, 1)
            self._canvases[node.graph].resize(data)
        else:
            replace_values(patch, rewrite.inputs)
            self._canvases[node.graph].place_beside(patch, data)
            if rewrite.kept_for or loader.core_type is None:
                change_values(data, rewrite.known_node, dict(loader.switch_off))
            else:
                record |= _retype(data, loader.core_type, rewrite.loader_inputs, LOADER_OUTPUTS[loader.core_type])
        if rewrite.bypassed:
            patch["mode"] = BYPASSED
        data["properties"][RECORD] = record

    def finish(self) -> None:
        self._promotions.retire(self._cut_slots)
        for graph in self._graphs:
            graph.finish()

    def _feed(self, source: Source, own: Any) -> Feed:
        values = itertools.islice(source.values, MAX_VARIANTS + 2)  # enough to be over the limit
        # If an instance falls back on the node's own value, that comes first: the new widget gets the first value.
        fed = [own] * (None in source.values) + [value for value in values if value is not None]
        if source.lost or not source.known or not all(map(is_scalar, fed)):
            return Feed(lost=source.lost)
        if source not in self._rewritable:
            self._rewritable[source] = source.rewritable and self._has_one_kind_of_reader(source)
        rewritable = self._rewritable[source]
        return Feed(tuple(dict.fromkeys(fed)), rewritable, shared=source.rewritable and not rewritable)

    def _has_one_kind_of_reader(self, source: Source) -> bool:
        """Whether only copies of one node read the source, so that all of them convert it in the same way."""
        kinds = set()
        for reader in self._promotions.readers(source):
            if reader is None:
                return False
            node, socket = reader
            origins = {name: link.origin for name, link in node.links_in().items() if name != "model"}
            kinds.add((node.graph, node.type, input_name(socket), str(node.data.get(VALUES)), str(origins)))
        return len(kinds) <= 1

    def _rewire(self, node: UiNode, rewrite: NodeRewrite, patch: dict[str, Any]) -> None:
        """Move each link to its new input, and remove the links that have none."""
        graph, links, sources = node.graph, node.links_in(), self._sources[node]
        for name, new in rewrite.rewired.items():
            if name in rewrite.recoded and sources[name] not in self._recoded:
                self._recoded.add(sources[name])
                self._promotions.recode(sources[name], rewrite.recoded[name], new, socket_type(new))
            if new in DEFAULTS and new not in BASIC_INPUTS:
                self._promotions.show_advanced(sources[name])
            self._promotions.fill_gaps(node, sources[name], rewrite.values[new])
            self._promotions.rename_views(node, name, patch["id"] if new in DEFAULTS else node.id, new)
        for name in rewrite.cut:
            self._promotions.remove_views(node, name)
            if name in links:
                graph.remove_link(links[name])
                if links[name].origin[0] == SUBGRAPH_INPUTS:
                    self._cut_slots.append((graph, links[name].origin[1]))

        if rewrite.kept_for:
            for socket in node.inputs:
                if input_name(socket) in (*rewrite.rewired, *rewrite.cut):
                    socket["link"] = None
        else:
            node.data["inputs"] = [socket for socket in node.inputs if input_name(socket) == "model"]
            if "model" in links:
                links["model"].update(target_slot=0)
        for name, new in rewrite.rewired.items():
            if name in links:
                owner = patch if new in DEFAULTS else node.data
                links[name].update(target_id=owner["id"], target_slot=len(owner["inputs"]))
                socket = {"name": new, "type": socket_type(new), "widget": {"name": new}, "link": links[name]["id"]}
                owner["inputs"].append(socket)

    def _insert_after(self, loader: UiNode) -> dict[str, Any]:
        """A WinnowAttention that takes over the links from the loader's model."""
        graph, data = loader.graph, loader.data
        patch_id, link_id = self._ids.take("node", graph), self._ids.take("link", graph)
        taken_over = graph.leaving((loader.id, "0"))
        for link in taken_over:
            link.update(origin_id=patch_id)
        graph.add_link(link_id, data["id"], 0, patch_id, 0, "MODEL")
        data["outputs"] = data.get("outputs") or [{"name": "MODEL", "type": "MODEL"}]
        data["outputs"][0]["links"] = [link_id]
        patch = {
            "id": patch_id,
            "type": WINNOW,
            "flags": {},
            "order": data.get("order", 0),
            "mode": data.get("mode", 0),
            "inputs": [{"name": "model", "type": "MODEL", "link": link_id}],
            "outputs": [{"name": "MODEL", "type": "MODEL", "links": [link["id"] for link in taken_over]}],
            "properties": {_SEARCH_NAME: WINNOW},
        }
        graph.data["nodes"].append(patch)
        return patch

    def model_edges(self) -> Iterator[tuple[Hashable, Hashable]]:
        """The links that carry a model: between nodes, through subgraphs, and from a SetNode to its GetNodes."""
        for node in self.nodes:
            if node.type in ("SetNode", "GetNode"):
                variable = str(listed(node.data, VALUES)[:1])
                yield (node.key, variable) if node.type == "SetNode" else (variable, node.key)
        for graph in self._graphs:
            for link in graph.links.values():
                if link["type"] not in ("MODEL", "*"):
                    continue
                origin_id, origin_slot = link.origin
                origin: Hashable = (graph, origin_id)
                if origin_id == SUBGRAPH_INPUTS:
                    origin = (SUBGRAPH_INPUTS, (graph, origin_slot))
                elif (outer := graph.by_id.get(origin_id)) and outer.runs and outer.type in self._promotions.subgraphs:
                    origin = (SUBGRAPH_OUTPUTS, (self._promotions.subgraphs[outer.type], origin_slot))
                if str(link["target_id"]) == SUBGRAPH_OUTPUTS:
                    yield origin, (SUBGRAPH_OUTPUTS, (graph, str(link["target_slot"])))
                elif target := graph.target(link):
                    slot = self._promotions.slot_entered(*target)
                    yield origin, (SUBGRAPH_INPUTS, slot) if slot and target[0].runs else target[0].key


def _retype(node: dict[str, Any], new_type: str, values: dict[str, Any], outputs: int) -> dict[str, Any]:
    """Make the node a `new_type`. Returns the properties that tied it to its old pack."""
    properties = node["properties"]
    if is_default_title(node.get("title"), node["type"]):
        node.pop("title", None)
    properties.pop(KEPT_VALUES, None)
    if properties.get(_SEARCH_NAME) in (None, node["type"]):  # any other is the user's, and file names refer to it
        properties[_SEARCH_NAME] = new_type
    node["type"] = new_type
    replace_values(node, values)
    del listed(node, "outputs")[outputs:]
    return {key: properties.pop(key) for key in _PACK_PROPERTIES if key in properties}
