"""Prepares a prompt for ComfyUI's validation, which has two habits that would mislead the user.

It checks inputs that are greyed out, so an unusable value there is replaced by the default. And it repeats the message
of `validate_inputs` on every input that the method takes, so a node with a mistake keeps only those of them
that cause it. Such a node is refused, and never runs.
"""

import inspect
from typing import Any

from comfy_execution.graph_utils import is_link  # type: ignore[import-not-found]

from ...sampling.errors import log_and_ignore
from ...sampling.settings import NodeInputs, ignored_inputs
from ..attention import WinnowAttention
from ..capture import WinnowCapture

NODES: dict[str, Any] = {node.__name__: node for node in (WinnowAttention, WinnowCapture)}


def on_prompt(body: dict[str, Any]) -> dict[str, Any]:
    with log_and_ignore("check a prompt's inputs"):  # ComfyUI says what is wrong with a malformed prompt
        for node in body["prompt"].values():
            if (kind := NODES.get(node.get("class_type"))) is None:
                continue
            if kind is WinnowAttention:
                _reset_unusable_ignored_inputs(node["inputs"])
            _keep_only_the_causes(kind, node["inputs"])
    return body


def _reset_unusable_ignored_inputs(inputs: dict[str, Any]) -> None:
    schema = WinnowAttention.INPUT_TYPES()
    widgets = schema["required"] | schema["optional"]
    for name in ignored_inputs(inputs):
        if name in inputs and not is_link(inputs[name]) and not _is_usable(name, inputs[name], widgets[name][1]):
            inputs[name] = getattr(NodeInputs, name)
    if "end_percent" in ignored_inputs(inputs) and _problem(WinnowAttention, inputs) is not True:
        inputs["end_percent"] = NodeInputs.end_percent  # it is usable alone, but comes before the start


def _is_usable(name: str, value: Any, options: dict[str, Any]) -> bool:
    if "options" in options:
        return value in options["options"]
    if "min" in options:
        return isinstance(value, int | float) and options["min"] <= value <= options["max"]
    return isinstance(value, str) and WinnowAttention.validate_inputs(**{name: value}) is True


def _keep_only_the_causes(kind: Any, inputs: dict[str, Any]) -> None:
    if (problem := _problem(kind, inputs)) is True:
        return
    for name in inspect.signature(kind.validate_inputs).parameters:
        if _problem(kind, {other: value for other, value in inputs.items() if other != name}) == problem:
            inputs.pop(name, None)


def _problem(kind: Any, inputs: dict[str, Any]) -> bool | str:
    """What `validate_inputs` will say. ComfyUI gives it a text input as text, whatever the prompt has."""
    widgets = kind.INPUT_TYPES()["optional"]
    names = inspect.signature(kind.validate_inputs).parameters
    typed = {name: inputs[name] for name in names if name in inputs and not isinstance(inputs[name], list | dict)}
    texts = {name: str(value) for name, value in typed.items() if widgets[name][0] == "STRING"}
    return kind.validate_inputs(**typed | texts)
