"""The example workflows, opened from the real frontend's template browser and sent to a real server."""

import json
from itertools import pairwise
from urllib.error import HTTPError

import pytest
from live_server import FOLDER, NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.sampling.settings import NodeInputs

pytestmark = NEEDS_SERVER

EXAMPLES = {file.stem: json.loads(file.read_text(encoding="utf-8")) for file in PACK.glob("example_workflows/*.json")}
SPARSE = {"sparsity": True, "precision": "auto", "quality": "balanced", "min_tokens": NodeInputs.min_tokens}
WITH_MODEL_FILES = {  # the inputs due in each of its Winnow Attention nodes
    "winnow_wan_2_2_four_steps": [SPARSE, SPARSE],
    "winnow_wan_2_2_image_to_video": [SPARSE, SPARSE],
    "winnow_ltx_2_with_audio": [SPARSE | {"protect": "all"}],
    "winnow_minimax_h3_with_audio": [SPARSE | {"protect": "all"}],
    "winnow_minimax_h3_turbo": [SPARSE | {"protect": "all"}],
    "winnow_flux": [SPARSE],
}
WITH_THE_TOY = {
    "winnow_demo": 0,
    "winnow_demo_compare": 0,
    "winnow_demo_with_capture": 4,
}  # the captures that each saves
CAPTURES = "output/winnow/capture_*.safetensors"


def opened(ui, name):
    """The prompt that Run would send."""
    ui.open(EXAMPLES[name], name)
    ui.until(f"app.extensionManager.workflow.activeWorkflow.filename.split(' (')[0] === '{name}'")
    kinds = [node["type"] for node in EXAMPLES[name]["nodes"]]
    assert ui.page.evaluate("kinds => kinds.filter(kind => !LiteGraph.registered_node_types[kind])", kinds) == []
    prompt = ui.prompt()
    assert sorted([*(node["class_type"] for node in prompt.values()), "MarkdownNote"]) == sorted(kinds)
    return prompt


@pytest.mark.parametrize("name", EXAMPLES)
def test_a_template_reads_from_left_to_right_from_its_note_and_no_node_covers_another(name):
    nodes = {node["id"]: node for node in EXAMPLES[name]["nodes"]}
    for _, source, _, target, *_ in EXAMPLES[name]["links"]:
        assert nodes[source]["pos"][0] + nodes[source]["size"][0] < nodes[target]["pos"][0]
    ordered = sorted(nodes.values(), key=lambda node: node["pos"])
    assert ordered[0]["type"] == "MarkdownNote"
    for a, b in pairwise(ordered):
        assert any(a["pos"][axis] + a["size"][axis] + 30 < b["pos"][axis] for axis in (0, 1))


@pytest.mark.both_frontends
def test_the_template_browser_shows_the_demo_first_and_each_template_with_its_picture(ui):
    assert set(EXAMPLES) == {*WITH_MODEL_FILES, *WITH_THE_TOY}
    ui.hide_sidebar()
    ui.command("Comfy.BrowseTemplates")
    browser = ui.page.get_by_role("dialog")
    browser.get_by_text(FOLDER, exact=True).first.click()
    for name in EXAMPLES:
        browser.get_by_test_id(f"template-workflow-{name}").scroll_into_view_if_needed()  # pictures load lazily
        ui.until(f"document.querySelector('[data-testid=template-workflow-{name}] img')?.naturalWidth > 0")
    cards = browser.locator("[data-testid^=template-workflow-winnow]")
    names = cards.evaluate_all("cards => cards.map(card => card.dataset.testid.split('-').pop())")
    assert names == sorted(EXAMPLES) and names[0] == "winnow_demo"
    cards.first.click()
    ui.wait_for_type("WinnowDemoModel")
    browser.wait_for(state="detached")
    note = ui.page.get_by_role("heading", name="Winnow's demo")
    note.wait_for()
    assert ui.page.evaluate("app.canvas.ds.scale") >= 0.9 and 60 < note.bounding_box()["x"] < 300


@pytest.mark.parametrize("name", WITH_MODEL_FILES)
def test_a_model_template_lacks_only_the_files_that_its_note_links_to(ui, server, name):
    prompt = opened(ui, name)
    for inputs, due in zip(ui.winnow_inputs(), WITH_MODEL_FILES[name], strict=True):
        assert due.items() <= inputs.items()
    guided = [
        node["inputs"]["model"]
        for node in prompt.values()
        if node["inputs"].keys() & {"cfg", "conditioning"} and "model" in node["inputs"]
    ]
    patches = [number for number, node in prompt.items() if node["class_type"] == "WinnowAttention"]
    assert [number for number, _ in guided] == patches

    with pytest.raises(HTTPError) as refusal:
        server.request("/prompt", {"prompt": prompt})
    errors = [error for node in json.load(refusal.value)["node_errors"].values() for error in node["errors"]]
    errors = [error for error in errors if error["extra_info"]["input_name"] != "image"]  # the user's own start image
    linked = [model for node in EXAMPLES[name]["nodes"] for model in node["properties"].get("models", ())]
    assert {error["type"] for error in errors} == {"value_not_in_list"}
    assert sorted(error["extra_info"]["received_value"] for error in errors) == sorted(one["name"] for one in linked)
    (note,) = (node["widgets_values"][0] for node in EXAMPLES[name]["nodes"] if node["type"] == "MarkdownNote")
    assert all(f"**{one['directory']}**" in note and f"[{one['name']}]({one['url']})" in note for one in linked)


@pytest.mark.parametrize(
    ("name", "captures"),  # test_panels.py runs the other two as well, without saving their clips
    [pytest.param(*one, marks=[pytest.mark.exhaustive] * (one[0] != "winnow_demo")) for one in WITH_THE_TOY.items()],
)
def test_an_example_on_the_toy_model_runs_sparse(ui, server, name, captures):
    prompt = opened(ui, name)
    numbers = {node["class_type"]: number for number, node in prompt.items()}
    prompt[numbers["WinnowDemoModel"]]["inputs"].update(width=48, height=32, frames=2)
    for node in prompt.values():
        if node["class_type"] == "KSampler":
            node["inputs"].update(steps=3)
    earlier = set(server.base.glob(CAPTURES))  # one server serves both frontends
    outputs = server.run(prompt)
    assert "24 sparse calls (int8" in outputs[numbers["WinnowReport"]]["text"][0]
    assert (server.base / "output" / "video" / outputs[numbers["SaveVideo"]]["images"][0]["filename"]).is_file()
    assert len(set(server.base.glob(CAPTURES)) - earlier) == captures
