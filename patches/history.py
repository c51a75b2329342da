"""Where passes and comparisons are filed while a prompt runs, and the report that they make so far."""

from typing import Any

from ..report.answer import Answer
from ..report.compare import Comparison
from ..report.passes import PassReport
from ..report.summary import Report
from ..report.trials import Trial
from ..sampling.errors import log_and_ignore
from .reporting.outcome import Outcome
from .reporting.prompt import Workflow
from .reporting.runs import Captures, Follower, Made, follow_prompt, latest_follower


def watch_samplers() -> None:
    """Times the samplers of the running prompt from now on, with Winnow or without."""
    with log_and_ignore("follow a prompt"):
        follow_prompt()


def latest_report() -> Report:
    """The passes so far of the latest prompt that sampled with Winnow or asked for a report. For any thread."""
    return Outcome.so_far(latest_follower()).report


def running_report(extra_pnginfo: Any) -> Report:
    """The report of the prompt that is running, for one of its nodes."""
    return Outcome.so_far(_follow_output_node(extra_pnginfo)).report


def running_signature() -> str | None:
    """The signature of the node that is executing. Outside a server there is none."""
    follower = follow_prompt()
    return follower.signature(follower.running_node())


def file_pass(report: PassReport, captures: Captures | None = None) -> PassReport:
    """Call it from within the sampler's node. Returns the pass with what its prompt knows of it."""
    follower = follow_prompt()
    follower.file(Made((report,), (captures or {},)))
    return Outcome.so_far(follower).measured(follower.running_node(), report)


def file_comparison(comparison: Comparison, picture: dict[str, Any] | None, extra_pnginfo: Any) -> list[Answer]:
    """Call it from within Winnow Compare. Returns what that node says."""
    follower = _follow_output_node(extra_pnginfo)
    node_id, trial = follower.running_node(), Trial.of([], comparison)
    with log_and_ignore("find what a comparison measured"):
        trial = Outcome.so_far(follower).trial_of(node_id, comparison)
    follower.file(Made(trial=trial, picture=picture))
    return Outcome.so_far(follower).verdict_of(node_id, trial)


def _follow_output_node(extra_pnginfo: Any) -> Follower:
    follower = follow_prompt()
    follower.run.workflow = Workflow.of(extra_pnginfo)
    follower.reached.update(filter(None, [follower.running_node()]))
    return follower
