"""What the nodes of each prompt made, kept for as many prompts as ComfyUI's own history holds.

ComfyUI tells nobody which earlier prompt a cached node comes from, so results are filed by the node's signature.
"""

import time
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any

from comfy_execution import progress  # type: ignore[import-not-found]
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]

from ...report.answer import Answer
from ...report.passes import PassReport
from ...report.trials import Trial
from ...sampling.errors import log_and_ignore
from .prompt import PromptGraph, Workflow

KEPT_RUNS = 10_000

Captures = dict[str | None, Answer]  # what each Winnow Capture node did, by its signature


@dataclass(frozen=True)
class Made:
    """What one node made. A sampler has passes if it used Winnow, and else seconds. Winnow Compare has the rest."""

    passes: tuple[PassReport, ...] = ()
    captures: tuple[Captures, ...] = ()  # for each pass
    seconds: float | None = None
    trial: Trial | None = None
    picture: dict[str, Any] | None = None
    node_id: str | None = None  # in the prompt that made it


@dataclass
class Run:
    """One execution of a prompt. A client may send the same id twice."""

    prompt_id: str | None = None
    started: float = field(default_factory=time.time)
    made: dict[str | None, Made] = field(default_factory=dict)  # by the node's signature, which needs a server
    workflow: Workflow | None = None  # known once Winnow Report or Winnow Compare has run


_runs: deque[Run] = deque(maxlen=KEPT_RUNS)


def all_runs() -> list[Run]:
    """Oldest first. This is a copy, as the server reads from another thread than the one that runs prompts."""
    return list(_runs)


class Follower(progress.ProgressHandler):
    """Follows the prompt that is running, and times its samplers by their progress bars."""

    def __init__(self, prompt_id: str | None = None, prompt: Any = None) -> None:
        super().__init__("winnow")
        self.run, self.prompt = Run(prompt_id), prompt
        self.graph = PromptGraph(prompt.original_prompt if prompt else {})
        self.reached: set[str] = set()  # the nodes that have started, or whose cached result was asked for
        self._first: tuple[str, float, float] | None = None  # a progress bar's node, first step and time
        self._paced: float | None = None

    def running_node(self) -> str | None:
        """A node that another one added while running, as loops do, counts as that other node."""
        context = get_executing_context()
        if context is None or self.prompt is None or not self.prompt.has_node(context.node_id):
            return None
        return self.prompt.get_real_node_id(context.node_id)

    def signature(self, node_id: str | None) -> str | None:
        with log_and_ignore("identify a node"):
            return None if node_id is None else self.graph.signature(node_id)
        return None

    def file(self, made: Made) -> None:
        """Adds to what the running node has made."""
        node_id = self.running_node()
        self.reached.update(filter(None, [node_id]))
        before = self.run.made.get(signature := self.signature(node_id), Made())
        self.run.made[signature] = replace(
            made, passes=before.passes + made.passes, captures=before.captures + made.captures, node_id=node_id
        )

    def take_paced_seconds(self) -> float | None:
        """All the steps of the sampler that has just ended, at the pace of those after the first, which also loads."""
        paced, self._paced = self._paced, None
        return paced

    def start_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        self.reached.add(node_id)
        self._first = self._paced = None

    def update_handler(self, node_id: str, value: float, max_value: float, *_: Any, **__: Any) -> None:
        if self._first is None or self._first[0] != node_id or value <= self._first[1]:
            self._first, self._paced = (node_id, value, time.perf_counter()), None
        elif value >= max_value:
            first_value, first_time = self._first[1:]
            self._first, self._paced = None, (time.perf_counter() - first_time) / (value - first_value) * max_value

    def finish_handler(self, node_id: str, *_: Any, **__: Any) -> None:
        self.reached.add(node_id)
        seconds = self.take_paced_seconds()
        with log_and_ignore("time a sampler"):
            if seconds and node_id in self.graph.nodes and self.graph.is_sampler(node_id):
                self.run.made.setdefault(self.graph.signature(node_id), Made(seconds=seconds, node_id=node_id))


_follower = Follower()


def latest_follower() -> Follower:
    return _follower


def follow_prompt() -> Follower:
    """The follower of the prompt that is running, which the first call in each prompt makes."""
    global _follower
    context, registry = get_executing_context(), progress.global_progress_registry
    in_server = context is not None and registry is not None and registry.prompt_id == context.prompt_id
    prompt_id, prompt = context and context.prompt_id, registry.dynprompt if in_server else None
    if prompt_id != _follower.run.prompt_id or prompt is not _follower.prompt:
        _follower = Follower(prompt_id, prompt)
        if in_server:
            _runs.append(_follower.run)
            registry.register_handler(_follower)
    return _follower
