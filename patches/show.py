"""The running prompt's report in ComfyUI's types, and on the node that asked for it."""

import sys
from typing import Any, NamedTuple

import numpy
import torch
from comfy_api.latest import ui
from comfy_execution.utils import get_executing_context  # type: ignore[import-not-found]
from torch import Tensor

from .harmless import harmless
from .history import running_report
from .picture import draw_report

FAILED = "Winnow could not make its report. Start ComfyUI with --verbose to see why."


class Shown(NamedTuple):
    text: str
    image: Tensor  # (1, height, width, RGB) in [0, 1]
    ui: dict[str, Any]


def show_report() -> Shown:
    """Never fails: the latent that passes through the node may have taken an hour."""
    text, image, preview = FAILED, torch.zeros(1, 64, 64, 3), {}
    with harmless("make the report"):
        report = running_report()
        text = report.text
        image = torch.from_numpy(numpy.array(draw_report(report)))[None] / 255
        preview = ui.PreviewImage(image).as_dict()
    with harmless("show the report's text"):
        _write_on_node(text)
    return Shown(text, image, preview | {"text": (text,)})


def _write_on_node(text: str) -> None:
    """The frontend shows a `text` output only on nodes that it knows by name, but progress text on any."""
    if "server" in sys.modules and (context := get_executing_context()) is not None:
        server = sys.modules["server"].PromptServer.instance
        server.send_progress_text(text, context.node_id, server.client_id)
