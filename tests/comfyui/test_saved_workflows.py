"""Workflows that were saved with a release keep their meaning. Never edit those fixtures: add others."""

import asyncio
import json
from pathlib import Path

import pytest
import torch
from workflow_parts import FEW_LAYERS, SLOT, at_steps, sparse_calls

from winnow_attention.demo.model import LAYERS

FIXTURES = Path(__file__).parents[1] / "fixtures"
# Each with its output nodes. registry_release is 0.1.0, compare_release 0.2.0, and save_vram_release 0.3.0.
RELEASES = {"first_release": ["4", "6"], "registry_release": ["6", "8"], "compare_release": ["6", "8", "9"]}
RELEASES["save_vram_release"] = RELEASES["compare_release"]
UI, API = (
    {release: json.loads((FIXTURES / release / name).read_text(encoding="utf-8")) for release in RELEASES}
    for name in ("ui.json", "api.json")
)
OURS = [(release, node) for release in RELEASES for node in UI[release]["nodes"] if node["type"].startswith("Winnow")]
WIDGET_TYPES = ("BOOLEAN", "COMBO", "FLOAT", "INT", "STRING")
RELEASED_OPTIONS = {
    "precision": {"auto", "fp8", "int8", "16-bit"},
    "quality": {"balanced", "draft", "high", "custom"},
    "method": {"clustered", "sla", "window"},
    "block_size": {"128x64", "128x128", "64x128", "64x64", "32x32"},
    "protect": {"all", "text and audio", "off"},
}


@pytest.fixture
def classes(comfyui):
    from winnow_attention import comfy_entrypoint

    return {node.GET_SCHEMA().node_id: node for node in asyncio.run(comfy_entrypoint().get_node_list())}


def inputs_of(node_class):
    """In the order in which the frontend lays them out."""
    schema = node_class.INPUT_TYPES()
    return schema["required"] | schema.get("optional", {})


def typed_values(node_id, release="first_release"):
    inputs = API[release][str(node_id)]["inputs"]
    return {name: value for name, value in inputs.items() if not isinstance(value, list)}


@pytest.mark.parametrize(("release", "node"), OURS, ids=[f"{release}-{node['type']}" for release, node in OURS])
def test_a_ui_workflows_values_and_links_land_where_they_did(classes, release, node):
    node_class = classes[node["type"]]
    inputs = inputs_of(node_class)
    widgets = [name for name, (kind, *_) in inputs.items() if kind in WIDGET_TYPES]
    slots = [(name, kind) for name, (kind, *_) in inputs.items()]  # a newer frontend saves one for each widget too
    saved = dict(zip(widgets, node.get("widgets_values", ()), strict=False))
    assert saved == typed_values(node["id"], release)
    assert slots[: len(node["inputs"])] == [(socket["name"], socket["type"]) for socket in node["inputs"]]
    assert list(node_class.RETURN_TYPES)[: len(node["outputs"])] == [socket["type"] for socket in node["outputs"]]
    assert set(node_class.INPUT_TYPES()["required"]) <= set(API[release][str(node["id"])]["inputs"])


def test_the_newest_fixture_holds_every_node_and_input(classes):
    """After appending an input, save a workflow with it in a new folder, so that it too is held in place."""
    saved = {node["class_type"]: list(node["inputs"]) for node in API[list(RELEASES)[-1]].values()}
    assert {name: set(saved.get(name, ())) for name in classes} == {n: set(inputs_of(c)) for n, c in classes.items()}


def test_no_option_is_renamed(classes):
    inputs = inputs_of(classes["WinnowAttention"])
    for name, released in RELEASED_OPTIONS.items():
        assert released <= set(inputs[name][1]["options"])


@pytest.mark.parametrize("release", RELEASES)
def test_the_host_accepts_an_api_workflow(classes, monkeypatch, release):
    execution = pytest.importorskip("execution")
    for name, node_class in classes.items():
        monkeypatch.setitem(execution.nodes.NODE_CLASS_MAPPINGS, name, node_class)
    valid, error, outputs, node_errors = asyncio.run(
        execution.validate_prompt("saved", json.loads(json.dumps(API[release])), None)
    )
    assert (valid, error, sorted(outputs), node_errors) == (True, None, RELEASES[release], {})


def test_an_api_workflow_and_its_ui_twin_get_the_settings_that_were_saved(classes, toy):
    def settings(**inputs):
        (wrapper,) = classes["WinnowAttention"].execute(toy.model, **inputs)[0].get_all_wrappers("outer_sample")
        return wrapper.settings

    # Where an input was added since, the frontend sends the schema's default, and an API prompt sends nothing.
    defaults = {name: spec[1].get("default") for name, spec in inputs_of(classes["WinnowAttention"]).items()}
    del defaults["model"]
    saved = settings(**typed_values(2))
    assert settings(**defaults | typed_values(2)) == saved

    sparsity = saved.sparsity
    assert (sparsity.method, sparsity.density, sparsity.error_limit, sparsity.block_size) == (
        "sla",
        0.4,
        0,  # sla ignores the saved error_limit
        (64, 64),
    )
    assert (saved.precisions, saved.start_percent, saved.end_percent, saved.min_tokens) == (
        ("16-bit",),
        0.25,
        0.75,
        100,
    )
    assert [step for step in range(4) if saved.dense_steps.includes(step, 4)] == [2]
    assert [layer for layer in range(6) if saved.dense_layers.includes(layer, 6)] == [0, 3, 4, 5]


def test_keywords_of_a_newer_host_are_passed_on(toy, monkeypatch):
    import comfy.ldm.wan.model as wan
    from comfy.patcher_extension import WrappersMP

    def backend(host_backend, *args, **kwargs):
        at_backend.append(kwargs.get("novelty", "lost"))
        return host_backend(*args, **kwargs)

    def newer_apply_model(executor, *args, **kwargs):
        return executor(*args, **kwargs, novelty=1)

    def in_the_model(executor, *args, **kwargs):
        at_model.append(kwargs.get("novelty", "lost"))
        return executor(*args, **kwargs)

    at_backend, at_model, attention = [], [], wan.optimized_attention
    monkeypatch.setattr(wan, "optimized_attention", lambda *args, **kwargs: attention(*args, **kwargs, novelty=None))
    model = toy.model.clone()
    model.model_options["transformer_options"][SLOT] = backend
    model.add_wrapper(WrappersMP.APPLY_MODEL, newer_apply_model)
    model.add_wrapper(WrappersMP.DIFFUSION_MODEL, in_the_model)
    patched = toy.patch(model, **FEW_LAYERS)
    assert torch.isfinite(toy.sample(patched, steps=1)).all()
    assert sparse_calls(toy.record(patched)) == at_steps(0)
    assert (at_backend, at_model) == ([None] * (2 * LAYERS - 3), [1])
