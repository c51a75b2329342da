"""Names a node by what it computes, as the host's cache does, so that it is known again in another prompt."""

import hashlib
from typing import Any

from comfy_execution.graph_utils import is_link  # type: ignore[import-not-found]


class Ancestry:
    """Over one prompt's graph, the host's DynamicPrompt."""

    def __init__(self, graph: Any) -> None:
        self._graph = graph
        self._signatures: dict[str, str] = {}

    def signature(self, node_id: str) -> str:
        """A digest of the node's type and inputs, and of all that lead to it."""
        if node_id not in self._signatures:
            node = self._graph.get_node(node_id)
            inputs = [
                (name, (self.signature(value[0]), value[1]) if is_link(value) else value)
                for name, value in sorted(node["inputs"].items())
            ]
            described = repr((node["class_type"], node.get("is_changed"), inputs))
            self._signatures[node_id] = hashlib.sha256(described.encode()).hexdigest()
        return self._signatures[node_id]

    def needed_by(self, node_id: str) -> set[str]:
        """Signatures of the nodes that it rests on for certain: a lazy input, such as a switch's, may go unused."""
        # Not at the top: it imports all of the host's nodes, which only a server has loaded.
        from comfy_execution.graph import TopologicalSort  # type: ignore[import-not-found]

        inputs = TopologicalSort(self._graph)
        found: set[str] = set()
        waiting = [node_id]
        while waiting:
            current = waiting.pop()
            for name, value in self._graph.get_node(current)["inputs"].items():
                if is_link(value) and value[0] not in found:
                    _, _, options = inputs.get_input_info(current, name)
                    if not (options or {}).get("lazy"):
                        found.add(value[0])
                        waiting.append(value[0])
        return {self.signature(ancestor) for ancestor in found}
