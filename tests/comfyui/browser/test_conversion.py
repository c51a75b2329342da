"""Converting in the browser gives the values that the file held."""

import json
from uuid import uuid4

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.migration.formats.placement import SIZE
from winnow_attention.migration.rules.table import TABLE

from .frontend import SETTLED
from .workflows import (
    ALIASES,
    BROKEN,
    CONVERT,
    MISSING,
    ON_OPEN,
    WINNOW,
    demo_prompt,
    legacy_file,
)

pytestmark = NEEDS_SERVER


API_FILE = {  # the frontend's loader rounds a PrimitiveFloat to one decimal
    "1": {"class_type": "PrimitiveFloat", "inputs": {"value": 0.875}},
    "2": {"class_type": "UNETLoader", "inputs": {"unet_name": "model.safetensors", "weight_dtype": "default"}},
    "3": {"class_type": MISSING, "inputs": {"model": ["2", 0], "sparsity_ratio": ["1", 0]}},
    "4": {"class_type": "KSampler", "inputs": {"model": ["3", 0], "cfg": 4.5}},
}
OLD_PROMOTION = json.dumps(legacy_file("sage_promoted_subgraph_ui")).replace(BROKEN, "PatchSageAttentionDM")

SAGE_OFF = json.dumps(legacy_file("proxy_widgets_sage_off_ui")).replace(BROKEN, "PatchSageAttentionDM")
SAGE_ON = json.dumps(legacy_file("proxy_widgets_sage_off_ui")).replace('"disabled"', '"auto"')


def with_proxy_values(text, values):
    workflow = json.loads(text)
    next(node for node in workflow["nodes"] if "proxyWidgets" in node["properties"])["widgets_values"] = values
    return workflow


def with_a_proxied_primitive():
    workflow = in_the_old_style([["20", "value"]], [0.6], linked=False)
    (subgraph,) = workflow["definitions"]["subgraphs"]
    output = {"name": "FLOAT", "type": "FLOAT", "widget": {"name": "sparsity_ratio"}, "links": [21]}
    primitive = {"id": 20, "type": "PrimitiveNode", "pos": [0, 500], "outputs": [output], "widgets_values": [0.875]}
    subgraph["nodes"][0]["inputs"][1]["link"] = 21
    subgraph["nodes"].append(primitive)
    ends = {"origin_id": 20, "origin_slot": 0, "target_id": 8, "target_slot": 1}
    subgraph["links"].append({"id": 21, "type": "FLOAT", **ends})
    return workflow


def in_the_old_style(proxies, values, linked):
    """`promoted_ui` as older frontends saved it, with proxyWidgets. Its node 8 holds 0.875."""
    workflow = legacy_file("promoted_ui")
    (subgraph,), instance = workflow["definitions"]["subgraphs"], workflow["nodes"][-1]
    instance.update(properties={"proxyWidgets": proxies}, widgets_values=values)
    if not linked:
        del subgraph["inputs"][1:], subgraph["links"][2:], instance["inputs"][1:]
        for socket in subgraph["nodes"][0]["inputs"][1:]:
            socket["link"] = None
    return workflow


VIEWS = [["8", "min_seq_len"], ["8", "sparsity_ratio"]]
CASES = {  # a file, the inputs due on the Winnow Attention before its sampler, and those due on the sampler
    "promoted": (legacy_file("promoted_ui"), {"density": 0.4, "min_tokens": 2048}, {"steps": 8, "cfg": 1}),
    "promoted_with_sampler": (
        legacy_file("promoted_with_sampler_ui"),
        {"density": 0.4},
        {"seed": 1, "steps": 20, "cfg": 4.5},
    ),
    "primitives": (legacy_file("primitives_ui"), {"density": 0.3, "min_tokens": 3000}, {"steps": 8, "cfg": 1}),
    "small_share": (legacy_file("small_share_api"), {"density": 0.025, "start_percent": 0.125}, {"steps": 8, "cfg": 1}),
    "api_primitive": (API_FILE, {"density": 0.125, "min_tokens": 12228}, {"cfg": 4.5}),
    "old_views": (in_the_old_style(VIEWS, [2048, 0.6], False), {"density": 0.4, "min_tokens": 2048}, {}),
    "old_linked_views": (in_the_old_style(VIEWS, [2048, 0.6], True), {"density": 0.4, "min_tokens": 2048}, {}),
    "old_inputs_unset": (in_the_old_style([["-1", "sparsity_ratio"]], [], True), {"density": 0.125}, {}),
    "proxies": (legacy_file("proxy_widgets_sla_ui"), {"density": 0.15}, {"seed": 1, "steps": 8}),
    "proxies_switched_off": (json.loads(SAGE_OFF), {"sparsity": False, "precision": "16-bit"}, {"steps": 8}),
    "null_proxies": (
        with_proxy_values(SAGE_OFF, [None, 5, None, None]),
        {"precision": "16-bit"},
        {"seed": 5, "steps": 8},
    ),
    "null_proxies_installed": (with_proxy_values(SAGE_ON, [None] * 4), {"precision": "auto"}, {"steps": 8}),
    "proxied_primitive": (with_a_proxied_primitive(), {"density": 0.4}, {}),
    "old_promotion": (json.loads(OLD_PROMOTION), {"sparsity": False, "precision": "auto"}, {}),
}
OUTGROWN = f"""app.rootGraph.findNodesByType("{WINNOW}").map(node => [...node.computeSize()])
    .filter(([width, height]) => width > {SIZE[0]} || height > {SIZE[1]})"""
WAYS_IN = ("at_once", "after_cancel", "after_undo", "after_reload", "after_saving")
IN_CI = {("primitives", "after_undo"), ("small_share", "after_cancel")}
ON_BOTH = {("promoted_with_sampler", "after_cancel"), ("proxies", "at_once"), ("proxies_switched_off", "at_once")}


def marks_of(case, way):
    if (case, way) in ON_BOTH:
        return [pytest.mark.both_frontends]
    return [] if (case, way) in IN_CI else [pytest.mark.exhaustive]


def assert_converted(ui, winnow_due, sampler_due):
    ui.wait_for_type(WINNOW)
    prompt = ui.prompt()
    (sampler,) = (node["inputs"] for node in prompt.values() if node["class_type"] == "KSampler")
    winnow = prompt[sampler["model"][0]]
    assert winnow["class_type"] == WINNOW and "model" in winnow["inputs"]
    assert winnow["_meta"]["title"] == "Winnow Attention"
    assert {name: winnow["inputs"][name] for name in winnow_due} == winnow_due
    assert {name: sampler[name] for name in sampler_due} == sampler_due


@pytest.mark.parametrize(
    ("case", "way"), [pytest.param(case, way, marks=marks_of(case, way)) for case in CASES for way in WAYS_IN]
)
def test_a_workflow_converts_to_the_files_values_by_every_way_in(ui, case, way):
    workflow, winnow_due, sampler_due = CASES[case]
    ui.open(workflow | ({"id": str(uuid4())} if "nodes" in workflow else {}), f"{case}_{way}")
    if way == "after_undo":
        ui.answer("Confirm")
        ui.wait_for_type(WINNOW)
        ui.command("Comfy.Undo")
        ui.until(f"({SETTLED})() && !JSON.stringify(app.rootGraph.serialize()).includes('\"{WINNOW}\"')")
    elif way != "at_once":
        ui.answer("Cancel")
    if way == "after_reload":
        ui.reload()
    if way == "after_saving":
        ui.open(ui.saved(), f"{case}_saved")
    elif way != "at_once":
        ui.command(CONVERT)
    ui.answer("Confirm")
    assert_converted(ui, winnow_due, sampler_due)

    assert ui.page.evaluate(OUTGROWN) == []  # or the room that was made for the node would not hold it
    text = json.dumps(ui.saved())
    assert "winnow_migrated_from" in text and "winnow_kept_values" not in text
    others = [node for node in workflow.get("nodes", ()) if node["type"] not in TABLE and "-" not in node["type"]]
    now = {str(node["id"]): node for node in ui.saved()["nodes"]}
    for node in others:
        assert [now[str(node["id"])].get(key) for key in ("type", "widgets_values")] == [
            node["type"],
            node["widgets_values"],
        ]


@pytest.mark.both_frontends
def test_a_missing_node_that_is_unpacked_keeps_the_value_that_its_subgraph_node_gave_it(ui):
    ui.open(legacy_file("promoted_ui"), "unpacked")
    ui.answer("Cancel")
    ui.page.evaluate("app.canvas.select(app.rootGraph.getNodeById(9))")
    ui.command("Comfy.Graph.UnpackSubgraph")
    ui.until("!app.rootGraph.getNodeById(9)")
    ui.command(CONVERT)
    ui.answer("Confirm")
    assert_converted(ui, {"density": 0.4, "min_tokens": 2048}, {})


@pytest.mark.both_frontends
def test_a_subgraph_that_is_on_in_one_use_and_off_in_another_stays_so(ui):
    ui.open(legacy_file("two_uses_ui"), "two_uses")
    assert "In some uses of its subgraph, it was switched off" in ui.dialog.inner_text()
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    prompt = ui.prompt()
    found = [prompt[f"{use}:2"]["inputs"] | prompt[f"{use}:3"]["inputs"] for use in (7, 8)]
    assert [[inputs[name] for name in ("sparsity", "precision", "steps", "cfg")] for inputs in found] == [
        [False, "16-bit", 20, 4.5],
        [True, "auto", 10, 3],
    ]


@pytest.mark.both_frontends
def test_an_alias_that_is_given_after_opening_an_api_file_converts_it_with_its_links(ui):
    ui.open(legacy_file("fork_api"), "fork")
    ui.set({ALIASES: "H3Turbo = H3SparseAttentionAdvanced"})
    ui.command(CONVERT)
    ui.answer("Confirm")
    assert_converted(ui, {"density": 0.25, "dense_steps": "0-2, -1"}, {"steps": 8})


def node_of(answer, node_id):
    return next(node for node in answer["workflow"]["nodes"] if node["id"] == node_id)


FAULTS = {  # what goes wrong with a conversion of the demo, by the words that it must get
    "get 0.9 for density, where it should get 0.5": lambda answer: node_of(answer, 2)["widgets_values"].insert(4, 0.9),
    "get 77 for seed": lambda answer: node_of(answer, 3).update(widgets_values=[77], widgets_values_named={"seed": 77}),
    "would no longer run": lambda answer: node_of(answer, 2).update(mode=4),
    "nothing for model, where it should get output 1 of node 1": lambda answer: disconnect(answer, 2),
}


def disconnect(answer, node_id):
    answer["workflow"]["links"] = [link for link in answer["workflow"]["links"] if link[3] != node_id]
    node_of(answer, node_id)["inputs"][0]["link"] = None


@pytest.mark.parametrize(
    "words",
    [
        pytest.param(words, marks=pytest.mark.exhaustive if n else pytest.mark.both_frontends)
        for n, words in enumerate(FAULTS)
    ],
)
def test_a_conversion_that_would_queue_another_prompt_is_undone_with_the_reason(ui, legacy, words):
    def spoil(route):
        answer = route.fetch().json()
        FAULTS[words](answer)
        route.fulfill(json=answer)

    ui.page.route("**/winnow/migrate", spoil)
    ui.open(legacy, "spoiled")
    before = ui.prompt()
    ui.answer("Confirm")
    assert words in ui.toast("the conversion was undone").inner_text()
    assert ui.prompt() == before and ui.missing_nodes()
    assert ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.redoQueue") == []


@pytest.mark.exhaustive
def test_the_check_neither_rolls_the_dice_of_a_dynamic_prompt_nor_disables_them(ui):
    workflow, choices = legacy_file("promoted_ui"), "{a|b}" * 40
    next(node for node in workflow["nodes"] if node["type"] == "CLIPTextEncode")["widgets_values"] = [choices]
    ui.set({ON_OPEN: "always"})
    ui.open(workflow, "dynamic")
    ui.toast("Winnow converted 1 attention node").wait_for()
    assert len(ui.prompt()["4"]["inputs"]["text"]) == 40


@pytest.mark.exhaustive
def test_an_edit_of_a_promoted_widget_that_an_older_frontend_saved_survives(ui):
    ui.open(in_the_old_style([["-1", "sparsity_ratio"], ["-1", "min_seq_len"]], [0.6, 2048], True), "edited_input")
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    ui.page.evaluate(
        "app.rootGraph.getNodeById(9).widgets.find(widget => widget.name === 'sparsity_ratio').value = 0.3"
    )
    ui.open(ui.saved(), "edited_input")
    assert_converted(ui, {"density": 0.3, "min_tokens": 2048}, {})


def test_edits_made_before_confirming_survive_and_promoted_widgets_show_in_nodes_2(ui):
    workflow, winnow_due, sampler_due = CASES["promoted_with_sampler"]
    ui.open(workflow, "edited")
    ui.dialog.wait_for()
    instance = "app.rootGraph.nodes.find(node => node.isSubgraphNode())"
    ui.page.evaluate(f"{instance}.widgets.find(widget => widget.name === 'steps').value = 33")
    ui.answer("Confirm")
    assert_converted(ui, winnow_due, sampler_due | {"steps": 33})

    ui.set({"Comfy.VueNodes.Enabled": True})
    ui.page.locator(f"[data-node-id='{ui.page.evaluate(f'{instance}.id')}']").get_by_text("density").wait_for()
    ui.set({"Comfy.VueNodes.Enabled": False})


@pytest.mark.exhaustive
def test_a_missing_node_that_was_rewired_is_converted_with_its_new_links(ui):
    ui.open(legacy_file("primitives_ui"), "rewired")
    ui.answer("Cancel")
    ui.page.evaluate("app.rootGraph.getNodeById(1).connect(0, app.rootGraph.getNodeById(8), 0) && null")
    ui.command(CONVERT)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert ui.prompt()["8"]["inputs"]["model"] == ["1", 0]


@pytest.mark.both_frontends
def test_a_list_and_named_values_that_disagree_are_read_as_this_frontend_reads_them(ui, demo):
    workflow = demo(type=MISSING, widgets_values=[0.5], widgets_values_named={"sparsity_ratio": 0.75})
    (sampler,) = (node for node in workflow["nodes"] if node["type"] == "KSampler")
    sampler |= {"widgets_values": [1], "widgets_values_named": {"seed": 2}}
    ui.open(workflow)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert (ui.prompt()["3"]["inputs"]["seed"], ui.winnow_inputs()[0]["density"]) in ((1, 0.5), (2, 0.25))


@pytest.mark.exhaustive
def test_a_frontend_without_the_undo_history_that_we_know_still_converts(ui, legacy):
    ui.open(legacy)
    ui.dialog.wait_for()
    ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.redo = undefined")
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert ui.winnow_inputs()[0]["density"] == 0.5


def test_values_that_are_gone_are_not_guessed(ui):
    workflow = legacy_file("primitives_ui")
    workflow["nodes"] = [node | {"widgets_values": []} if node["id"] == 51 else node for node in workflow["nodes"]]
    ui.open(workflow, "lost")
    assert "Reopen the original file" in ui.dialog.inner_text()
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    ui.command(CONVERT)
    assert "Reopen the original file" in ui.toast("Winnow could not convert 1 attention node").inner_text()
    ui.show_sidebar()
    notes = ui.sidebar.get_by_role("region", name="Other attention nodes").get_by_role("listitem").all_inner_texts()
    assert [BROKEN in note for note in notes] == [True, False]  # the first command's note is still there


@pytest.mark.parametrize("way", ["ui", pytest.param("api", marks=pytest.mark.exhaustive)])
def test_an_alias_with_an_ampersand_converts_a_fork(ui, demo, way):
    prompt = demo_prompt()
    prompt["2"] = {"class_type": "Fork & Co", "inputs": {"model": ["1", 0], "sparsity_ratio": 0.75}}
    ui.set({ALIASES: f"Fork & Co = {MISSING}"})
    ui.open(prompt if way == "api" else demo(type="Fork & Co", widgets_values=[0.75]))
    ui.answer("Cancel")
    assert ui.missing_nodes()
    ui.command(CONVERT)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert [(inputs["model"], inputs["density"]) for inputs in ui.winnow_inputs()] == [(["1", 0], 0.25)]


def test_an_api_file_keeps_three_decimals(ui):
    due = {"density": 0.025, "error_limit": 0.125, "start_percent": 0.125, "end_percent": 0.875}
    ui.open({"1": {"class_type": WINNOW, "inputs": due}})
    assert due.items() <= ui.winnow_inputs()[0].items()
