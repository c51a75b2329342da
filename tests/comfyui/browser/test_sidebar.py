"""The sidebar's switches and GPU check, and finding and editing the node."""

import re

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.report.speed import ON_CPU
from winnow_attention.sampling.settings import NodeInputs

from .workflows import MARKUP, NODE, WINNOW

pytestmark = NEEDS_SERVER
NAMED_ATTENTION = re.compile(r"^\s*Winnow Attention")


@pytest.fixture
def search(ui):
    """A function that types into the node search, and gives its results. Left open, it would block every later test."""
    results = ui.page.get_by_test_id("result-item")

    def fill(query):
        ui.page.get_by_role("dialog").get_by_role("combobox").fill(query)
        return results

    ui.command("Workspace.SearchBox.Toggle")
    yield fill
    ui.page.keyboard.press("Escape")
    results.first.wait_for(state="detached")


def test_searching_for_winnow_sparse_sage_or_fp8_finds_the_node(search):
    for query in ("winnow", "sparse", "sage", "fp8"):
        search(query).filter(has_text=NAMED_ATTENTION).wait_for()
        search("ksampler").first.filter(has_text="KSampler").wait_for()


def test_the_node_is_the_first_result_for_winnow(search, request):
    # Frontend 1.62 ranks by name alone, the shortest first, so the next letter must tell the pack's nodes apart.
    query = "winnow a" if request.node.callspec.params["shared_frontend"] == "newest" else "winnow"
    search(query).first.filter(has_text=NAMED_ATTENTION).wait_for()


def test_a_bad_list_marks_only_its_own_input_and_blocks_nothing_once_it_is_greyed_out(ui, demo, server):
    ui.open(demo(widgets_values=[True, "auto", "high", "clustered", 0.1, 0.2, 0, 1, "0", "3-x"]))
    with ui.page.expect_response("**/api/prompt"):
        ui.command("Comfy.QueuePrompt")
    ui.until(f"{NODE}.inputs.some(input => input.hasErrors)")
    marked = ui.page.evaluate(f"{NODE}.inputs.filter(input => input.hasErrors).map(input => input.name)")
    assert marked == ["dense_layers"]

    ui.show_sidebar()
    ui.sidebar.get_by_role("switch", name="Sparsity", checked=True).click()
    _, prompt_id = ui.queue()
    assert server.wait_for(f"/history/{prompt_id}")[prompt_id]["status"]["completed"]


def test_the_sidebar_lists_only_nodes_with_switches_in_a_steady_order(ui, demo):
    ui.open(demo())
    ui.show_sidebar()
    ui.page.evaluate(f"""() => {{
        const first = {NODE};
        app.rootGraph.add(LiteGraph.createNode("{WINNOW}", "Second"));
        app.canvas.bringToFront(first);  // as a click does
    }}""")
    ui.sidebar.get_by_role("button", name="Second").wait_for()
    assert ui.sidebar.locator(".winnow-title").all_inner_texts() == ["Winnow Attention", "Second"]


@pytest.mark.both_frontends
def test_the_sidebar_lists_a_workflows_nodes_as_soon_as_it_is_in_front(ui, demo):
    """A card that is left over would switch the node that has its id in the new workflow."""

    def titles():
        return ui.sidebar.locator(".winnow-title").all_inner_texts()

    ui.show_sidebar()
    for name in ("earlier", "later"):
        ui.open(demo(title=name), name)
        assert titles() == [name]
    for name in ("earlier", "later"):
        ui.switch_to_tab(name)
        ui.wait_for_type(WINNOW)
        assert titles() == [name]


@pytest.mark.parametrize("place", ["Parameters", pytest.param("Nodes 2.0", marks=pytest.mark.exhaustive)])
def test_the_sidebar_follows_edits_made_elsewhere_and_fp8_off_restores_what_was_really_replaced(ui, demo, place):
    def choose(precision):
        controls.get_by_role("combobox", name="precision").dispatch_event("click")
        ui.page.get_by_role("option", name=precision, exact=True).click()
        ui.sidebar.locator(".winnow-row").get_by_text(precision, exact=True).wait_for()

    ui.open(demo(widgets_values=[True, "int8"]))
    ui.show_sidebar()
    ui.sidebar.get_by_role("button", name="Winnow Attention").click()
    fp8, toggle = ui.sidebar.get_by_role("switch", name="FP8"), ui.page.get_by_label("Toggle properties panel").first
    fp8.click()
    if place == "Parameters":
        controls = ui.page.get_by_test_id("properties-panel")
        toggle.click()
    else:
        controls = ui.page.locator("[data-node-id='2']")
        ui.set({"Comfy.VueNodes.Enabled": True})
    choose("16-bit")
    choose("fp8")
    fp8.click()
    assert ui.winnow_inputs()[0]["precision"] == "16-bit"
    toggle.click() if place == "Parameters" else ui.set({"Comfy.VueNodes.Enabled": False})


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

    opened_from_the_subgraph = demo()
    ui.open(opened_from_the_subgraph)
    ui.sidebar.get_by_role("group", name=f"#{outer}").wait_for(state="detached")
    assert ui.page.evaluate("app.rootGraph.id") == opened_from_the_subgraph["id"]


def test_check_my_gpu_leads_with_the_verdict_and_the_next_step_and_shows_no_mode_without_a_gpu(ui, server):
    def check():
        with ui.page.expect_response("**/winnow/doctor") as response:
            ui.sidebar.get_by_role("button", name="Check my GPU").press("Enter")
        result.get_by_role("group", name="Verdict").wait_for()
        return response.value.json()

    ui.show_sidebar()
    result = ui.sidebar.get_by_role("status")
    answer = check()
    verdict, next_step = result.get_by_role("group").all_inner_texts()[:2]
    assert answer["verdict"] in verdict and (answer["next_step"] or "") in next_step
    assert result.locator("pre").text_content() == answer["text"]
    if answer["status"] == "unavailable":
        assert ON_CPU in verdict and result.locator("td, [data-tone=good]").count() == 0
    ui.page.context.grant_permissions(["clipboard-read"], origin=f"http://127.0.0.1:{server.port}")
    result.get_by_role("button", name="Copy the bug report").click()
    result.get_by_role("button", name="Copied").wait_for()
    assert ui.page.evaluate("navigator.clipboard.readText()") == answer["text"]

    modes = [{"name": "int8", "result": "works", "detail": None}, {"name": "fp8", "result": "wrong", "detail": MARKUP}]
    ui.page.route("**/winnow/doctor", lambda route: route.fulfill(json=answer | {"status": "limited", "modes": modes}))
    check()
    result.get_by_role("row", name="fp8").get_by_text(MARKUP).wait_for()


def test_ignored_inputs_are_grey_in_both_renderers_and_still_queued(ui, demo):
    def grey():
        return set(ui.page.evaluate(f"{NODE}.widgets.filter(widget => widget.disabled).map(widget => widget.name)"))

    ui.open(demo(widgets_values=[True, "auto", "custom"]))
    assert grey() == {"block_size"}
    ui.page.evaluate(f"{NODE}.widgets[3].setValue('window', {{node: {NODE}, canvas: app.canvas}})")
    assert grey() == set()
    ui.page.evaluate(f"{NODE}.widgets[3].setValue('sla', {{node: {NODE}, canvas: app.canvas}})")
    assert grey() == {"error_limit"}
    ui.page.evaluate(f"{NODE}.widgets[2].setValue('high', {{node: {NODE}, canvas: app.canvas}})")
    assert grey() == {"density", "error_limit"}
    (before,) = ui.winnow_inputs()

    ui.set({"Comfy.VueNodes.Enabled": True})
    node = ui.page.locator("[data-node-id='2']")
    node.locator("[aria-label=quality]:enabled").wait_for()
    node.get_by_role("switch").dispatch_event("click")
    node.locator("[aria-label=quality]:disabled").wait_for()
    ui.set({"Comfy.VueNodes.Enabled": False})
    assert grey() == set(vars(NodeInputs())) - {"sparsity", "precision", "save_vram"}
    assert ui.winnow_inputs() == [before | {"sparsity": False}]


def test_a_block_size_that_was_saved_under_clustered_is_kept_beside_its_density_and_limit(ui, demo):
    saved = [True, "auto", "custom", "clustered", 0.15, 0.1, 0, 1, "", "", 0, "64x64", "all"]
    ui.open(demo(widgets_values=saved))
    (inputs,) = ui.winnow_inputs()
    assert [inputs[name] for name in vars(NodeInputs())][: len(saved)] == saved


def test_each_node_has_a_help_page_that_names_its_inputs(ui, server):
    nodes = {name: node for name, node in server.request("/object_info").items() if name.startswith("Winnow")}
    assert len(nodes) == 7
    for name, node in nodes.items():
        route = f"/extensions/{node['python_module'].removeprefix('custom_nodes.')}/docs/{name}.md"
        text = ui.page.evaluate("async route => (await fetch(route)).text()", route)
        inputs = [*node["input"]["required"], *node["input"].get("optional", ())]
        assert [one for one in inputs if f"`{one}`" not in text] == [], name
