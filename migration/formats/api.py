"""API prompts: `{id: {"class_type": ..., "inputs": {...}}}`, where an input of `[id, slot]` is a link."""

import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..rewrite import PRIMITIVES, Feed, NodeRewrite, check_outputs, is_scalar, plan_rewrite
from ..rules.saved import Unconvertible
from ..rules.table import KnownNode
from ..rules.target import DEFAULTS, RECORD, TITLE, WINNOW
from ..rules.titles import is_default_title
from ..text import node_name, plain
from .ids import next_id
from .ui_graph import by_name


@dataclass(eq=False)
class ApiNode:
    id: str
    data: dict[str, Any]
    type: str

    @property
    def name(self) -> str:
        return node_name(self.id, self.meta.get("title"), self.type)

    @property
    def meta(self) -> dict[str, Any]:
        return by_name(self.data, "_meta")

    @property
    def inputs(self) -> dict[str, Any]:
        return by_name(self.data, "inputs")

    @property
    def runs(self) -> bool:
        return True

    @property
    def takes_a_model(self) -> bool:
        return "model" in self.inputs


class ApiPrompt:
    def __init__(self, prompt: dict[str, Any]) -> None:
        self._prompt = prompt
        self.by_id = {
            node_id: ApiNode(node_id, data, data["class_type"]) for node_id, data in prompt.items() if is_node(data)
        }
        self.nodes = list(self.by_id.values())
        self._bypassed: dict[str, Sequence[Any]] = {}  # by node id: the link into its model input
        self._readers: dict[str, list[list[Any]]] = defaultdict(list)  # the links from each node
        for data in prompt.values():  # a frontend's prompt has its missing nodes too, with no class_type
            for link in filter(is_link, by_name(data, "inputs").values() if isinstance(data, dict) else ()):
                self._readers[plain(link[0])].append(link)
        self._new_ids = itertools.count(next_id([*prompt, *self._readers]))

    def plan(self, node: ApiNode, known_node: KnownNode) -> NodeRewrite:
        if not isinstance(node.data.get("inputs"), dict):
            raise Unconvertible("its inputs are damaged")
        links = {name: value for name, value in node.inputs.items() if is_link(value)}
        values = {name: value for name, value in node.inputs.items() if name not in links}
        feeds = {name: self._feed(link) for name, link in links.items() if name != "model"}
        outputs_used = max((int(link[1]) + 1 for link in self._readers[node.id]), default=0)
        check_outputs(known_node, outputs_used)
        return plan_rewrite(known_node, {**known_node.omitted, **values}, feeds, outputs_used, [None])

    def apply(self, node: ApiNode, rewrite: NodeRewrite, patch_id: str | None = None) -> None:
        old = node.inputs
        record = {"type": node.type, "inputs": {name: _detached(value) for name, value in old.items()}}
        links = {new: old[name] for name, new in rewrite.rewired.items()}
        inputs = rewrite.inputs | {new: link for new, link in links.items() if new in DEFAULTS}
        loader = rewrite.known_node.loader
        if loader is None:
            _retype(node, WINNOW, TITLE, ({"model": old["model"]} if "model" in old else {}) | inputs)
            if rewrite.bypassed and is_link(old.get("model")):  # a prompt has no bypass, so links go round
                self._bypassed[node.id] = old["model"]
        else:
            self._insert_after(node, inputs, patch_id or str(next(self._new_ids)))
            if rewrite.kept_for or loader.core_type is None:
                old.update({name: off for name, off in loader.switch_off.items() if name in old})
            else:
                loader_inputs = {name: links.get(name, value) for name, value in rewrite.loader_inputs.items()}
                _retype(node, loader.core_type, loader.core_type, loader_inputs)
        node.data["_meta"] = node.meta | {"title": node.meta.get("title", node.type), RECORD: record}

    def finish(self) -> None:
        """Connect each reader of a bypassed node to that node's own input."""
        for node_id in list(self._bypassed):
            origin, passed = self._bypassed[node_id], {node_id}
            while plain(origin[0]) in self._bypassed and plain(origin[0]) not in passed:
                passed.add(plain(origin[0]))
                origin = self._bypassed[plain(origin[0])]
            self._bypassed.update(dict.fromkeys(passed, tuple(origin)))  # so that a long chain is walked once
        for node_id, origin in self._bypassed.items():
            for link in self._readers[node_id]:
                link[:] = origin

    def _insert_after(self, loader: ApiNode, inputs: dict[str, Any], patch_id: str) -> None:
        for link in self._readers[loader.id]:
            if link[1] == 0:
                link[0] = patch_id
        inputs = {"model": [loader.id, 0]} | inputs
        self._prompt[patch_id] = {"class_type": WINNOW, "inputs": inputs, "_meta": {"title": TITLE}}

    def _feed(self, link: list[Any]) -> Feed:
        origin = self.by_id.get(plain(link[0]))
        value = origin.inputs.get("value") if origin and origin.type in PRIMITIVES else None
        return Feed({None: value}) if is_scalar(value) else Feed()

    def stranded(self, rewrites: Mapping[ApiNode, NodeRewrite]) -> Iterator[ApiNode]:
        """A prompt has no promoted widgets for nodes to share."""
        return iter(())

    def uses_that_run(self, node: ApiNode) -> list[None]:
        """Each node of a prompt has one use, which is None."""
        return [None]

    def is_sparse(self, node: ApiNode, use: None) -> bool:
        """For a WinnowAttention."""
        return bool(node.inputs.get("sparsity"))

    def model_edges(self) -> Iterator[tuple[Hashable, Hashable]]:
        """A prompt's links have no types: any link into a switch or a `*model*` input counts as a model."""
        for node in self.nodes:
            for name, value in node.inputs.items():
                if is_link(value) and ("model" in str(name).lower() or "switch" in node.type.lower()):
                    yield (None, plain(value[0])), (None, node.id)


def is_node(data: Any) -> bool:
    return isinstance(data, dict) and isinstance(data.get("class_type"), str)


def is_link(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and type(value[0]) in (str, int, float) and _is_slot(value[1])


def _is_slot(value: Any) -> bool:
    return type(value) is int or (type(value) is float and value.is_integer())


def _detached(value: Any) -> Any:
    return list(value) if is_link(value) else value


def _retype(node: ApiNode, new_type: str, title: str, inputs: dict[str, Any]) -> None:
    meta = node.meta
    if is_default_title(meta.get("title"), node.type):
        meta["title"] = title
    node.data.update(class_type=new_type, inputs=inputs, _meta=meta)
