"""Unfolds a workflow's subgraphs. A node in one runs once for each chain of instances that leads to it: a *use*."""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field

from ..parsing import MAX_DEPTH, check_node_count
from ..text import plain
from .ui_graph import SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS, VALUES, Graph, UiNode, listed

_TOO_DEEP = f"Its subgraphs contain each other, or lie over {MAX_DEPTH} levels deep. Export the workflow again."


@dataclass(eq=False)
class Use:
    graph: Graph
    outer: tuple["Use", UiNode] | None = None  # the instance, and the use of the graph that holds it
    prefix: str | None = None  # of its nodes' ids in a prompt. None in a subgraph that the workflow does not use
    runs: bool = True
    depth: int = 0
    inner: dict[UiNode, "Use"] = field(default_factory=dict)


def unfold(graphs: list[Graph], subgraphs: dict[str, Graph]) -> dict[Graph, list[Use]]:
    """The first of `graphs` is the workflow's own. A subgraph with no instance has one use, with nothing around it."""
    instances = {graph: [node for node in graph.nodes if node.type in subgraphs] for graph in graphs}
    used = {subgraphs[node.type] for nodes in instances.values() for node in nodes}
    pending = [Use(graphs[0], prefix=""), *(Use(graph) for graph in graphs[1:] if graph not in used)]
    uses, count = defaultdict(list), 0
    for use in pending:
        check_node_count(count := count + len(use.graph.nodes))
        if use.depth > MAX_DEPTH:
            raise ValueError(_TOO_DEEP)
        uses[use.graph].append(use)
        for node in instances[use.graph]:
            prefix = None if use.prefix is None else f"{use.prefix}{node.id}:"
            use.inner[node] = Use(subgraphs[node.type], (use, node), prefix, use.runs and node.runs, use.depth + 1)
        pending += use.inner.values()
    if len(uses) < len(graphs):
        raise ValueError(_TOO_DEEP)
    return uses


def model_edges(use: Use) -> Iterator[tuple[Hashable, Hashable]]:
    """The links that carry a model: between nodes, through subgraphs, and from a SetNode to its GetNodes."""
    graph = use.graph
    running = {node.id: inner for node, inner in use.inner.items() if node.runs}  # any other passes its model on
    for node in graph.nodes:
        if node.type in ("SetNode", "GetNode"):
            variable = str(listed(node.data, VALUES)[:1])
            yield ((use, node.id), variable) if node.type == "SetNode" else (variable, (use, node.id))
    for link in graph.links.values():
        if link["type"] not in ("MODEL", "*"):
            continue
        origin_id, slot = link.origin
        origin: Hashable = (use, origin_id)
        if origin_id == SUBGRAPH_INPUTS:
            origin = (use, SUBGRAPH_INPUTS, graph.input_names.get(slot))
        elif origin_id in running:
            origin = (running[origin_id], SUBGRAPH_OUTPUTS, slot)
        if plain(link["target_id"]) == SUBGRAPH_OUTPUTS:
            yield origin, (use, SUBGRAPH_OUTPUTS, plain(link["target_slot"]))
        elif target := graph.target(link):
            node, name = target
            yield origin, (running[node.id], SUBGRAPH_INPUTS, name) if node.id in running else (use, node.id)
