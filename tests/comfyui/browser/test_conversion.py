"""Converting old workflows, and Winnow's settings."""

import json
from uuid import uuid4

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.sampling.settings import PRECISIONS, QUALITIES, NodeInputs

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


def test_always_converts_before_the_graph_is_built_and_never_does_not_ask_the_server(ui, legacy):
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
    ui.until("Object.values(localStorage).some(text => text.includes('H3SLAAttention'))")  # the draft
    ui.reload()
    ui.wait_for_type(MISSING)
    assert sent == []
    assert ui.page.evaluate("ids => ids.map(id => app.extensionManager.setting.get(id))", [*chosen]) == [
        *chosen.values()
    ]


def test_a_file_that_was_converted_is_offered_again_when_it_is_opened_again(ui, legacy):
    for name, answer in (("first", "Confirm"), ("second", "Cancel")):
        ui.open(legacy, name)
        ui.answer(answer)
        ui.wait_for_type(WINNOW if answer == "Confirm" else MISSING)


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


def test_an_api_file_is_converted_before_its_unknown_node_is_dropped(ui):
    prompt = demo_prompt()
    prompt["2"] = {"class_type": "Fork", "inputs": {"model": ["1", 0], "sparsity_ratio": 0.75}}
    ui.set({ALIASES: f"Fork = {MISSING}"})
    ui.open(prompt)
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert [(inputs["model"], inputs["density"]) for inputs in ui.winnow_inputs()] == [(["1", 0], 0.25)]


def test_a_server_that_hangs_or_fails_neither_blocks_opening_nor_empties_the_previous_tab(ui, demo, legacy):
    ui.set({ON_OPEN: "never"})
    ui.open(demo(), "previous")
    previous = ui.page.evaluate_handle("app.extensionManager.workflow.activeWorkflow")
    ui.set({ON_OPEN: "always"})
    held = []

    def click_meanwhile(route):
        held.append(route)
        ui.page.mouse.click(1000, 600)

    ui.page.route("**/winnow/migrate", click_meanwhile, times=1)
    ui.open(legacy)
    assert missing_nodes(ui)
    assert previous.evaluate("workflow => workflow.activeState.nodes.length") == 4
    held.pop().continue_()
    ui.wait_for_type(WINNOW)

    ui.page.route("**/winnow/migrate", lambda route: route.abort())
    ui.open(legacy | {"id": str(uuid4())})
    ui.toast("Winnow could not convert this workflow").wait_for()
    ui.wait_for_type(MISSING)
    ui.errors = [error for error in ui.errors if "net::ERR_FAILED" not in error]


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
    field.fill(f"Fork = {MISSING}")
    ui.toast("Winnow ignores your aliases").wait_for(state="detached")
    ui.page.keyboard.press("Escape")
    panel.wait_for(state="detached")
    ui.errors = [error for error in ui.errors if "status of 400" not in error]  # the browser logs every refusal
