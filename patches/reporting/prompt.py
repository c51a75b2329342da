"""What a prompt's graph says: which nodes a result rests on, their titles, and where Winnow is missing."""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link  # type: ignore[import-not-found]

from ...sampling.errors import log_and_ignore

ATTENTION = "WinnowAttention"
BYPASSED = 4  # a node's mode in a saved workflow

Follow = Callable[[str, str], bool]  # whether to follow the link into this node's input of this name


class PromptGraph:
    """`nodes` is a prompt in ComfyUI's API format."""

    def __init__(self, nodes: dict[str, Any]) -> None:
        self.nodes = nodes
        self._signatures: dict[str, str] = {}

    def of_type(self, class_type: str) -> list[str]:
        return [node_id for node_id, node in self.nodes.items() if node.get("class_type") == class_type]

    def title(self, node_id: str) -> str:
        node = self.nodes[node_id]
        return str((node.get("_meta") or {}).get("title") or node["class_type"])

    def signature(self, node_id: str) -> str:
        """A digest of the node's type and inputs, and of all that lead to it: like ComfyUI's key for its cache."""
        if node_id not in self._signatures:
            node = self.nodes[node_id]
            inputs = [
                (name, (self.signature(value[0]), value[1]) if self._is_link(value) else value)
                for name, value in sorted(node["inputs"].items())
            ]
            self._signatures[node_id] = hashlib.sha256(repr((node["class_type"], inputs)).encode()).hexdigest()
        return self._signatures[node_id]

    def needed_by(self, roots: Iterable[str]) -> set[str]:
        """These nodes, and those that they rest on for certain: a lazy input, such as a switch's, may go unused."""
        return self._ancestors(roots, lambda node_id, name: name not in _lazy_inputs(self.nodes[node_id]["class_type"]))

    def samplers_without_winnow(self, node_ids: Iterable[str]) -> list[str]:
        """Which of these nodes sample without Winnow, leaving out a comparison's reference, which is meant to."""
        references = [link for node_id in self.of_type("WinnowCompare") for link in self._links(node_id, "reference")]
        samplers = set(filter(self._is_sampler, node_ids)) - self.needed_by(references)
        return [node_id for node_id in self.nodes if node_id in samplers and not self._has_winnow(node_id)]

    def _is_sampler(self, node_id: str) -> bool:
        return "latent_image" in self.nodes[node_id]["inputs"] and bool(self._links(node_id, "model", "guider"))

    def _has_winnow(self, sampler: str) -> bool:
        """A guider's conditions may come from an earlier sampler, whose model is not this one's."""
        sources = self._ancestors(self._links(sampler, "model", "guider"), lambda one, _: not self._is_sampler(one))
        return any(self.nodes[node_id]["class_type"] == ATTENTION for node_id in sources)

    def _ancestors(self, roots: Iterable[str], follow: Follow) -> set[str]:
        found = {root for root in roots if root in self.nodes}
        waiting = list(found)
        while waiting:
            current = waiting.pop()
            for name, value in self.nodes[current]["inputs"].items():
                if self._is_link(value) and value[0] not in found and follow(current, name):
                    found.add(value[0])
                    waiting.append(value[0])
        return found

    def _links(self, node_id: str, *names: str) -> list[str]:
        return [value[0] for value in map(self.nodes[node_id]["inputs"].get, names) if self._is_link(value)]

    def _is_link(self, value: Any) -> bool:
        return is_link(value) and value[0] in self.nodes


@functools.cache
def _lazy_inputs(class_type: str) -> set[str]:
    schema = sys.modules["nodes"].NODE_CLASS_MAPPINGS[class_type].INPUT_TYPES()
    inputs = schema.get("required", {}) | schema.get("optional", {})
    return {name for name, spec in inputs.items() if isinstance(spec[-1], dict) and spec[-1].get("lazy")}


class Workflow(NamedTuple):
    """The workflow that the browser sends with a prompt. The prompt itself has no trace of a bypassed node."""

    id: str | None = None
    bypassed: tuple[str, ...] = ()  # the titles of Winnow Attention nodes, or of the subgraphs around them

    @classmethod
    def of(cls, extra_pnginfo: Any) -> "Workflow":
        with log_and_ignore("read a prompt's workflow"):  # a script may send anything
            if workflow := (extra_pnginfo or {}).get("workflow"):
                return cls(workflow.get("id"), _bypassed_titles(workflow))
        return cls()


def _bypassed_titles(workflow: dict[str, Any]) -> tuple[str, ...]:
    subgraphs = {graph["id"]: graph for graph in (workflow.get("definitions") or {}).get("subgraphs", ())}

    def search(graph: dict[str, Any], around: tuple[str, ...], bypassed: str | None) -> Iterator[str]:
        for node in graph.get("nodes", ()):
            kind, inner = node["type"], subgraphs.get(node["type"])
            title = node.get("title") or (inner["name"] if inner else "Winnow Attention")
            outermost = bypassed or (title if node.get("mode") == BYPASSED else None)
            if kind == ATTENTION and outermost:
                yield outermost
            elif inner and kind not in around:
                yield from search(inner, (*around, kind), outermost)

    return tuple(dict.fromkeys(search(workflow, (), None)))
