"""Prompts run through a real server's API."""

import json
from copy import deepcopy
from urllib.error import HTTPError

import pytest
from live_server import NEEDS_SERVER
from PIL import Image

from winnow_attention.cli.find_comfyui import PACK

pytestmark = NEEDS_SERVER


@pytest.fixture
def workflow():
    return json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))


def test_the_demo_workflow_runs_sparse_and_saves_a_clip(server, workflow):
    workflow["model"]["inputs"].update(width=64, height=32, frames=4)
    workflow["winnow"]["inputs"].update(start_percent=0.2)
    earlier = len(server.log())
    outputs = server.run(workflow)

    with Image.open(server.base / "output" / outputs["save"]["images"][0]["filename"]) as clip:
        assert (clip.size, clip.n_frames) == ((64, 32), 4)
    (line,) = (line for line in server.log()[earlier:].splitlines() if "Winnow:" in line)
    assert "64 sparse (int8" in line
    assert "16 x before start_percent" in line
    assert "64 sparse (int8" in outputs["report"]["text"][0]
    assert (server.base / "temp" / outputs["report"]["images"][0]["filename"]).is_file()


def test_the_report_has_this_prompts_passes_in_order_cached_ones_too(server, workflow):
    def titles():
        return [line for line in server.run(workflow)["report"]["text"][0].splitlines() if line.startswith("Pass")]

    workflow["model"]["inputs"].update(width=32, height=32, frames=2)
    workflow["other model"], workflow["other winnow"] = deepcopy((workflow["model"], workflow["winnow"]))
    workflow["other model"]["inputs"].update(frames=1)
    workflow["other winnow"]["inputs"].update(model=["other model", 0])
    first, second = workflow["sampler"], workflow.setdefault("second", deepcopy(workflow["sampler"]))
    first["inputs"].update(steps=1)
    second["inputs"].update(model=["other winnow", 0], latent_image=["sampler", 0], steps=2, denoise=0.5)
    workflow["report"]["inputs"].update(latent=["second", 0])
    assert titles() == ["Pass 1: WAN21, 1 step", "Pass 2: WAN21, 2 steps"]

    second["inputs"].update(steps=3)
    assert titles() == ["Pass 1: WAN21, 1 step (cached from an earlier prompt)", "Pass 2: WAN21, 3 steps"]

    first["inputs"].update(model=["model", 0])  # the same node, now without Winnow
    assert titles() == ["Pass 1: WAN21, 3 steps"]

    second["inputs"].update(model=["model", 0])
    assert titles() == []


@pytest.mark.parametrize(
    ("node", "inputs", "said"),
    [
        ("winnow", {"dense_layers": "3-x", "dense_steps": "0"}, "'3-x' is not a whole number"),
        ("winnow", {"dense_steps": "5-2", "dense_layers": ""}, "'5-2' runs backwards"),
        ("winnow", {"density": 2, "quality": "custom"}, "bigger than max"),
        ("capture", {"steps": "x", "layers": "0", "filename_prefix": "a"}, "'x' is not a whole number"),
        ("capture", {"filename_prefix": "../a", "layers": "0", "steps": "0"}, "cannot have '..'"),
    ],
)
def test_one_bad_widget_gives_one_error_on_that_input_when_the_prompt_is_queued(server, workflow, node, inputs, said):
    workflow["capture"] = {"class_type": "WinnowCapture", "inputs": {"model": ["winnow", 0]}}
    workflow["sampler"]["inputs"].update(model=["capture", 0])
    workflow[node]["inputs"].update(inputs)
    with pytest.raises(HTTPError) as refusal:
        server.request("/prompt", {"prompt": workflow})
    (error,) = (error for one in json.load(refusal.value)["node_errors"].values() for error in one["errors"])
    assert error["extra_info"]["input_name"] == next(iter(inputs))
    assert said in f"{error['message']} {error['details']}"


@pytest.mark.parametrize(
    "inputs",
    [
        {"sparsity": False, "quality": "best", "dense_layers": "3-x", "start_percent": 0.9, "end_percent": 0.1},
        {"sparsity": False, "min_tokens": -1, "block_size": None, "density": "a lot"},
        {"quality": "high", "density": 2, "error_limit": None, "min_tokens": 9999},
    ],
)
def test_an_input_that_is_greyed_out_never_blocks_a_run(server, workflow, inputs):
    workflow["model"]["inputs"].update(width=16, height=16, frames=1)
    workflow["sampler"]["inputs"].update(steps=1)
    workflow["winnow"]["inputs"].update(inputs)
    assert server.run(workflow)["save"]["images"]
