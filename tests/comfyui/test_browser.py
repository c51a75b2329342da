"""The scripts in web/, in a real browser against a real server. The tests share one page, as loading it is slow."""

import json
from copy import deepcopy
from uuid import uuid4

import pytest
from frontend import running_frontend
from live_server import NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.patches.settings import PRECISIONS, QUALITIES, Inputs

pytestmark = NEEDS_SERVER

ON_OPEN, ALIASES = "Winnow.Migration.OnOpen", "Winnow.Migration.Aliases"
SPARSITY, PRECISION, QUALITY = (f"Winnow.NewNodes.{name}" for name in ("Sparsity", "Precision", "Quality"))
DEFAULTS = {ON_OPEN: "ask", ALIASES: "", SPARSITY: True, PRECISION: "auto", QUALITY: "balanced"}
MISSING, BROKEN, WINNOW = "H3SLAAttention", "PathchSageAttentionKJ", "WinnowAttention"
MARKUP = "<img src=x onerror=console.error('winnow')>"
NODE = f"app.rootGraph.findNodesByType('{WINNOW}')[0]"


def fixture(name):
    return json.loads((PACK / "tests" / "fixtures" / "legacy" / f"{name}.json").read_text(encoding="utf-8"))


def demo_prompt():
    prompt = json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))
    prompt["model"]["inputs"].update(width=32, height=32, frames=2)
    prompt["sampler"]["inputs"].update(steps=2)
    del prompt["decode"], prompt["save"]
    ids = {name: str(number) for number, name in enumerate(prompt, 1)}
    for node in prompt.values():
        node["inputs"] |= {name: [ids[to[0]], to[1]] for name, to in node["inputs"].items() if isinstance(to, list)}
    return {ids[name]: node for name, node in prompt.items()}


@pytest.fixture(scope="module")
def shared_frontend(server):
    with running_frontend(server) as frontend:
        yield frontend


@pytest.fixture
def ui(shared_frontend):
    yield shared_frontend
    shared_frontend.page.unroute_all()
    shared_frontend.set(DEFAULTS)
    shared_frontend.clear_toasts()
    errors, shared_frontend.errors = shared_frontend.errors, []
    assert errors == []


@pytest.fixture(scope="module")
def demo(shared_frontend):
    """A function that gives the demo as the frontend saves it, with `changes` to its attention node, number 2."""
    shared_frontend.open(demo_prompt())
    saved = shared_frontend.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def workflow(**changes):
        copy = deepcopy(saved) | {"id": str(uuid4())}
        (node,) = (node for node in copy["nodes"] if node["type"] == WINNOW)
        node.update(inputs=node["inputs"][:1], properties={}, **changes)
        return copy

    return workflow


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


def test_a_legacy_workflow_is_offered_then_runs_and_its_report_appears(ui, legacy, server):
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
    (only,) = server.request("/winnow/report")["passes"]
    assert "16 sparse" in only["lines"][0]
    for text in (only["title"], *only["warnings"], *only["lines"]):
        ui.sidebar.get_by_role("region", name="Last report").get_by_text(text, exact=True).wait_for()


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
        Inputs.sparsity,
        Inputs.precision,
        Inputs.quality,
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


def test_the_switches_change_the_queued_prompt_by_keyboard_and_can_be_undone(ui, demo, server):
    ui.open(demo(title=MARKUP, widgets_values=[True, "int8"]))
    ui.show_sidebar()
    ui.sidebar.get_by_role("button", name=MARKUP).focus()
    for key in ("Tab", "Space", "Tab", "Enter"):
        ui.page.keyboard.press(key)
    ui.page.keyboard.press("Space")
    assert ui.winnow_inputs()[0]["precision"] == "int8"
    ui.page.keyboard.press("Control+z")  # before the run, whose new seed and preview are edits too
    ui.sidebar.get_by_role("switch", name="FP8", checked=True).wait_for()

    prompt, prompt_id = ui.queue()
    assert (prompt["2"]["inputs"]["sparsity"], prompt["2"]["inputs"]["precision"]) == (False, "fp8")
    server.wait_for(f"/history/{prompt_id}")


def test_a_switch_sets_one_instances_promoted_widget_and_leaves_a_linked_one(ui, demo):
    ui.open(demo())
    ui.show_sidebar()
    outer, other = ui.page.evaluate(f"""() => {{
        const graph = app.rootGraph, node = {NODE};
        app.canvas.emitBeforeChange();
        const {{ subgraph, node: host }} = graph.convertToSubgraph(new Set([node]));
        const [inner] = subgraph.findNodesByType("{WINNOW}");
        for (const [name, type] of [["sparsity", "BOOLEAN"], ["precision", "COMBO"]]) {{
            subgraph.addInput(name, type).connect(inner.inputs.find(input => input.name === name), inner);
        }}
        const other = LiteGraph.createNode(host.type), source = LiteGraph.createNode("PrimitiveBoolean", "Source");
        graph.add(other);
        graph.add(source);
        source.connect(0, other, other.findInputSlot("sparsity"));
        app.canvas.emitAfterChange();
        return [host, other].map(one => `${{one.id}}:${{inner.id}}`);
    }}""")
    first, second = (ui.sidebar.get_by_role("group", name=f"#{key}") for key in (outer, other))
    first.get_by_role("switch", name="FP8").click()
    prompt = ui.prompt()
    assert [prompt[key]["inputs"]["precision"] for key in (outer, other)] == ["fp8", "auto"]
    assert second.get_by_role("switch", name="Sparsity").is_disabled()
    assert "set by Source" in second.inner_text()

    first.get_by_role("button", name="Winnow Attention").click()
    ui.until(f"app.canvas.subgraph && [...app.canvas.selectedItems][0]?.type === '{WINNOW}'")


def test_check_my_gpu_shows_each_mode_and_each_cure(ui):
    ui.show_sidebar()
    with ui.page.expect_response("**/winnow/doctor") as response:
        ui.sidebar.get_by_role("button", name="Check my GPU").press("Enter")
    answer = response.value.json()
    ui.sidebar.get_by_role("table").first.wait_for()
    assert ui.sidebar.locator("td").all_inner_texts() == [check["status"] for check in answer["checks"]]
    assert ui.sidebar.locator("pre").text_content() == answer["text"]

    answer["checks"][-1].update(status="unavailable", problem=MARKUP)  # this machine may lack nothing
    ui.page.route("**/winnow/doctor", lambda route: route.fulfill(json=answer))
    ui.sidebar.get_by_role("button", name="Check my GPU").click()
    ui.sidebar.get_by_text(f"fp8 clustered: {MARKUP}").wait_for()


def test_ignored_inputs_are_grey_in_both_renderers_and_still_queued(ui, demo):
    def grey():
        return set(ui.page.evaluate(f"{NODE}.widgets.filter(widget => widget.disabled).map(widget => widget.name)"))

    ui.open(demo(widgets_values=[True, "auto", "custom"]))
    assert grey() == set()
    ui.page.evaluate(f"{NODE}.widgets[2].setValue('high', {{node: {NODE}, canvas: app.canvas}})")
    assert grey() == {"density", "error_limit"}
    (before,) = ui.winnow_inputs()

    ui.set({"Comfy.VueNodes.Enabled": True})
    node = ui.page.locator("[data-node-id='2']")
    node.locator("[aria-label=quality]:enabled").wait_for()
    node.get_by_role("switch").dispatch_event("click")
    node.locator("[aria-label=quality]:disabled").wait_for()
    ui.set({"Comfy.VueNodes.Enabled": False})
    assert grey() == set(vars(Inputs())) - {"sparsity", "precision"}
    assert ui.winnow_inputs() == [before | {"sparsity": False}]


def test_each_node_has_a_help_page_that_names_its_inputs(ui, server):
    nodes = {name: node for name, node in server.request("/object_info").items() if name.startswith("Winnow")}
    assert len(nodes) == 6
    for name, node in nodes.items():
        route = f"/extensions/{node['python_module'].removeprefix('custom_nodes.')}/docs/{name}.md"
        text = ui.page.evaluate("async route => (await fetch(route)).text()", route)
        inputs = [*node["input"]["required"], *node["input"].get("optional", ())]
        assert [one for one in inputs if f"`{one}`" not in text] == [], name
