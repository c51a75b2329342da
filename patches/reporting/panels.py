"""What the browser and scripts are told of the prompts in ComfyUI's history, and of the one that is running.

It is worked out on request, as a prompt that came wholly from the cache may have run none of Winnow's code.
"""

import itertools
from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from ...report.answer import Answer
from ...report.figures import figures
from ...report.panel import report_panel
from ...report.summary import Report
from ...report.trials import table
from ...sampling.errors import log_and_ignore
from .outcome import Outcome
from .prompt import ATTENTION, CAPTURE, COMPARE, REPORT, PromptGraph, Workflow
from .runs import Made, Run, all_runs, latest_follower

SEARCHED_PROMPTS = 256  # the latest
OUR_NODES = (ATTENTION, "WinnowEmphasis", CAPTURE, COMPARE, REPORT)
NO_SAMPLER = "No sampler ran with this node's model. Connect its model to the sampler, and run again."
NOT_AGAIN = "That was in an earlier run: ComfyUI reused its result. Change the seed to capture again."

Panel = dict[str, Any]

# The history's items at the last request, by their ids, each with its outcome if it had to do with Winnow.
_known: dict[int, tuple[dict[str, Any], Outcome | None]] = {}


def figures_of(queue: Any, prompt_id: str) -> dict[str, Any] | None:
    """None for a prompt that is not in the history. `queue` is ComfyUI's."""
    item = queue.get_history(prompt_id=prompt_id).get(prompt_id)
    return None if item is None else figures(_finished(item, _runs_by_id()).report)


def latest_panels(queue: Any, workflow_id: str | None) -> dict[str, Any]:
    """The latest prompt that had to do with Winnow, and the panels of the nodes in the workflow with this id."""
    outcomes = _outcomes(queue)
    if not outcomes:
        return {"prompt_id": None, "text": Report(()).text, "passes": [], "nodes": {}}
    latest = outcomes[0]
    panel, nodes = _panels([one for one in outcomes if one.workflow.id == latest.workflow.id])
    if workflow_id != latest.workflow.id:
        own = [one for one in outcomes if one.workflow.id == workflow_id]
        nodes = _panels(own)[1] if own else {}
    mistakes = list(dict.fromkeys(mistake for one in latest.report.passes for mistake in one.usage.mistakes))
    return panel | {"prompt_id": latest.run.prompt_id, "text": latest.report.text, "mistakes": mistakes, "nodes": nodes}


def _outcomes(queue: Any) -> list[Outcome]:
    """Newest first. The running prompt counts once one of its nodes has something to show."""
    follower = latest_follower()
    running = {item[1] for item in queue.get_current_queue_volatile()[0]}
    found = [Outcome.so_far(follower)] if follower.run.workflow and follower.run.prompt_id in running else []
    return found + _finished_outcomes(queue)


def _finished_outcomes(queue: Any) -> list[Outcome]:
    """The browser asks at every change to the queue, so each prompt is worked out only once."""
    global _known
    runs = _runs_by_id()

    def if_ours(item: dict[str, Any]) -> Outcome | None:
        one = _finished(item, runs)
        return one if one.workflow.bypassed or any(map(one.graph.of_type, OUR_NODES)) else None

    items = reversed(queue.get_history(max_items=SEARCHED_PROMPTS).values())
    _known = known = {id(item): _known.get(id(item)) or (item, if_ours(item)) for item in items}
    return [one for _, one in known.values() if one is not None]


def _runs_by_id() -> dict[str | None, Run]:
    return {run.prompt_id: run for run in all_runs()}


def _finished(item: dict[str, Any], runs: dict[str | None, Run]) -> Outcome:
    _, prompt_id, nodes, extra, outputs, *_ = item["prompt"]
    messages = dict((item.get("status") or {}).get("messages", ()))
    started = messages.get("execution_start", {}).get("timestamp", 0) / 1000
    run = runs[prompt_id] if prompt_id in runs and runs[prompt_id].started >= started else Run(prompt_id, started)
    graph, stopped = PromptGraph(nodes), None
    if "execution_success" not in messages:
        error = messages.get("execution_error")
        stopped = "The run was cancelled." if error is None else _failure(graph, error)
        last = error or messages.get("execution_interrupted", {})
        outputs = [*messages.get("execution_cached", {}).get("nodes", ()), *last.get("executed", ())]
        inputs = nodes.get(last.get("node_id"), {}).get("inputs", {})
        outputs += [value[0] for value in inputs.values() if graph.is_link(value)]
    return Outcome(graph, run, outputs, Workflow.of(extra.get("extra_pnginfo")), stopped=stopped)


def _failure(graph: PromptGraph, error: dict[str, Any]) -> str:
    title = graph.title(error["node_id"]) if error["node_id"] in graph.nodes else error["node_type"]
    first_line = error["exception_message"].strip().partition("\n")[0]
    return f'"{title}" failed: {first_line}'


def _panels(outcomes: list[Outcome]) -> tuple[Panel, dict[str, Panel]]:
    """The report's panel and each node's, from the runs of one workflow, newest first."""
    latest = outcomes[0]
    earlier = next((one for one in outcomes[1:] if _is_worth_comparing(one, latest)), None)
    report = _report_panel(latest) | {"earlier": earlier and _report_panel(earlier)}
    nodes = dict.fromkeys(latest.graph.of_type(REPORT), report)
    comparisons = dict(_comparison_panels(outcomes))
    ended = next((one for one in outcomes if not one.running), None)
    if ended is not None:
        nodes |= {node_id: _capture_panel(ended, node_id) for node_id in ended.graph.of_type(CAPTURE)}
    present = (comparisons[node_id] for node_id in latest.graph.of_type(COMPARE) if node_id in comparisons)
    tables = {panel["reference"]: panel["tables"][0] for panel in present}
    return report | {"tables": list(tables.values())}, comparisons | nodes


def _is_worth_comparing(earlier: Outcome, latest: Outcome) -> bool:
    """Only a finished run with Winnow is, and not one whose passes the latest has from the cache."""
    if earlier.stopped or not earlier.graph.of_type(ATTENTION):
        return False
    return [id(one.usage) for one in earlier.report.passes] not in ([], [id(one.usage) for one in latest.report.passes])


def _stamp(outcome: Outcome) -> Panel:
    """Which run a panel is of. The browser compares `inputs` with its nodes, to tell when they have changed."""
    inputs = {node_id: outcome.graph.nodes[node_id]["inputs"] for node_id in outcome.graph.of_type(ATTENTION)}
    return {"workflow": outcome.workflow.id, "time": outcome.run.started, "inputs": inputs}


def _report_panel(outcome: Outcome) -> Panel:
    return report_panel(outcome.report) | _stamp(outcome) | {"finished": outcome.report.finished}


def _comparison_panels(outcomes: list[Outcome]) -> Iterator[tuple[str, Panel]]:
    """A node that the latest run did not reach keeps its last result, marked, and without its advice."""
    latest = outcomes[0]
    why = "is not measured yet" if latest.running else "did not finish" if latest.stopped else "left this node out"
    waiting = set(itertools.chain.from_iterable(one.graph.of_type(COMPARE) for one in outcomes))
    for outcome in outcomes:
        for node_id in waiting.intersection(outcome.graph.of_type(COMPARE)):
            made = outcome.made.get(node_id, Made())
            if (trial := made.trial) is None:
                continue
            waiting.remove(node_id)
            answers, is_current = outcome.verdict_of(node_id, trial), outcome is latest
            trials = [*latest.trials_like(trial), trial]
            panel = {
                "answers": list(map(asdict, answers if is_current else answers[:1])),
                "picture": made.picture,
                "reference": trial.comparison.reference,
                "tables": [table(trials, trial if is_current else None)],
                "outdated": None if is_current else f"This is from an earlier run. The latest {why}.",
            }
            yield node_id, panel | _stamp(outcome)


def _capture_panel(outcome: Outcome, node_id: str) -> Panel:
    answers = []
    with log_and_ignore("find a capture"):  # ComfyUI never checked a node that leads to no output
        for sampler, made in outcome.made.items():
            for one, captures in zip(made.passes, made.captures, strict=True):
                if (answer := captures.get(outcome.graph.signature(node_id))) is not None:
                    answers.append(replace(answer, label=outcome.graph.title(sampler) if sampler else one.name))
                    answers += [Answer("Note", "", (NOT_AGAIN,))] * one.cached
    why = "The run ended before a sampler used this node's model." if outcome.stopped else NO_SAMPLER
    answers = answers or [Answer("Capture", "Saved nothing", (why,), "warning")]
    return {"answers": list(map(asdict, answers)), "time": outcome.run.started}
