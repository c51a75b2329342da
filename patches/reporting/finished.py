"""Reports of the prompts in ComfyUI's history. A prompt that came wholly from the cache runs none of Winnow's code."""

import functools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ...report.answer import Answer
from ...report.panel import report_panel
from ...report.summary import Report
from ...sampling.errors import log_and_ignore
from ..history import PassEntry, report_of
from .prompt import ATTENTION, PromptGraph, Workflow

SEARCHED_PROMPTS = 32  # the latest
REPORTED_NODES = (ATTENTION, "WinnowEmphasis", "WinnowCapture", "WinnowReport")
NO_SAMPLER = "No sampler ran with this node's model. Connect its model to the sampler, and run again."
NOT_AGAIN = "That was in an earlier run: ComfyUI reused its result. Change the seed to capture again."


class Finished:
    """One item of ComfyUI's history. Its report is made only if it is asked for."""

    def __init__(self, item: dict[str, Any]) -> None:
        _, self._id, nodes, extra, self._outputs, *_ = item["prompt"]
        self._messages = dict((item.get("status") or {}).get("messages", ()))
        self.graph, self.workflow = PromptGraph(nodes), Workflow.of(extra.get("extra_pnginfo"))
        self.shown = {node_id: ui["winnow"][0] for node_id, ui in item["outputs"].items() if "winnow" in ui}
        self.stopped = "execution_success" not in self._messages

    @property
    def concerns_winnow(self) -> bool:
        has_nodes = self.workflow.bypassed or any(map(self.graph.of_type, REPORTED_NODES))
        return bool(has_nodes) and "execution_start" in self._messages

    @property
    def report(self) -> Report:
        return replace(self._found[0], bypassed=self.workflow.bypassed, stopped=self.stopped)

    @property
    def entries(self) -> list[PassEntry]:
        return self._found[1]

    @property
    def ended(self) -> float:
        return max(message["timestamp"] for message in self._messages.values()) / 1000

    def panel(self) -> dict[str, Any]:
        return report_panel(self.report) | {"workflow": self.workflow.id, "time": self.ended}

    @functools.cached_property
    def _found(self) -> tuple[Report, list[PassEntry]]:
        roots = self._messages.get("execution_cached", {}).get("nodes", ()) if self.stopped else self._outputs
        return report_of(self._id, self.graph, roots, self._messages["execution_start"]["timestamp"] / 1000)


def latest_panel(queue: Any) -> dict[str, Any]:
    """The latest prompt that had to do with Winnow, with the same workflow's run before it. `queue` is ComfyUI's."""
    prompts = _finished(queue)
    if (latest := next(prompts, None)) is None:
        return {"prompt_id": None, "text": Report(()).text, "passes": []}
    panel = latest.panel() | {"earlier": _first_with_passes(prompts, latest.workflow, latest.entries)}
    nodes = {node_id: _capture_panel(latest, node_id) for node_id in latest.graph.of_type("WinnowCapture")}
    if latest.stopped:  # then these nodes may not have run, and would go on showing an older report
        nodes |= dict.fromkeys(latest.graph.of_type("WinnowReport"), panel)
    report = latest.report
    return panel | {"prompt_id": report.prompt_id, "text": report.text, "nodes": nodes, "outputs": latest.shown}


def earlier_panel(queue: Any, workflow: Workflow) -> dict[str, Any] | None:
    """The latest finished run of this workflow in which Winnow sampled."""
    return _first_with_passes(_finished(queue), workflow, [])


def _first_with_passes(
    prompts: Iterator[Finished], workflow: Workflow, unlike: list[PassEntry]
) -> dict[str, Any] | None:
    """A run whose passes are exactly those in `unlike` is left out, as there would be nothing to compare."""
    for prompt in prompts:
        if prompt.workflow.id == workflow.id and _times(prompt.entries) not in ([], _times(unlike)):
            return prompt.panel()
    return None


def _times(entries: list[PassEntry]) -> list[float]:
    return [entry.time for entry in entries]


def _finished(queue: Any) -> Iterator[Finished]:
    """The finished prompts that had to do with Winnow, newest first."""
    prompts = map(Finished, reversed(queue.get_history(max_items=SEARCHED_PROMPTS).values()))
    return (prompt for prompt in prompts if prompt.concerns_winnow)


def _capture_panel(prompt: Finished, node_id: str) -> dict[str, Any]:
    answers = []
    with log_and_ignore("find a capture"):  # ComfyUI never checked a node that leads to no output
        for entry in prompt.entries:
            if (answer := entry.captures.get(prompt.graph.signature(node_id))) is not None:
                answers.append(replace(answer, label=entry.report.name))
                answers += [Answer("Note", "", (NOT_AGAIN,))] * entry.report.cached
    why = "The run ended before a sampler used this node's model." if prompt.stopped else NO_SAMPLER
    answers = answers or [Answer("Capture", "Saved nothing", (why,), "warning")]
    return {"answers": list(map(asdict, answers)), "time": prompt.ended}
