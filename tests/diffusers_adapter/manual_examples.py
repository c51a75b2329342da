"""Runs the examples of docs/diffusers.md, with a tiny Wan in place of the one that they download."""

import re
from pathlib import Path
from unittest import mock

import diffusers
import torch
from tiny_diffusers import wan_arguments, wan_pipeline

from winnow_attention.diffusers_adapter import patch
from winnow_attention.serving.inputs import settings_from

MANUAL = (Path(__file__).parents[2] / "docs" / "diffusers.md").read_text(encoding="utf-8")
ONE_GPU, SERVING, OTHER_MODEL, SEVERAL_GPUS = re.findall(r"^```python\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)
COMMANDS = re.findall(r"^torchrun (.*) render\.py$", MANUAL, re.MULTILINE)
FOR_A_TINY_CLIP = {"min_tokens": 0}


def run_example(example, **names):
    """Returns its variables."""
    pipe, call = wan_pipeline(), diffusers.WanPipeline.__call__
    with (
        mock.patch.object(diffusers.WanPipeline, "from_pretrained", return_value=pipe),
        mock.patch.object(diffusers.WanPipeline, "to", return_value=pipe),
        mock.patch.object(diffusers.WanPipeline, "__call__", lambda own, prompt, **o: call(own, **wan_arguments() | o)),
        mock.patch.object(patch, "settings_from", lambda inputs: settings_from(inputs | FOR_A_TINY_CLIP)),
        mock.patch.object(torch.cuda, "set_device"),
    ):
        exec(example, names)
    return names
