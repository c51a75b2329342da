"""Runs the examples of docs/diffusers.md, with a tiny Wan in place of the one that they download."""

import re
from pathlib import Path
from unittest import mock

import diffusers
import torch
from tiny_diffusers import wan_arguments, wan_pipeline

from winnow_attention.diffusers_adapter import api
from winnow_attention.sampling.settings import NodeInputs

MANUAL = (Path(__file__).parents[2] / "docs" / "diffusers.md").read_text(encoding="utf-8")
ONE_GPU, SEVERAL_GPUS = re.findall(r"^```python\n(.*?)^```", MANUAL, re.DOTALL | re.MULTILINE)
COMMANDS = re.findall(r"^torchrun (.*) render\.py$", MANUAL, re.MULTILINE)
FOR_A_TINY_CLIP = {"min_tokens": 0, "block_size": "32x32"}


def run_example(example):
    """Returns its variables."""
    pipe, call, names = wan_pipeline(), diffusers.WanPipeline.__call__, {}
    with (
        mock.patch.object(diffusers.WanPipeline, "from_pretrained", return_value=pipe),
        mock.patch.object(diffusers.WanPipeline, "to", return_value=pipe),
        mock.patch.object(diffusers.WanPipeline, "__call__", lambda _, prompt, **o: call(pipe, **wan_arguments(), **o)),
        mock.patch.object(api, "NodeInputs", lambda **inputs: NodeInputs(**inputs, **FOR_A_TINY_CLIP)),
        mock.patch.object(torch.cuda, "set_device"),
    ):
        exec(example, names)
    return names
