"""When the offer to convert appears, and which workflow it acts on."""

import json
from uuid import uuid4

import pytest
from live_server import FOLDER, NEEDS_SERVER

from winnow_attention.migration.rules.table import TABLE
from winnow_attention.migration.rules.unconverted import NO_COUNTERPART

from .workflows import (
    ALIASES,
    BROKEN,
    CONVERT,
    MISSING,
    ON_OPEN,
    PRECISION,
    QUALITY,
    SPARSITY,
    WINNOW,
    demo_prompt,
    legacy_file,
)

pytestmark = NEEDS_SERVER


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
        ui.switch_to_tab("one")


def test_opening_another_file_withdraws_the_offer_until_its_tab_is_back(ui, demo, legacy):
    ui.open(legacy, "asked")
    ui.dialog.wait_for()
    ui.open(demo(), "newcomer")
    ui.dialog.wait_for(state="detached")
    ui.switch_to_tab("asked")
    ui.answer("Cancel")
    ui.open(legacy, "asked")  # a declined file is offered again, even into the tab that it has
    ui.answer("Cancel")


@pytest.mark.exhaustive
def test_a_declined_workflow_is_offered_again_when_it_is_reopened_from_the_workflows_sidebar(ui, legacy, server):
    server.request("/userdata/workflows%2Fstored.json", legacy)
    ui.page.evaluate("app.extensionManager.workflow.syncWorkflows()")
    ui.command("Workspace.ToggleSidebarTab.workflows")
    for _ in range(2):
        ui.page.get_by_role("treeitem").filter(has_text="stored").last.click()
        ui.answer("Cancel")
        ui.command("Workspace.CloseWorkflow")
        ui.until("app.extensionManager.workflow.openWorkflows.every(tab => tab.filename !== 'stored')")
    ui.command("Workspace.ToggleSidebarTab.workflows")


@pytest.mark.exhaustive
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
    assert ui.missing_nodes()
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert ui.missing_nodes() == []

    ui.show_sidebar()
    assert MISSING in ui.sidebar.get_by_role("region", name="Other attention nodes").inner_text()
    prompt, prompt_id = ui.queue()
    assert (prompt["2"]["inputs"]["method"], prompt["2"]["inputs"]["density"]) == ("sla", 0.5)
    assert server.wait_for(f"/history/{prompt_id}")[prompt_id]["status"]["status_str"] == "success"


@pytest.mark.both_frontends
def test_an_api_file_with_the_same_nodes_as_the_workflow_in_front_is_not_taken_for_it(ui, legacy):
    notes = ui.sidebar.get_by_text("Notes on converting this workflow")
    ui.show_sidebar()
    ui.open(legacy, "converted")
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    notes.wait_for()
    ui.open(demo_prompt(), "unconverted")
    notes.wait_for(state="detached")

    old = demo_prompt()
    old["2"] = {"class_type": MISSING, "inputs": {"model": ["1", 0], "sparsity_ratio": 0.75}}
    for _ in range(2):  # the second time, into the tab that it has
        ui.open(old, "declined")
        ui.answer("Cancel")
        assert ui.missing_nodes()


def test_always_converts_without_asking_and_never_sends_no_request(ui, legacy):
    ui.set({ON_OPEN: "always"})
    ui.open(legacy)
    ui.wait_for_type(WINNOW)
    assert ui.missing_nodes() == []
    assert MISSING in ui.toast("Winnow converted 1 attention node").inner_text()

    ui.set({ON_OPEN: "never"})
    sent = ui.migrate_requests()
    ui.open(legacy)
    assert ui.missing_nodes()
    assert sent == []


@pytest.mark.exhaustive
def test_an_undone_conversion_stays_undone_and_settings_survive_a_reload(ui, legacy):
    ui.open(legacy, "undone")
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    chosen = {ON_OPEN: "always", ALIASES: f"Fork = {MISSING}", SPARSITY: False, PRECISION: "fp8", QUALITY: "high"}
    ui.set(chosen)

    sent = ui.migrate_requests()
    for command, kind in (("Undo", MISSING), ("Redo", WINNOW), ("Undo", MISSING)):
        ui.command(f"Comfy.{command}")
        ui.wait_for_type(kind)
    ui.command("Comfy.NewBlankWorkflow")
    ui.until("app.extensionManager.workflow.activeWorkflow.filename !== 'undone'")
    ui.switch_to_tab("undone")
    ui.wait_for_type(MISSING)
    ui.reload()
    ui.wait_for_type(MISSING)
    assert sent == []
    assert ui.page.evaluate("ids => ids.map(id => app.extensionManager.setting.get(id))", [*chosen]) == [
        *chosen.values()
    ]


@pytest.mark.exhaustive
@pytest.mark.parametrize(("kind", "choice"), [("ui", "Cancel"), ("ui", "Undo"), ("api", "Cancel"), ("api", "Undo")])
def test_a_workflow_with_no_id_remembers_the_choice_across_a_reload(ui, legacy, kind, choice):
    del legacy["id"]
    ui.open(legacy if kind == "ui" else legacy_file("small_share_api"), f"{kind}_{choice}")
    ui.answer("Cancel" if choice == "Cancel" else "Confirm")
    if choice == "Undo":
        ui.wait_for_type(WINNOW)
        ui.until_stored()  # frontend 1.62 misses an Undo that comes sooner
        ui.command("Comfy.Undo")
    old_type = MISSING if kind == "ui" else "SolAttnMiniMax"
    ui.wait_for_type(old_type)
    sent = ui.migrate_requests()
    for _ in range(2):
        ui.reload()
        ui.wait_for_type(old_type)
    assert sent == []


def test_a_mistake_in_the_aliases_is_shown_at_each_conversion_and_the_wrong_case_gets_a_hint(ui, demo):
    ui.set({ALIASES: "Turbo = H3SLAAttentoin"})
    ui.toast("Winnow ignores your aliases").wait_for()
    for _ in range(2):
        ui.clear_toasts()
        ui.toast("Winnow ignores your aliases").wait_for(state="detached")
        ui.open(demo(type="Turbo", widgets_values=[0.75]))
        assert f"Did you mean {MISSING}?" in ui.toast("Winnow ignores your aliases").inner_text()
    ui.errors = [error for error in ui.errors if "400" not in error]
    ui.set({ALIASES: f"turbo = {MISSING}"})
    ui.open(demo(type="Turbo", widgets_values=[0.75]))
    assert f"add the alias 'Turbo = {MISSING}'" in ui.toast("Winnow could not convert 1").inner_text()


def test_a_server_that_hangs_gets_a_plain_message(ui, legacy):
    ui.set({ON_OPEN: "never"})
    ui.open(legacy)
    held = []
    ui.page.route("**/winnow/migrate", lambda route: held.append(route), times=1)
    ui.page.evaluate("""() => {  // the next minute passes at once
        const wait = window.setTimeout;
        window.setTimeout = (work, ms) => wait(work, ms === 60000 ? ((window.setTimeout = wait), 100) : ms);
    }""")
    ui.command(CONVERT)
    assert "did not answer within 60 seconds" in ui.toast("Winnow could not convert this workflow").inner_text()


def test_an_installed_node_without_its_kernels_is_offered_even_under_always(ui):
    ui.set({ON_OPEN: "always"})
    ui.open(legacy_file("sage_promoted_subgraph_ui"))
    assert f"{BROKEN} cannot run here: it needs sageattention" in ui.dialog.inner_text()
    assert ui.winnow_inputs() == []
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    assert [(inputs["sparsity"], inputs["precision"]) for inputs in ui.winnow_inputs()] == [(False, "auto")]


def test_the_menus_command_converts_an_installed_node_and_one_undo_restores_it(ui, demo):
    ui.open(demo(type=BROKEN, widgets_values=["auto", False]))
    ui.answer("Cancel")
    ui.page.locator(".comfy-menu-button-wrapper, [data-testid=comfy-menu-button]").click()
    ui.page.get_by_role("menuitem", name="Edit", exact=True).hover()
    ui.page.get_by_role("menuitem", name="Convert Attention Nodes to Winnow").click()
    ui.answer("Confirm")
    ui.wait_for_type(WINNOW)
    ui.page.mouse.click(1000, 600)  # at which the frontend looks for edits
    ui.page.keyboard.press("Control+z")
    ui.wait_for_type(BROKEN)


def test_a_slow_server_does_not_block_opening_and_a_failing_one_is_reported_for_old_nodes_only(ui, demo, legacy):
    ui.set({ON_OPEN: "always"})
    held = []
    ui.page.route("**/winnow/migrate", lambda route: held.append(route), times=1)
    ui.open(legacy)
    assert ui.missing_nodes()
    ui.page.evaluate("app.rootGraph.getNodeById(1).title = 'edited meanwhile'")
    held.pop().continue_()
    ui.wait_for_type(WINNOW)
    assert ui.prompt()["1"]["_meta"]["title"] == "edited meanwhile"

    ui.page.route("**/winnow/migrate", lambda route: route.abort())
    sent = ui.migrate_requests()
    ui.open(demo(type="SomeOtherPacksNode"))
    ui.open(legacy | {"id": str(uuid4())})
    assert "server cannot be reached" in ui.toast("Winnow could not convert this workflow").inner_text()
    ui.wait_for_type(MISSING)
    assert len(sent) == 1
    ui.errors = [error for error in ui.errors if "net::ERR_FAILED" not in error]
