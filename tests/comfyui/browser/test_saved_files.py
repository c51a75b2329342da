"""The workflows and settings that releases saved, in the real frontend and on a real server."""

import json

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK

from .workflows import ALIASES, DEFAULTS, PRECISION, QUALITY, SPARSITY, WINNOW

pytestmark = NEEDS_SERVER

FIXTURES = PACK / "tests" / "fixtures"


def releases_with(name):
    return sorted(file.parent.name for file in FIXTURES.glob(f"*_release/{name}"))


def saved(release, name):
    return json.loads((FIXTURES / release / name).read_text(encoding="utf-8"))


@pytest.mark.parametrize("release", releases_with("ui.json"))
def test_a_workflow_that_a_release_saved_opens_whole_and_its_api_form_runs_sparse(ui, server, release):
    ui.open(saved(release, "ui.json"), release)
    ui.until(f"app.extensionManager.workflow.activeWorkflow.filename.split(' (')[0] === '{release}'")
    opened, api = ui.prompt(), saved(release, "api.json")
    assert opened.keys() == api.keys()
    for number, node in api.items():
        assert opened[number]["class_type"] == node["class_type"]
        assert node["inputs"].items() <= opened[number]["inputs"].items()

    numbers = {node["class_type"]: number for number, node in api.items()}
    outputs = server.run(api)
    precision = api[numbers[WINNOW]]["inputs"]["precision"]
    assert f"sparse calls ({precision}" in outputs[numbers["WinnowReport"]]["text"][0]
    assert outputs[numbers["PreviewImage"]]["images"]


@pytest.mark.parametrize("release", releases_with("comfy.settings.json"))
def test_the_settings_that_a_release_saved_still_convert_a_fork_unasked_and_reach_a_new_node(ui, demo, release):
    settings = {name: value for name, value in saved(release, "comfy.settings.json").items() if "Winnow" in name}
    assert settings.keys() <= DEFAULTS.keys()
    ui.set(settings)
    fork = settings[ALIASES].split(",")[-1].partition("=")[0].strip()
    ui.open(demo(type=fork, widgets_values=[0.75]))
    ui.wait_for_type(WINNOW)
    ui.page.evaluate(f"void app.rootGraph.add(LiteGraph.createNode('{WINNOW}'))")
    converted, new = ui.winnow_inputs()
    assert converted["density"] == 0.25
    assert [new["sparsity"], new["precision"], new["quality"]] == [settings[n] for n in (SPARSITY, PRECISION, QUALITY)]
