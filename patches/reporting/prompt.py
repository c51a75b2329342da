"""What a prompt's graph says: which nodes a result rests on, their titles, and where Winnow is missing."""

import functools
import hashlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from comfy_execution.graph_utils import is_link  # type: ignore[import-not-found]

from ...sampling.errors import log_and_ignore

ATTENTION, CAPTURE, COMPARE, REPORT = "WinnowAttention", "WinnowCapture", "WinnowCompare", "WinnowReport"
NEUTRAL = frozenset({ATTENTION, CAPTURE, REPORT})  # the nodes that are meant to leave a render as it is
CLIPS = ("reference", "result")  # the inputs of Winnow Compare
BYPASSED = 4  # a node's mode in a saved workflow

Link = Sequence[Any]  # a node's id, and the number of its output
Follow = Callable[[str, str], bool]  # whether to follow the link into this node's input of this name


class PromptGraph:
    """`nodes` is a prompt in ComfyUI's API format."""

    def __init__(self, nodes: dict[str, Any]) -> None:
        self.nodes = nodes
        self._signatures: dict[tuple[str, frozenset[str]], str] = {}

    def of_type(self, class_type: str) -> list[str]:
        return [node_id for node_id, node in self.nodes.items() if node.get("class_type") == class_type]

    def title(self, node_id: str) -> str:
        node = self.nodes[node_id]
        return str((node.get("_meta") or {}).get("title") or node["class_type"])

    def signature(self, node_id: str, through: frozenset[str] = frozenset()) -> str:
        """A digest of the node and of all that lead to it, as if nodes of the types in `through` were bypassed."""
        if (node_id, through) not in self._signatures:
            node = self.nodes[node_id]
            inputs = [
                (name, self._source(value, through) if self.is_link(value) else value)
                for name, value in sorted(node["inputs"].items())
            ]
            self._signatures[node_id, through] = hashlib.sha256(repr((node["class_type"], inputs)).encode()).hexdigest()
        return self._signatures[node_id, through]

    def differ_only_by_winnow(self, a: Link, b: Link) -> bool:
        return self._source(a, NEUTRAL) == self._source(b, NEUTRAL)

    def twin_of(self, sampler: str) -> str | None:
        """The sampler that does the same as this one, but without Winnow Attention."""
        plain = (one for one in self.nodes if one != sampler and self.is_sampler(one) and not self.has_winnow(one))
        return next((one for one in plain if self.differ_only_by_winnow([one, 0], [sampler, 0])), None)

    def needed_by(self, roots: Iterable[str]) -> set[str]:
        """These nodes, and those that they rest on for certain: a lazy input, such as a switch's, may go unused."""
        return self._ancestors(roots, lambda node_id, name: name not in _lazy_inputs(self.nodes[node_id]["class_type"]))

    def sides_of(self, compare: str) -> tuple[set[str], set[str]]:
        """The nodes that may lead only to a comparison's reference, and those that may lead only to its result."""
        reference, result = (self._ancestors(self._links(compare, name), lambda *_: True) for name in CLIPS)
        return reference - result, result - reference

    def samplers_without_winnow(self, node_ids: Iterable[str]) -> list[str]:
        """Which of these nodes sample without Winnow, leaving out those that are meant to, for a comparison."""
        references = [link for node_id in self.of_type(COMPARE) for link in self._links(node_id, "reference")]
        samplers = set(filter(self.is_sampler, node_ids))
        samplers -= {*self.needed_by(references), *map(self.twin_of, filter(self.has_winnow, samplers))}
        return [node_id for node_id in self.nodes if node_id in samplers and not self.has_winnow(node_id)]

    def is_sampler(self, node_id: str) -> bool:
        return "latent_image" in self.nodes[node_id]["inputs"] and bool(self._links(node_id, "model", "guider"))

    def _source(self, link: Link, through: frozenset[str]) -> tuple[str, int]:
        node_id, output = link
        node = self.nodes[node_id]
        if node["class_type"] in through and output == 0:
            return self._source(node["inputs"].get("model") or node["inputs"]["latent"], through)
        return self.signature(node_id, through), output

    def has_winnow(self, sampler: str) -> bool:
        """A guider's conditions may come from an earlier sampler, whose model is not this one's."""
        sources = self._ancestors(self._links(sampler, "model", "guider"), lambda one, _: not self.is_sampler(one))
        return any(self.nodes[node_id]["class_type"] == ATTENTION for node_id in sources)

    def _ancestors(self, roots: Iterable[str], follow: Follow) -> set[str]:
        found = {root for root in roots if root in self.nodes}
        waiting = list(found)
        while waiting:
            current = waiting.pop()
            for name, value in self.nodes[current]["inputs"].items():
                if self.is_link(value) and value[0] not in found and follow(current, name):
                    found.add(value[0])
                    waiting.append(value[0])
        return found

    def _links(self, node_id: str, *names: str) -> list[str]:
        return [value[0] for value in map(self.nodes[node_id]["inputs"].get, names) if self.is_link(value)]

    def is_link(self, value: Any) -> bool:
        return is_link(value) and value[0] in self.nodes


@functools.cache
def _lazy_inputs(class_type: str) -> set[str]:
    from nodes import NODE_CLASS_MAPPINGS  # type: ignore[import-not-found]  # ComfyUI's, loaded by the time of a prompt

    schema = NODE_CLASS_MAPPINGS[class_type].INPUT_TYPES()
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
