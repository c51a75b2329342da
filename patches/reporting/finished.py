"""Reports of the prompts in ComfyUI's history. A prompt that came wholly from the cache runs none of Winnow's code."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any, NamedTuple

from ...report.answer import Answer
from ...report.panel import report_panel
from ...report.summary import Report
from ..history import PassEntry, report_of
from .prompt import ATTENTION, PromptGraph, bypassed_titles

SEARCHED_PROMPTS = 32  # the latest
NO_SAMPLER = "No sampler ran with this node's model. Connect its model to the sampler, and run again."
NOT_AGAIN = "That was in an earlier run: ComfyUI reused its result. Change the seed to capture again."


class Finished(NamedTuple):
    report: Report
    entries: list[PassEntry]
    graph: PromptGraph
    workflow: str | None  # its id
    ended: float

    @property
    def pass_times(self) -> list[float]:
        return [entry.time for entry in self.entries]

    def panel(self) -> dict[str, Any]:
        return report_panel(self.report) | {"workflow": self.workflow, "time": self.ended}


def latest_panel(queue: Any) -> dict[str, Any]:
    """The latest prompt that had to do with Winnow, with the same workflow's run before it. `queue` is ComfyUI's."""
    prompts = _finished(queue)
    if (latest := next(prompts, None)) is None:
        return {"prompt_id": None, "text": Report(()).text, "passes": []}
    others = (one for one in prompts if one.pass_times != latest.pass_times)  # not the run whose results it reused
    panel = latest.panel() | {"earlier": _first_with_passes(others, latest.workflow)}
    nodes = {node_id: _capture_panel(latest, node_id) for node_id in latest.graph.of_type("WinnowCapture")}
    if latest.report.stopped:  # then these nodes may not have run, and would go on showing an older report
        nodes |= dict.fromkeys(latest.graph.of_type("WinnowReport"), panel)
    return panel | {"prompt_id": latest.report.prompt_id, "text": latest.report.text, "nodes": nodes}


def earlier_panel(queue: Any, workflow: Any) -> dict[str, Any] | None:
    """The latest finished run of this workflow in which Winnow sampled."""
    return _first_with_passes(_finished(queue), _id_of(workflow))


def _first_with_passes(prompts: Iterator[Finished], workflow: str | None) -> dict[str, Any] | None:
    return next((one.panel() for one in prompts if one.workflow == workflow and one.report.passes), None)


def _finished(queue: Any) -> Iterator[Finished]:
    """Newest first."""
    for item in reversed(queue.get_history(max_items=SEARCHED_PROMPTS).values()):
        _, prompt_id, nodes, extra, outputs, *_ = item["prompt"]
        messages = dict((item.get("status") or {}).get("messages", ()))
        if "execution_start" not in messages:
            continue
        graph, started = PromptGraph(nodes), messages["execution_start"]["timestamp"] / 1000
        workflow = (extra.get("extra_pnginfo") or {}).get("workflow")
        stopped = "execution_success" not in messages
        roots = messages.get("execution_cached", {}).get("nodes", ()) if stopped else outputs
        report, entries = report_of(prompt_id, graph, roots, started)
        report = replace(report, bypassed=bypassed_titles(workflow), stopped=stopped)
        if entries or report.bypassed or any(map(graph.of_type, (ATTENTION, "WinnowReport", "WinnowCapture"))):
            ended = max(message["timestamp"] for message in messages.values()) / 1000
            yield Finished(report, entries, graph, _id_of(workflow), ended)


def _id_of(workflow: Any) -> str | None:
    return workflow.get("id") if isinstance(workflow, dict) else None


def _capture_panel(prompt: Finished, node_id: str) -> dict[str, Any]:
    signature, answers = prompt.graph.signature(node_id), []
    for entry in prompt.entries:
        if (answer := entry.captures.get(signature)) is not None:
            answer = replace(answer, label=entry.report.name)
            answers += [answer, *[Answer("Note", "", (NOT_AGAIN,))] * entry.report.cached]
    why = "The run ended before a sampler used this node's model." if prompt.report.stopped else NO_SAMPLER
    answers = answers or [Answer("Capture", "Saved nothing", (why,), "warning")]
    return {"answers": list(map(asdict, answers)), "time": prompt.ended}
