"""The sidebar, the report, and the nodes as the canvas shows them."""

from live_server import NEEDS_SERVER

from winnow_attention.sampling.settings import NodeInputs

from .workflows import (
    MARKUP,
    NODE,
    WINNOW,
)

pytestmark = NEEDS_SERVER


def test_the_report_of_a_run_appears_in_the_sidebar(ui, demo, server):
    ui.open(demo(widgets_values=[True, "16-bit", "custom", "sla", 0.5, 0, 0, 1, "", "", 0]))
    ui.show_sidebar()
    _, prompt_id = ui.queue()
    server.wait_for(f"/history/{prompt_id}")
    (only,) = server.request("/winnow/report")["passes"]
    assert "16 sparse" in only["lines"][0]
    for text in (only["title"], *only["warnings"], *only["lines"]):
        ui.sidebar.get_by_role("region", name="Last report").get_by_text(text, exact=True).wait_for()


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
    assert grey() == set(vars(NodeInputs())) - {"sparsity", "precision"}
    assert ui.winnow_inputs() == [before | {"sparsity": False}]


def test_each_node_has_a_help_page_that_names_its_inputs(ui, server):
    nodes = {name: node for name, node in server.request("/object_info").items() if name.startswith("Winnow")}
    assert len(nodes) == 7
    for name, node in nodes.items():
        route = f"/extensions/{node['python_module'].removeprefix('custom_nodes.')}/docs/{name}.md"
        text = ui.page.evaluate("async route => (await fetch(route)).text()", route)
        inputs = [*node["input"]["required"], *node["input"].get("optional", ())]
        assert [one for one in inputs if f"`{one}`" not in text] == [], name
