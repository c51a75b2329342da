"""Converting old workflows, and Winnow's settings."""

import json
from uuid import uuid4

import pytest
from live_server import FOLDER, NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.migration.rules.table import TABLE
from winnow_attention.migration.rules.unconverted import NO_COUNTERPART
from winnow_attention.sampling.settings import PRECISIONS, QUALITIES, NodeInputs

from .frontend import SETTLED, TOASTS
from .workflows import (
    ALIASES,
    BROKEN,
    DEFAULTS,
    MISSING,
    NODE,
    ON_OPEN,
    PRECISION,
    QUALITY,
    SPARSITY,
    WINNOW,
    demo_prompt,
)

pytestmark = NEEDS_SERVER


def fixture(name):
    return json.loads((PACK / "tests" / "fixtures" / "legacy" / f"{name}.json").read_text(encoding="utf-8"))


@pytest.fixture
def legacy(demo):
    return demo(type=MISSING, widgets_values=[0.5, "64", 0, 0, True, True, ""])


def migrate_requests(ui):
    """A list that grows with each request to migrate."""
    sent = []
    ui.page.on("request", lambda request: request.url.endswith("/winnow/migrate") and sent.append(request))
    return sent


def missing_nodes(ui):
    return ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.pendingWarnings?.missingNodeTypes ?? []")


def switch_to_tab(ui, name):
    ui.page.locator(".workflow-tab").filter(has_text=name).click()
    ui.until(f"app.extensionManager.workflow.activeWorkflow.filename === '{name}'")


CONVERT = "Winnow.ConvertAttentionNodes"
API_FILE = {  # the frontend's loader rounds a PrimitiveFloat to one decimal
    "1": {"class_type": "PrimitiveFloat", "inputs": {"value": 0.875}},
    "2": {"class_type": "UNETLoader", "inputs": {"unet_name": "model.safetensors", "weight_dtype": "default"}},
    "3": {"class_type": MISSING, "inputs": {"model": ["2", 0], "sparsity_ratio": ["1", 0]}},
    "4": {"class_type": "KSampler", "inputs": {"model": ["3", 0], "cfg": 4.5}},
}
OLD_PROMOTION = json.dumps(fixture("sage_promoted_subgraph_ui")).replace(BROKEN, "PatchSageAttentionDM")
CASES = {  # a file, the inputs due on the Winnow Attention before its sampler, and those due on the sampler
    "promoted": (fixture("promoted_ui"), {"density": 0.4, "min_tokens": 2048}, {"steps": 8, "cfg": 1}),
    "promoted_with_sampler": (
        fixture("promoted_with_sampler_ui"),
        {"density": 0.4},
        {"seed": 1, "steps": 20, "cfg": 4.5},
    ),
    "primitives": (fixture("primitives_ui"), {"density": 0.3, "min_tokens": 3000}, {"steps": 8, "cfg": 1}),
    "small_share": (fixture("small_share_api"), {"density": 0.025, "start_percent": 0.125}, {"steps": 8, "cfg": 1}),
    "api_primitive": (API_FILE, {"density": 0.125, "min_tokens": 12228}, {"cfg": 4.5}),
    "old_promotion": (json.loads(OLD_PROMOTION), {"sparsity": False, "precision": "int8"}, {}),
}
WAYS_IN = ("at_once", "after_cancel", "after_undo", "after_reload", "after_saving")
IN_CI = {("promoted_with_sampler", "after_cancel"), ("primitives", "after_undo"), ("small_share", "after_cancel")}


def marks_of(case, way):
    if (case, way) not in IN_CI:
        return [pytest.mark.exhaustive]
    return [pytest.mark.both_frontends] if case == "promoted_with_sampler" else []


def reload_with_draft(ui):
    """Waits until the frontend has stored the workflow in front, which it does some time after a change."""
    ui.until("Object.values(localStorage).some(text => text.includes(app.rootGraph.id) && text.includes('nodes'))")
    ui.reload()


def saved(ui):
    return ui.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")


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
        reload_with_draft(ui)
    if way == "after_saving":
        ui.open(saved(ui), f"{case}_saved")
    elif way != "at_once":
        ui.command(CONVERT)
    ui.answer("Confirm")
    assert_converted(ui, winnow_due, sampler_due)

    text = json.dumps(saved(ui))
    assert "winnow_migrated_from" in text and "winnow_kept_values" not in text
    others = [node for node in workflow.get("nodes", ()) if node["type"] not in TABLE and "-" not in node["type"]]
    now = {str(node["id"]): node for node in saved(ui)["nodes"]}
    for node in others:
        assert [now[str(node["id"])].get(key) for key in ("type", "widgets_values")] == [
            node["type"],
            node["widgets_values"],
        ]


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


def test_a_missing_node_that_was_rewired_is_converted_with_its_new_links(ui):
    ui.open(fixture("primitives_ui"), "rewired")
    ui.answer("Cancel")
    ui.page.evaluate("app.rootGraph.getNodeById(1).connect(0, app.rootGraph.getNodeById(8), 0) && null")
    ui.command(CONVERT)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert ui.prompt()["8"]["inputs"]["model"] == ["1", 0]


def test_values_that_are_gone_are_not_guessed(ui):
    workflow = fixture("primitives_ui")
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


def test_each_of_two_files_dropped_together_gets_its_own_offer(ui, legacy):
    other = json.loads(json.dumps(legacy).replace('[0.5, "64"', '[0.75, "64"'))  # a copy, with the same id
    ui.page.evaluate(
        """files => {
            const dataTransfer = new DataTransfer();
            const type = 'application/json';
            for (const [name, text] of files) dataTransfer.items.add(new File([text], name, {type}));
            app.canvasEl.dispatchEvent(new DragEvent('drop', {dataTransfer, bubbles: true, cancelable: true}));
        }""",
        [["one.json", json.dumps(legacy)], ["two.json", json.dumps(other)]],
    )
    for name, density in (("two", 0.25), ("one", 0.5)):
        ui.dialog.get_by_text(f"is {density}, as before").wait_for()
        ui.answer("Confirm")
        ui.wait_for_type(WINNOW)
        assert ui.page.evaluate("app.extensionManager.workflow.activeWorkflow.filename") == name
        assert ui.winnow_inputs()[0]["density"] == density
        switch_to_tab(ui, "one")


def test_opening_another_file_withdraws_the_offer_until_its_tab_is_back(ui, demo, legacy):
    ui.open(legacy, "asked")
    ui.dialog.wait_for()
    ui.open(demo(), "newcomer")
    ui.dialog.wait_for(state="detached")
    switch_to_tab(ui, "asked")
    ui.answer("Cancel")
    ui.open(legacy, "asked")  # a declined file is offered again, even into the tab that it has
    ui.answer("Cancel")


def test_many_notes_open_at_their_start(ui):
    nodes = [{"id": id, "type": MISSING, "pos": [0, 0], "widgets_values": [0.5]} for id in range(1, 21)]
    ui.open({"nodes": nodes, "links": [], "version": 0.4}, "many")
    box, first = ui.dialog.bounding_box(), ui.dialog.get_by_role("listitem").first.bounding_box()
    last = ui.dialog.get_by_role("listitem").last.bounding_box()
    assert 0 < box["y"] < first["y"] < box["y"] + box["height"] < last["y"]
    ui.page.keyboard.press("Escape")
    ui.dialog.wait_for(state="detached")
    ui.clear_toasts()


def test_the_browser_asks_the_server_about_every_id_that_it_knows(ui):
    script = """async ([folder, ids]) => {
        const { mayBeAttention } = await import(`/extensions/${folder}/conversion/saved_workflow.js`);
        return ids.filter(id => !mayBeAttention(id));
    }"""
    assert ui.page.evaluate(script, [FOLDER, [*TABLE, *NO_COUNTERPART, "KSampler"]]) == ["KSampler"]


def test_a_legacy_workflow_is_offered_converted_and_run(ui, legacy, server):
    ui.open(legacy)
    assert MISSING in ui.dialog.get_by_role("listitem").first.inner_text()
    assert missing_nodes(ui)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert missing_nodes(ui) == []

    ui.show_sidebar()
    assert MISSING in ui.sidebar.get_by_role("region", name="Other attention nodes").inner_text()
    prompt, prompt_id = ui.queue()
    assert (prompt["2"]["inputs"]["method"], prompt["2"]["inputs"]["density"]) == ("sla", 0.5)
    assert server.wait_for(f"/history/{prompt_id}")[prompt_id]["status"]["status_str"] == "success"


def test_always_converts_without_asking_and_never_sends_no_request(ui, legacy):
    ui.set({ON_OPEN: "always"})
    ui.open(legacy)
    ui.wait_for_type(WINNOW)
    assert missing_nodes(ui) == []
    assert MISSING in ui.toast("Winnow converted 1 attention node").inner_text()

    ui.set({ON_OPEN: "never"})
    sent = migrate_requests(ui)
    ui.open(legacy)
    assert missing_nodes(ui)
    assert sent == []


@pytest.mark.exhaustive
def test_an_undone_conversion_stays_undone_and_settings_survive_a_reload(ui, legacy):
    ui.open(legacy, "undone")
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    chosen = {ON_OPEN: "always", ALIASES: f"Fork = {MISSING}", SPARSITY: False, PRECISION: "fp8", QUALITY: "high"}
    ui.set(chosen)

    sent = migrate_requests(ui)
    for command, kind in (("Undo", MISSING), ("Redo", WINNOW), ("Undo", MISSING)):
        ui.command(f"Comfy.{command}")
        ui.wait_for_type(kind)
    ui.command("Comfy.NewBlankWorkflow")
    ui.until("app.extensionManager.workflow.activeWorkflow.filename !== 'undone'")
    switch_to_tab(ui, "undone")
    ui.wait_for_type(MISSING)
    reload_with_draft(ui)
    ui.wait_for_type(MISSING)
    assert sent == []
    assert ui.page.evaluate("ids => ids.map(id => app.extensionManager.setting.get(id))", [*chosen]) == [
        *chosen.values()
    ]


def test_an_installed_node_without_its_kernels_is_offered_even_under_always(ui):
    ui.set({ON_OPEN: "always"})
    ui.open(fixture("sage_promoted_subgraph_ui"))
    assert f"{BROKEN} cannot run here: it needs sageattention" in ui.dialog.inner_text()
    assert ui.winnow_inputs() == []
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert [(inputs["sparsity"], inputs["precision"]) for inputs in ui.winnow_inputs()] == [(False, "int8")]


def test_the_menus_command_converts_an_installed_node_and_one_undo_restores_it(ui, demo):
    ui.open(demo(type=BROKEN, widgets_values=["auto", False]))
    ui.answer("Cancel")
    ui.page.locator(".comfy-menu-button-wrapper").click()
    ui.page.get_by_role("menuitem", name="Edit", exact=True).hover()
    ui.page.get_by_role("menuitem", name="Convert Attention Nodes to Winnow").click()
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    ui.page.mouse.click(1000, 600)  # at which the frontend looks for edits
    ui.page.keyboard.press("Control+z")
    ui.wait_for_type(BROKEN)


@pytest.mark.parametrize("way", ["ui", pytest.param("api", marks=pytest.mark.exhaustive)])
def test_an_alias_with_an_ampersand_converts_a_fork(ui, demo, way):
    prompt = demo_prompt()
    prompt["2"] = {"class_type": "Fork & Co", "inputs": {"model": ["1", 0], "sparsity_ratio": 0.75}}
    ui.set({ALIASES: f"Fork & Co = {MISSING}"})
    ui.open(prompt if way == "api" else demo(type="Fork & Co", widgets_values=[0.75]))
    ui.answer("Cancel")
    assert missing_nodes(ui)
    ui.command(CONVERT)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert [(inputs["model"], inputs["density"]) for inputs in ui.winnow_inputs()] == [(["1", 0], 0.25)]


def test_a_slow_server_does_not_block_opening_and_a_failing_one_is_reported_for_old_nodes_only(ui, demo, legacy):
    ui.set({ON_OPEN: "always"})
    held = []
    ui.page.route("**/winnow/migrate", lambda route: held.append(route), times=1)
    ui.open(legacy)
    assert missing_nodes(ui)
    ui.page.evaluate("app.rootGraph.getNodeById(1).title = 'edited meanwhile'")
    held.pop().continue_()
    ui.wait_for_type(WINNOW)
    assert ui.prompt()["1"]["_meta"]["title"] == "edited meanwhile"

    ui.page.route("**/winnow/migrate", lambda route: route.abort())
    sent = migrate_requests(ui)
    ui.open(demo(type="SomeOtherPacksNode"))
    ui.open(legacy | {"id": str(uuid4())})
    ui.toast("Winnow could not convert this workflow").wait_for()
    ui.wait_for_type(MISSING)
    assert len(sent) == 1
    ui.errors = [error for error in ui.errors if "net::ERR_FAILED" not in error]


def test_an_api_file_keeps_three_decimals(ui):
    due = {"density": 0.025, "error_limit": 0.125, "start_percent": 0.125, "end_percent": 0.875}
    ui.open({"1": {"class_type": WINNOW, "inputs": due}})
    assert due.items() <= ui.winnow_inputs()[0].items()


def test_preferences_reach_new_nodes_only(ui, demo):
    ui.set({SPARSITY: False, PRECISION: "fp8", QUALITY: "draft"})
    prompt = {"40": {"class_type": WINNOW, "inputs": {"sparsity": True}}}
    for saved in (prompt, demo(widgets_values=[True])):
        ui.open(saved)
        assert [(one["precision"], one["quality"]) for one in ui.winnow_inputs()] == [("auto", "balanced")]

    ui.page.evaluate(f"""() => {{
        const copy = {NODE}.clone();
        copy.id = 50;
        app.rootGraph.add(copy);
        app.canvas.copyToClipboard([{NODE}]);
        app.canvas.pasteFromClipboard();
        app.rootGraph.add(LiteGraph.createNode("{WINNOW}"));
    }}""")
    found = [(one["sparsity"], one["precision"], one["quality"]) for one in ui.winnow_inputs()]
    assert found == [(True, "auto", "balanced")] * 3 + [(False, "fp8", "draft")]


def test_the_settings_panel_offers_the_nodes_choices_and_reports_bad_aliases_as_text(ui):
    known = ui.page.evaluate("app.extensions.find(({name}) => name === 'Winnow').settings")
    known = {entry["id"]: entry for entry in known}
    assert {name: entry["defaultValue"] for name, entry in known.items()} == DEFAULTS
    assert [DEFAULTS[name] for name in (SPARSITY, PRECISION, QUALITY)] == [
        NodeInputs.sparsity,
        NodeInputs.precision,
        NodeInputs.quality,
    ]
    assert (known[PRECISION]["options"], known[QUALITY]["options"]) == ([*PRECISIONS], [*QUALITIES])

    ui.command("Comfy.ShowSettingsDialog")
    panel = ui.page.get_by_role("dialog")
    panel.get_by_text("Winnow", exact=True).click()
    field = panel.locator(f"input[id='{ALIASES}']")
    field.fill("Fork = <b>Nothing</b>")
    assert "<b>Nothing</b>" in ui.toast("Winnow ignores your aliases").inner_text()
    ui.command(CONVERT)
    ui.toast("Winnow found nothing to convert").wait_for()
    assert ui.page.locator(TOASTS).filter(has_text="Winnow ignores your aliases").count() == 1
    field.fill(f"Fork = {MISSING}")
    ui.toast("Winnow ignores your aliases").wait_for(state="detached")
    ui.page.keyboard.press("Escape")
    panel.wait_for(state="detached")
    ui.errors = [error for error in ui.errors if "status of 400" not in error]  # the browser logs every refusal
