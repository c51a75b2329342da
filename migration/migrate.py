"""Finds the old nodes of a workflow in either format, plans them all, and only then rewrites them."""

from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from .aliases import case_hint, checked_aliases
from .chains import resolve_chains
from .formats.api import ApiPrompt, is_node
from .formats.expected import expected_prompt
from .formats.ui import UiWorkflow
from .formats.ui_graph import graphs_of, grouped_nodes, listed
from .notes import converted_note, left_note
from .parsing import check_node_count, checked_copy
from .rewrite import NodeRewrite, NothingToConvert
from .rules.saved import Unconvertible
from .rules.table import TABLE
from .rules.target import RECORD
from .rules.unconverted import NO_COUNTERPART, UNKNOWN, suggests_attention_patch
from .text import node_name, one_line

_STRANDED = "it shares a promoted widget with a node that is left, whose note says why"


@dataclass(frozen=True)
class Migration:
    workflow: dict[str, Any]
    notes: list[str]  # one line for each node that was converted or left
    changed: int  # nodes converted
    left: int  # attention nodes that could not be converted
    prompt: dict[str, Any] | None = None  # what a frontend must queue for `workflow`, if asked for


def migrate_workflow(
    workflow: Any,
    *,
    aliases: Mapping[str, str] | None = None,
    core: bool = False,
    keep: Container[str] = (),
    installed: Container[str] | None = None,
    prefer_named: bool = True,
    prompt: dict[str, Any] | None = None,
) -> Migration:
    """A copy of `workflow` in which WinnowAttention stands for other packs' attention nodes.

    `workflow` is parsed JSON: a UI workflow, an API prompt, or a /prompt body. `aliases` maps a renamed or forked
    node id to a known one. `core` converts ComfyUI's own attention nodes too. The types in `keep` are passed over.
    Given the `installed` types, the notes say which packs are missing. `prefer_named` takes `widgets_values_named`
    over the list where they disagree, as the newest frontend does. `prompt` is what a frontend would queue for a UI
    workflow, and asks for the one that it must queue for the result.
    Raises ValueError, in one line, for what is not a workflow or is past the limits.
    """
    aliases = checked_aliases(aliases)
    result, document = _read(workflow, prefer_named)
    outcomes = dict(_outcomes(document, aliases, core, keep))
    rewrites = {node: rewrite for node, rewrite in outcomes.items() if isinstance(rewrite, NodeRewrite)}
    refused = resolve_chains(document, rewrites)
    remaining = {node: rewrite for node, rewrite in rewrites.items() if node not in refused}
    refused |= dict.fromkeys(document.stranded(remaining), Unconvertible(_STRANDED))
    rewrites = {node: rewrite for node, rewrite in rewrites.items() if node not in refused}
    outcomes |= refused
    notes, left = [], 0
    for node, outcome in outcomes.items():
        if isinstance(outcome, NodeRewrite):
            notes.append(converted_note(node.name, outcome, installed is not None and node.type not in installed))
        else:
            notes.append(left_note(node.name, outcome))
            left += not isinstance(outcome, NothingToConvert)
    for group, inner in grouped_nodes(result):
        node_type = str(inner.get("type"))
        if _known_as(node_type, aliases, core, keep):
            name = node_name(inner.get("index"), inner.get("title"), node_type, f' in group node "{one_line(group)}"')
            notes.append(left_note(name, "with its pack installed, convert the group to nodes, and try again"))
            left += 1
    if not rewrites:
        return Migration(result, notes, 0, left, prompt)
    for node, rewrite in rewrites.items():
        document.apply(node, rewrite)
    document.finish()
    if prompt is not None and isinstance(document, UiWorkflow):
        prompt = expected_prompt(prompt, rewrites, document.patch_ids)
    return Migration(result, notes, len(rewrites), left, prompt)


def legacy_nodes(
    workflow: Any, aliases: Mapping[str, str] | None = None, prefer_named: bool = True
) -> dict[str, tuple[str, ...]]:
    """The convertible node types in the workflow, each with the packages that it imports when the workflow runs.

    Core nodes are listed, and need nothing that ComfyUI does not bring.
    """
    needs: dict[str, dict[str, None]] = {}
    for node, rewrite in _outcomes(_read(workflow, prefer_named)[1], checked_aliases(aliases), True, ()):
        if isinstance(rewrite, NodeRewrite):
            variants = rewrite.distinct if node.runs and not rewrite.known_node.core else []
            packages = (package for variant in variants for package in variant.conversion.needs)
            needs.setdefault(node.type, {}).update(dict.fromkeys(packages))
    return {node_type: tuple(packages) for node_type, packages in needs.items()}


def _read(workflow: Any, prefer_named: bool) -> tuple[dict[str, Any], Any]:
    """A copy, and the ApiPrompt or UiWorkflow that edits it."""
    if isinstance(workflow, dict):
        if isinstance(workflow.get("nodes"), list):
            check_node_count(len(workflow["nodes"]))
            result = checked_copy(workflow)
            check_node_count(sum(len(listed(graph, "nodes")) for graph in graphs_of(result)))
            return result, UiWorkflow(result, prefer_named)
        in_body = isinstance(workflow.get("prompt"), dict) and not is_node(workflow["prompt"])
        prompt = workflow["prompt"] if in_body else workflow
        if any(map(is_node, prompt.values())):
            check_node_count(len(prompt))
            result = checked_copy(workflow)
            return result, ApiPrompt(result["prompt"] if in_body else result)
    raise ValueError(
        "This is not a ComfyUI workflow: it has no list of nodes, and no entry with a class_type. "
        "Use a file from ComfyUI's Export or Export (API)."
    )


def _known_as(node_type: str, aliases: Mapping[str, str], core: bool, keep: Container[str]) -> str | None:
    """The table's id for a type that this migration is to look at."""
    known = aliases.get(node_type, node_type)
    if (known not in TABLE and known not in NO_COUNTERPART) or node_type in keep:
        return None
    return None if node_type in TABLE and TABLE[node_type].core and not core else known


def _outcomes(
    document: Any, aliases: Mapping[str, str], core: bool, keep: Container[str]
) -> Iterator[tuple[Any, NodeRewrite | Unconvertible]]:
    """Each old node with its rewrite, or with the reason that it is left."""
    for node in document.nodes:
        known = _known_as(node.type, aliases, core, keep)
        if known in NO_COUNTERPART:
            yield node, Unconvertible(NO_COUNTERPART[known])
        elif known:
            try:
                yield node, document.plan(node, TABLE[known])
            except NothingToConvert as reason:
                if RECORD not in node.meta:  # else an earlier migration switched it off, and said so
                    yield node, reason
            except Unconvertible as reason:
                yield node, reason
        elif node.type not in keep and node.type not in TABLE:
            if hint := case_hint(node.type, aliases):
                yield node, Unconvertible(hint)
            elif suggests_attention_patch(node.type, node.takes_a_model):
                yield node, Unconvertible(UNKNOWN)
