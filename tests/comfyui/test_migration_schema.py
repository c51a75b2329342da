"""The migration imports nothing of the nodes, so what it writes is checked against their real schemas here."""

import runpy
from pathlib import Path

import pytest

from winnow_attention.migration import migrate_workflow
from winnow_attention.migration.rules import target
from winnow_attention.sampling.settings import NodeInputs, Settings

CASES = Path(__file__).parents[1] / "migration"


@pytest.fixture
def widgets(comfyui):
    from winnow_attention.nodes import WinnowAttention

    schema = WinnowAttention.INPUT_TYPES()
    (socket, _), *widgets = (schema["required"] | schema["optional"]).items()
    assert socket == "model"
    return dict(widgets)


def test_widget_order_defaults_types_and_bounds_are_the_nodes(widgets):
    real = [(name, kind, options["default"]) for name, (kind, options) in widgets.items()]
    assert [(name, target.socket_type(name), default) for name, default in target.DEFAULTS.items()] == real
    assert tuple(name for name, (_, options) in widgets.items() if not options.get("advanced")) == target.BASIC_INPUTS
    assert widgets["density"][1]["min"] == target.MIN_DENSITY
    assert widgets["min_tokens"][1]["max"] == target.MAX_MIN_TOKENS


def test_every_converted_value_is_one_that_the_node_takes(widgets, monkeypatch):
    monkeypatch.syspath_prepend(CASES)
    versions = runpy.run_path(str(CASES / "legacy_versions.py"))["VERSIONS"]
    nodes = [{"id": index, "type": case[0], "widgets_values": case[1]} for index, case in enumerate(versions)]
    written = migrate_workflow({"nodes": nodes}, core=True).workflow["nodes"]
    written = [node["widgets_values"] for node in written if node["type"] == target.WINNOW]
    assert len(written) == len(versions)
    for values in written:
        inputs = dict(zip(widgets, values, strict=True))
        for name, value in inputs.items():
            options = widgets[name][1]
            assert type(value) is type(options["default"])
            assert value in options.get("options", [value])
            assert options.get("min", value) <= value <= options.get("max", value)
        Settings.from_inputs(NodeInputs(**inputs))


def test_split_loaders_are_written_as_comfyui_defines_them(comfyui):
    from nodes import NODE_CLASS_MAPPINGS

    for loader_type, outputs in target.LOADER_OUTPUTS.items():
        assert len(NODE_CLASS_MAPPINGS[loader_type].RETURN_TYPES) == outputs
    for old_type in ("DiffusionModelLoaderKJ", "CheckpointLoaderKJ"):
        prompt = {"1": {"class_type": old_type, "inputs": {"ckpt_name": "m", "sage_attention": "auto"}}}
        loader = migrate_workflow(prompt).workflow["1"]
        assert list(loader["inputs"]) == list(NODE_CLASS_MAPPINGS[loader["class_type"]].INPUT_TYPES()["required"])
    dtypes = NODE_CLASS_MAPPINGS[target.UNET_LOADER].INPUT_TYPES()["required"]["weight_dtype"][0]
    assert set(target.UNET_WEIGHT_DTYPES) <= set(dtypes)
