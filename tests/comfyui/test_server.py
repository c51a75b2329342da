"""Prompts run through a real server's API."""

import json
from copy import deepcopy
from urllib.error import HTTPError

import pytest
from live_server import NEEDS_SERVER, install_packs, running_server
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
    text = outputs["report"]["text"][0]
    assert "; the result is " in line and "sparse" not in line
    assert "64 sparse calls (int8" in text and "16 x before start_percent" in text


def test_the_report_has_this_prompts_passes_in_order_cached_ones_too_and_names_a_sampler_without_winnow(
    server, workflow
):
    def report():
        text = server.run(workflow)["report"]["text"][0]
        assert server.request("/winnow/report")["text"] == text
        return [line.split(": ")[1] for line in text.splitlines() if line.startswith("Pass")], text

    workflow["model"]["inputs"].update(width=32, height=32, frames=2)
    workflow["winnow"]["inputs"].update(quality="high")
    workflow["other model"], workflow["other winnow"] = deepcopy((workflow["model"], workflow["winnow"]))
    workflow["other model"]["inputs"].update(frames=1)
    workflow["other winnow"]["inputs"].update(model=["other model", 0], quality="draft")
    first, second = workflow["sampler"], workflow.setdefault("second", deepcopy(workflow["sampler"]))
    first["_meta"], second["_meta"] = {"title": "Early"}, {"title": "Late"}
    first["inputs"].update(steps=1)
    second["inputs"].update(model=["other winnow", 0], latent_image=["sampler", 0], steps=2, denoise=0.5)
    workflow["report"]["inputs"].update(latent=["second", 0])
    titles, text = report()
    assert (
        titles == ["Early, quality high, int8, 1 step", "Late, quality draft, int8, 2 steps"]
        and "ran without" not in text
    )

    second["inputs"].update(steps=3)
    assert report()[0] == [
        "Early, quality high, int8, 1 step (cached from an earlier run)",
        "Late, quality draft, int8, 3 steps",
    ]

    first["inputs"].update(model=["model", 0])
    titles, text = report()
    assert titles == ["Late, quality draft, int8, 3 steps"] and '"Early" ran without Winnow' in text

    second["inputs"].update(model=["model", 0])
    assert report()[0] == []


@pytest.fixture(params=["default cache", pytest.param("--cache-lru", marks=pytest.mark.exhaustive)])
def cached_runs(request, tmp_path):
    """A server, and qualities of which it has the last in its cache."""
    if request.param == "default cache":
        yield request.getfixturevalue("server"), ("high", "draft", "draft")
        return
    with running_server(install_packs(tmp_path), options=[request.param, "50"]) as started:
        yield started, ("draft", "high", "draft")


def test_a_prompt_that_comes_wholly_from_the_cache_gets_its_own_report_beside_the_other_run(cached_runs, workflow):
    server, qualities = cached_runs
    workflow["model"]["inputs"].update(width=32, height=32, frames=1)
    workflow["sampler"]["inputs"].update(steps=1)
    for quality in qualities:
        workflow["winnow"]["inputs"].update(quality=quality)
        outputs = server.run(workflow)
    report = server.request("/winnow/report")
    (title,), (earlier,) = ([one["title"] for one in run["passes"]] for run in (report, report["earlier"]))
    assert title.endswith("quality draft, int8, 1 step (cached from an earlier run)") and "quality high" in earlier
    assert "quality draft" in outputs["report"]["text"][0]


@pytest.mark.parametrize(
    ("node", "inputs", "said"),
    [
        ("winnow", {"dense_layers": "3-x", "dense_steps": "0"}, "'3-x' is not a whole number"),
        ("winnow", {"dense_steps": "5-2", "dense_layers": ""}, "'5-2' runs backwards"),
        ("winnow", {"density": 2, "quality": "custom"}, "bigger than max"),
        ("winnow", {"end_percent": 2, "dense_steps": "0"}, "Both go from 0 to 1"),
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


def test_a_start_after_the_end_is_refused_on_those_two_inputs_when_the_prompt_is_queued(server, workflow):
    workflow["winnow"]["inputs"].update(start_percent=0.9, end_percent=0.5, dense_steps="0", dense_layers="")
    with pytest.raises(HTTPError) as refusal:
        server.request("/prompt", {"prompt": workflow})
    errors = json.load(refusal.value)["node_errors"]["winnow"]["errors"]
    assert sorted(error["extra_info"]["input_name"] for error in errors) == ["end_percent", "start_percent"]
    assert "the start cannot be after the end" in errors[0]["details"]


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
