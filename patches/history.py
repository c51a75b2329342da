"""The latest sampling passes, and which of them make up a prompt's result."""

import math
import threading
import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from comfy_execution import progress  # type: ignore[import-not-found]
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]

from ..report.answer import Answer
from ..report.passes import PassReport
from ..report.summary import Report
from ..sampling.errors import log_and_ignore
from .reporting.prompt import PromptGraph

KEPT_PASSES = 64

Captures = dict[str | None, Answer]  # what each Winnow Capture node did, by its signature


@dataclass(eq=False)
class Execution:
    """One run of a prompt. A client may send the same id twice."""

    prompt_id: str | None = None
    passes: int = 0
    nodes: set[str] = field(default_factory=set)  # the nodes that have sampled, or asked for a report


class PassEntry(NamedTuple):
    execution: Execution
    sampler: str | None  # the node's signature
    report: PassReport
    captures: Captures
    time: float


_lock = threading.Lock()  # the server reads from its own thread
_entries: deque[PassEntry] = deque(maxlen=KEPT_PASSES)
_execution = Execution()
_dynamic_prompt: Any = None  # ComfyUI makes a new one for each execution


def file_pass(report: PassReport, captures: Captures | None = None) -> None:
    """Add a finished pass to the history. Call it from within the sampler's node."""
    with _lock:
        graph, node_id = _enter_node()
        signature = None
        if node_id is not None:
            with log_and_ignore("identify a sampler"):
                report, signature = replace(report, name=graph.title(node_id)), graph.signature(node_id)
        _execution.passes += 1
        _entries.append(PassEntry(_execution, signature, report, captures or {}, time.time()))


def running_signature() -> str | None:
    """The signature of the node that is executing. Outside a server there is none."""
    with log_and_ignore("identify a node"):
        graph, node_id = _running_node()
        return None if node_id is None else graph.signature(node_id)
    return None


def running_report() -> Report:
    """The report of the prompt that is running, for one of its nodes."""
    with _lock:
        _enter_node()
    return latest_report()


def latest_report() -> Report:
    """The passes so far of the latest prompt that sampled with Winnow or asked for a report. For any thread."""
    with _lock:
        execution, roots = _execution, set(_execution.nodes)
        graph = PromptGraph(_dynamic_prompt.original_prompt if _dynamic_prompt else {})
    return report_of(execution.prompt_id, graph, roots, execution=execution)[0]


def report_of(
    prompt_id: str | None,
    graph: PromptGraph,
    roots: Iterable[str],
    started: float | None = None,
    execution: Execution | None = None,
) -> tuple[Report, list[PassEntry]]:
    """The passes that the prompt ran, after those whose results the `roots` got from ComfyUI's cache.

    A finished prompt is known by its id and the time that it `started`, and a running one by its `execution`.
    """
    with _lock:
        entries = list(_entries)
    if started is None:
        own, started = [entry for entry in entries if entry.execution is execution], math.inf
    else:
        own = [entry for entry in entries if entry.execution.prompt_id == prompt_id and entry.time >= started]
    cached: list[PassEntry] = []
    without_winnow: tuple[str, ...] = ()
    with log_and_ignore("find the cached samplers"):
        needed = graph.needed_by(roots)
        titles = {graph.signature(node_id): graph.title(node_id) for node_id in needed}
        last_run = {entry.sampler: entry.execution for entry in entries if entry.time < started}
        ran_again = {entry.sampler for entry in own}
        cached = [
            entry._replace(report=replace(entry.report, name=titles[entry.sampler], cached=True))
            for entry in entries
            if entry.sampler in titles.keys() - ran_again
            and entry.execution is last_run.get(entry.sampler)
            and entry.report.ending is None
        ]
        without_winnow = tuple(map(graph.title, graph.samplers_without_winnow(needed)))
    omitted = own[-1].execution.passes - len(own) if own else 0
    passes = [*cached, *own]
    return Report(tuple(entry.report for entry in passes), prompt_id, omitted, without_winnow=without_winnow), passes


def _running_node() -> tuple[PromptGraph, str | None]:
    """A node that another one added while running, as loops do, counts as that other node."""
    context = get_executing_context()
    prompt = context and getattr(progress.global_progress_registry, "dynprompt", None)
    if prompt is None or not prompt.has_node(context.node_id):
        return PromptGraph({}), None
    return PromptGraph(prompt.original_prompt), prompt.get_real_node_id(context.node_id)


def _enter_node() -> tuple[PromptGraph, str | None]:
    """Makes the running node's execution the latest one."""
    global _execution, _dynamic_prompt
    context = get_executing_context()
    prompt_id = context and context.prompt_id
    prompt = context and getattr(progress.global_progress_registry, "dynprompt", None)
    if prompt_id != _execution.prompt_id or prompt is not _dynamic_prompt:
        _execution, _dynamic_prompt = Execution(prompt_id), prompt
    graph, node_id = _running_node()
    if node_id is not None:
        _execution.nodes.add(node_id)
    return graph, node_id
