"""Migration as this ComfyUI needs it: what is installed here decides which nodes are converted."""

import functools
import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import folder_paths  # type: ignore[import-not-found]

import nodes  # type: ignore[import-not-found]  # ComfyUI's

from ...migration import legacy_nodes, migrate_workflow, parse_aliases
from .packages import can_import

ALIASES_SETTING = "Winnow.Migration.Aliases"
SCOPES = ("missing", "broken", "all")

logger = logging.getLogger("winnow")


def convert(workflow: Any, alias_text: str, scope: str, prefer_named: bool, prompt: Any) -> dict[str, Any]:
    """Converts the types that are not installed; with "broken", also those that lack their kernels; or "all".

    Given the `prompt` that the browser would queue now, the answer has the one that it must queue afterwards.
    """
    if scope not in SCOPES:
        raise ValueError(f"convert cannot be {scope!r}. Choose one of: {', '.join(SCOPES)}.")
    if not isinstance(prompt, dict | None):
        raise ValueError("prompt must be a JSON object, as in a request to /prompt.")
    aliases, alias_problem = _usable_aliases(alias_text)
    installed = set(nodes.NODE_CLASS_MAPPINGS)
    broken = [
        {"type": kind, "package": package}
        for kind, packages in legacy_nodes(workflow, aliases, prefer_named).items()
        for package in packages
        if kind in installed and not can_import(package)
    ]
    keep = {"missing": installed, "broken": installed - {entry["type"] for entry in broken}, "all": set()}[scope]
    done = migrate_workflow(
        workflow, aliases=aliases, core=True, keep=keep, installed=installed, prefer_named=prefer_named, prompt=prompt
    )
    found = {"broken": broken, "alias_problem": alias_problem, "prompt": done.prompt}
    return {"workflow": done.workflow, "notes": list(done.notes), "changed": done.changed, "left": done.left, **found}


def on_prompt(body: Any) -> Any:
    """The body of a /prompt request, with the nodes that are not installed converted. On any failure, as it came."""
    try:
        installed = nodes.NODE_CLASS_MAPPINGS
        if not isinstance(prompt := body.get("prompt"), Mapping) or _all_installed(prompt, installed):
            return body
        aliases, problem = _usable_aliases(_saved_aliases())
        done = migrate_workflow(prompt, aliases=aliases, core=True, keep=installed, installed=installed)
        if problem and not _all_installed(done.workflow, installed):  # ComfyUI is about to refuse the prompt
            logger.warning("Winnow: The aliases in its settings are ignored. %s", problem)
        for note in done.notes:
            _say_once(note)
        return {**body, "prompt": done.workflow}
    except Exception as error:
        _say_once(f"The prompt goes on as it came, as its old nodes could not be converted: {error}")
        return body


def _all_installed(prompt: Mapping[str, Any], installed: Mapping[str, Any]) -> bool:
    return all(isinstance(node, Mapping) and node.get("class_type") in installed for node in prompt.values())


def _usable_aliases(text: str) -> tuple[dict[str, str], str | None]:
    try:
        return parse_aliases(text), None
    except ValueError as error:
        return {}, str(error)


def _saved_aliases() -> str:
    """Those of the default user, since a prompt's handler is not told who sent it."""
    try:
        settings = json.loads(Path(folder_paths.get_user_directory(), "default", "comfy.settings.json").read_bytes())
    except (OSError, ValueError):  # ComfyUI too reads these as no settings
        return ""
    return str(settings.get(ALIASES_SETTING) or "")


@functools.lru_cache(maxsize=1024)  # a script may send the same prompt all night
def _say_once(note: str) -> None:
    logger.warning("Winnow: %s", note)
