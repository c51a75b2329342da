"""The latest sampling passes, and which of them belong to the prompt that is running."""

import threading
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from comfy_execution import progress  # type: ignore[import-not-found]
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]

from .ancestry import Ancestry
from .harmless import harmless
from .report import PassReport, Report

KEPT_PASSES = 64


@dataclass
class Prompt:
    serial: int
    prompt_id: str | None = None
    graph: Any = None  # new for each execution, whereas a client may send the same id twice
    passes: int = 0
    rests_on: set[str] = field(default_factory=set)  # signatures of nodes that have run in it, or were cached


class Filed(NamedTuple):
    prompt: int  # its serial
    sampler: str | None  # the node's signature
    report: PassReport


_lock = threading.Lock()  # the server reads from its own thread
_filed: deque[Filed] = deque(maxlen=KEPT_PASSES)
_prompt = Prompt(0)


def file_pass(report: PassReport) -> None:
    """Called from within the sampler's node."""
    with _lock:
        sampler = _enter_node()
        _prompt.passes += 1
        _filed.append(Filed(_prompt.serial, sampler, report))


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
        with harmless("find the cached samplers"):
            ancestry = Ancestry(graph)
            _prompt.rests_on |= ancestry.needed_by(context.node_id)
            return ancestry.signature(context.node_id)
    return None
