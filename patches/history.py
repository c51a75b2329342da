"""The latest sampling passes, and which of them belong to the prompt that is running."""

import hashlib
import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from comfy_execution import progress  # type: ignore[import-not-found]
from comfy_execution.graph_utils import is_link  # type: ignore[import-not-found]
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]

from ..report.passes import PassReport, Report
from ..sampling.errors import log_and_ignore

KEPT_PASSES = 64


@dataclass
class Prompt:
    serial: int
    prompt_id: str | None = None
    graph: Any = None  # new for each execution, whereas a client may send the same id twice
    passes: int = 0
    rests_on: set[str] = field(default_factory=set)  # signatures of nodes that have run in it, or were cached


class PassEntry(NamedTuple):
    prompt: int  # its serial
    sampler: str | None  # the node's signature
    report: PassReport


_lock = threading.Lock()  # the server reads from its own thread
_filed: deque[PassEntry] = deque(maxlen=KEPT_PASSES)
_prompt = Prompt(0)


def file_pass(report: PassReport) -> None:
    """Called from within the sampler's node."""
    with _lock:
        sampler = _enter_node()
        _prompt.passes += 1
        _filed.append(PassEntry(_prompt.serial, sampler, report))


def running_report() -> Report:
    """The report of the prompt that is running, for one of its nodes."""
    with _lock:
        _enter_node()
    return latest_report()


def latest_report() -> Report:
    """The passes so far of the latest prompt that sampled with Winnow or asked for a report. For any thread."""
    with _lock:
        own = [filed.report for filed in _filed if filed.prompt == _prompt.serial]
        last_run = {filed.sampler: filed.prompt for filed in _filed}
        cached = [
            replace(filed.report, cached=True)
            for filed in _filed
            if filed.sampler in _prompt.rests_on and filed.prompt == last_run[filed.sampler] != _prompt.serial
        ]
        return Report((*cached, *own), _prompt.prompt_id, omitted=_prompt.passes - len(own))


def _enter_node() -> str | None:
    """Follow the host to the node that is executing, and return its signature. Outside a server there is none."""
    global _prompt
    context = get_executing_context()
    prompt_id = context and context.prompt_id
    graph = context and getattr(progress.global_progress_registry, "dynprompt", None)
    if prompt_id != _prompt.prompt_id or graph is not _prompt.graph:
        _prompt = Prompt(_prompt.serial + 1, prompt_id, graph)
    if graph is not None:
        with log_and_ignore("find the cached samplers"):
            ancestry = NodeSignatures(graph)
            _prompt.rests_on |= ancestry.needed_by(context.node_id)
            return ancestry.signature(context.node_id)
    return None


class NodeSignatures:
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
