"""UI workflows, with their subgraphs: finds each old node's values, and rewrites the node and its links."""

import copy
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from ..rewrite import Feed, NodeRewrite, check_outputs, is_scalar, lost_values, plan_rewrite
from ..rules.saved import Unconvertible
from ..rules.table import KnownNode
from ..rules.target import DEFAULTS, LOADER_OUTPUTS, RECORD, WINNOW, socket_type
from ..rules.titles import is_default_title
from .ids import UiIds
from .instances import INPUT
from .placement import Canvas
from .promotion import UNKNOWN, Promotions, Source
from .promotion_edits import PromotionEdits
from .ui_graph import BYPASSED, KEPT_VALUES, NAMED_VALUES, VALUES, Graph, UiNode, add_widget_socket, graphs_of, listed
from .ui_values import change_values, read_values, replace_values, restore_primitive
from .uses import Use, model_edges, unfold

_SEARCH_NAME = "Node name for S&R"
_PACK_PROPERTIES = ("cnr_id", "aux_id", "ver")  # from which the Manager works out what to install


class UiWorkflow:
    def __init__(self, workflow: dict[str, Any], prefer_named: bool) -> None:
        self._prefer_named = prefer_named
        self._graphs = [Graph(data, data is workflow) for data in graphs_of(workflow)]
        self.nodes = [node for graph in self._graphs for node in graph.nodes]
        subgraphs = {str(graph.id): graph for graph in self._graphs[1:]}
        self._uses = unfold(self._graphs, subgraphs)
        self._ids = UiIds(self._graphs)
        self._promotions = Promotions(self._graphs, subgraphs, prefer_named)
        self._edits = PromotionEdits(self._promotions, self._ids)
        self._sources: dict[UiNode, dict[str, list[Source]]] = {}  # of each fed input, in each use
        self._copies: dict[Hashable, set[UiNode] | None] = {}
        self._canvases: dict[Graph, Canvas] = {}
        self.patch_ids: dict[UiNode, int] = {}  # of the node that was put after each loader

    def plan(self, node: UiNode, known_node: KnownNode) -> NodeRewrite:
        sockets = (node.data.get(key) or [] for key in ("inputs", "outputs"))
        if not all(isinstance(side, list) and all(isinstance(socket, dict) for socket in side) for side in sockets):
            raise Unconvertible("its inputs or outputs are damaged")
        if node.graph.by_id[node.id] is not node or type(node.data.get("id")) not in (int, float, str):
            raise Unconvertible("it has no id of its own")
        slots = range(len(listed(node.data, "outputs")))
        outputs_used = max((slot + 1 for slot in slots if node.graph.leaving((node.id, str(slot)))), default=0)
        check_outputs(known_node, outputs_used)
        values, remarks = read_values(node, known_node, self._prefer_named)
        if orphaned := list(filter(known_node.has_input, self._promotions.orphaned.get(node.graph, ()))):
            raise lost_values(orphaned)

        def saved(owner: UiNode, name: str) -> Any:
            if owner.type != node.type:
                return UNKNOWN
            return (values if owner is node else read_values(owner, known_node, self._prefer_named)[0]).get(name)

        uses = self._uses[node.graph]
        sources = self._sources[node] = {
            name: [self._promotions.follow(use, node, name, saved) for use in uses]
            for name in self._promotions.fed_inputs(node)
        }
        feeds = {name: self._feed(uses, sources[name]) for name in sources}
        rewrite = plan_rewrite(known_node, values, feeds, outputs_used, uses)
        if rewrite.promoted and not all(map(self._edits.can_promote, uses)):
            raise Unconvertible(
                f"the uses of its subgraph need different values of {', '.join(rewrite.promoted)}, and were saved in "
                "an older way that has no room for them. Open it in an up-to-date ComfyUI, and convert it there"
            )
        rewrite.remarks += remarks
        return rewrite

    def stranded(self, rewrites: Mapping[UiNode, NodeRewrite]) -> Iterator[UiNode]:
        """The nodes that would convert the value of a promoted widget which also feeds a node that is left."""
        whole = {id(copies) for copies in self._copies.values() if copies is not None and copies <= rewrites.keys()}
        for node, rewrite in rewrites.items():
            if any(id(self._copies_fed_by(self._sources[node][name])) not in whole for name in rewrite.recoded):
                yield node

    def uses_that_run(self, node: UiNode) -> list[Use]:
        """If none does, those that would if their instances were switched on."""
        uses = self._uses[node.graph] if node.runs else []
        return [use for use in uses if use.runs] or uses

    def is_sparse(self, node: UiNode, use: Use) -> bool:
        """For a WinnowAttention."""
        own = listed(node.data, VALUES)[:1] != [False]
        return bool(self._promotions.follow(use, node, "sparsity", lambda *_: own).value)

    def model_edges(self) -> Iterator[tuple[Hashable, Hashable]]:
        return (edge for uses in self._uses.values() for use in uses for edge in model_edges(use))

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
        self._edits.finish()
        for node in self.nodes:
            restore_primitive(node)
        for graph in self._graphs:
            graph.finish()

    def _feed(self, uses: list[Use], sources: list[Source]) -> Feed:
        lost = any(source.lost for source in sources)
        if lost or not all(is_scalar(source.value) for source in sources):
            return Feed(lost=lost)
        rewritable = not any(source.from_node for source in sources) and self._copies_fed_by(sources) is not None
        return Feed({use: source.value for use, source in zip(uses, sources, strict=True)}, rewritable)

    def _copies_fed_by(self, sources: list[Source]) -> set[UiNode] | None:
        """The nodes that read the sources' subgraph inputs, if all are copies of one and so convert them alike."""
        inputs = frozenset((step.graph, step.key[1]) for each in sources for step in each.steps if step.key[0] == INPUT)
        if inputs not in self._copies:
            readers = list(self._promotions.readers(inputs))
            kinds = {reader and (reader[1], *_likeness(reader[0])) for reader in readers}
            are_copies = len(kinds) <= 1 and None not in kinds
            self._copies[inputs] = {reader[0] for reader in readers if reader} if are_copies else None
        return self._copies[inputs]

    def _rewire(self, node: UiNode, rewrite: NodeRewrite, patch: dict[str, Any]) -> None:
        """Move each link and promotion to its new input, and remove those that have none."""
        links, sources = node.links, self._sources[node]
        if rewrite.kept_for:
            for name in node.sockets.keys() & {*rewrite.rewired, *rewrite.cut}:
                node.sockets[name]["link"] = None
        else:
            node.data["inputs"] = [node.sockets["model"]] if "model" in node.sockets else []
            if "model" in links:
                links["model"].update(target_slot=0)
        for name, new in rewrite.rewired.items():
            owner = patch if new in DEFAULTS else node.data
            if name in links:
                slot = add_widget_socket(owner, new, socket_type(new), links[name]["id"])
                links[name].update(target_id=owner["id"], target_slot=slot)
            for source in sources[name]:
                self._edits.move(source, node, owner, new, rewrite.recoded.get(name))
        for new in rewrite.promoted:
            values = {use: variant.values[new] for use, variant in rewrite.variants.items()}
            self._edits.promote(patch if new in DEFAULTS else node.data, new, new, values)
        for name in rewrite.cut:
            if name in links:
                node.graph.remove_link(links[name])
            for source in sources[name]:
                self._edits.cut(source, node)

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
        self.patch_ids[loader] = patch_id
        return patch


def _likeness(node: UiNode) -> tuple[Hashable, ...]:
    origins = {name: link.origin for name, link in node.links.items() if name != "model"}
    return node.graph, node.type, str([node.data.get(VALUES), node.data.get(NAMED_VALUES), node.kept_values, origins])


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
