"""What Report, Compare and Capture show on their nodes, and the report in the sidebar."""

import json
import re
from uuid import uuid4

import pytest
from live_server import NEEDS_SERVER

from winnow_attention.cli.find_comfyui import PACK

from .workflows import MARKUP, NODE

pytestmark = NEEDS_SERVER

NODES_2, THEME = "Comfy.VueNodes.Enabled", "Comfy.ColorPalette"
REPORT = "app.rootGraph.findNodesByType('WinnowReport')[0]"
CELLS = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
# The WCAG ratio between an element's text and the panel behind it. A canvas turns any CSS colour into bytes.
CONTRAST = """text => {
    const context = new OffscreenCanvas(1, 1).getContext("2d");
    const luminance = colour => {
        context.fillStyle = colour;
        context.fillRect(0, 0, 1, 1);
        const [r, g, b] = [...context.getImageData(0, 0, 1, 1).data].map(byte => (byte / 255) ** 2.2);
        return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
    };
    const behind = luminance(getComputedStyle(text.closest(".winnow-scroll")).backgroundColor);
    const ink = luminance(getComputedStyle(text).color);
    return Math.max(ink / behind, behind / ink);
}"""


def open_template(ui, name, title="KSampler", steps=2):
    """A new copy, small enough to run in a moment. `title` is for the sampler that has Winnow."""
    workflow = json.loads((PACK / "example_workflows" / f"{name}.json").read_text(encoding="utf-8"))
    workflow |= {"id": str(uuid4()), "extra": {"ds": {"scale": 0.7, "offset": [60, 130]}}}
    for node in workflow["nodes"]:
        if node["type"] == "WinnowDemoModel":
            node["widgets_values"] = [32, 32, 3]
        elif node["type"] == "KSampler":
            node["widgets_values"][1:3] = ["fixed", steps]
            node["title"] = node.get("title", title)
        elif node["type"] == "SaveVideo":
            node["mode"] = 2  # muted
    ui.open(workflow, f"{name} {workflow['id'][:8]}")
    ui.until(f"app.rootGraph.id === '{workflow['id']}'")
    ui.wait_for_type("WinnowReport")
    ui.show_sidebar()
    return f"{name} {workflow['id'][:8]}"


def run(ui, server):
    prompt, prompt_id = ui.queue()
    server.wait_for(f"/history/{prompt_id}")
    return prompt


def edit(ui, script):
    """As one step that Undo takes back."""
    ui.page.evaluate(f"() => {{ app.canvas.emitBeforeChange(); {script}; app.canvas.emitAfterChange(); }}")
    ui.page.evaluate("app.canvas.setDirty(true, true)")


def set_input(ui, node, name, value):
    edit(ui, f"{node}.widgets.find(widget => widget.name === '{name}').value = {json.dumps(value)}")


def on_a_node(ui, text):
    panel = ui.page.locator(".winnow-scroll:visible").filter(has_text=text)
    panel.wait_for()
    return panel


def in_the_sidebar(ui, text):
    section = ui.sidebar.get_by_role("region", name="Last report").filter(has_text=text)
    section.wait_for()
    return section


@pytest.fixture(
    params=[
        pytest.param((False, "dark"), id="canvas, dark"),
        pytest.param((False, "light"), id="canvas, light", marks=pytest.mark.exhaustive),
        pytest.param((True, "dark"), id="Nodes 2.0, dark", marks=pytest.mark.exhaustive),
        pytest.param((True, "light"), id="Nodes 2.0, light", marks=pytest.mark.exhaustive),
    ]
)
def look(request, ui):
    ui.set(dict(zip((NODES_2, THEME), request.param, strict=True)))
    yield
    ui.set({NODES_2: False, THEME: "dark"})


def test_the_report_and_the_comparison_are_readable_and_outlast_undo_and_a_change_of_tab(ui, server, look):
    name = open_template(ui, "winnow_demo_compare")
    prompt = run(ui, server)
    assert [list(node["inputs"]) for node in prompt.values() if node["class_type"] == "WinnowReport"] == [["latent"]]

    comparison, report = on_a_node(ui, "Measured with"), on_a_node(ui, "Pass 1: With Winnow, quality balanced")
    sidebar = in_the_sidebar(ui, re.compile(rf"{name} · \d+:\d\d"))
    for place in (report, sidebar):
        assert place.locator(".winnow-answer .winnow-label").all_inner_texts()[:2] == ["Speed", "Closeness"]
        assert not place.get_by_text("sparse calls").is_visible()
        assert "ran without Winnow" not in place.inner_text()  # the reference is meant to
    assert report.locator("h4").all_inner_texts() == sidebar.locator("h4").all_inner_texts()
    assert min(text.evaluate(CONTRAST) for text in report.locator("h4, p:visible").all()) > 4.5
    assert report.locator(".winnow-answer").first.evaluate("one => getComputedStyle(one).borderLeftStyle") == "solid"
    assert report.evaluate("panel => panel.scrollWidth <= panel.clientWidth")
    ui.until("[...document.querySelectorAll('.winnow-picture img')].some(picture => picture.naturalWidth)")
    assert "worst frame" in comparison.inner_text()

    report.locator("summary").dispatch_event("click")
    heat_map = report.get_by_role("img", name="Largest error")
    width = heat_map.evaluate("map => map.clientWidth")
    edit(ui, f"{REPORT}.setSize([840, 620])")
    ui.until(f"document.querySelector('.winnow-scroll [alt=\"Largest error\"]').clientWidth > {1.8 * width}")

    ui.command("Comfy.Undo")
    ui.until(f"{REPORT}?.size[0] === 420")
    on_a_node(ui, "Pass 1: With Winnow"), on_a_node(ui, "Measured with")
    open_template(ui, "winnow_demo")
    on_a_node(ui, "After a run")
    ui.switch_to_tab(name)
    on_a_node(ui, "Pass 1: With Winnow"), on_a_node(ui, "Measured with")


def test_a_bypassed_node_is_called_bypassed_beside_the_earlier_report_and_a_cached_run_gets_its_own(ui, server):
    open_template(ui, "winnow_demo", title=MARKUP, steps=1)
    run(ui, server)
    edit(ui, f"{NODE}.mode = 4")
    run(ui, server)
    for place in (on_a_node(ui, "is bypassed"), in_the_sidebar(ui, "is bypassed")):
        assert "Earlier run" in place.inner_text() and f"Pass 1: {MARKUP}, quality high" in place.inner_text()

    edit(ui, f"{NODE}.mode = 0")
    run(ui, server), run(ui, server)
    assert "is bypassed" not in in_the_sidebar(ui, "cached from an earlier run").inner_text()
    ui.page.locator(".winnow-scroll").filter(has_text="is bypassed").wait_for(state="detached")


@pytest.mark.both_frontends
def test_three_qualities_stand_side_by_side_and_no_two_statements_on_the_screen_disagree(ui, server):
    def said(place, label):
        return place.locator(f":scope .winnow-panel:not(details *) > [aria-label='{label}']")

    def rows(place):
        return {row[0]: row[1:] for row in place.locator("tr:has(td)").evaluate_all(CELLS)}

    open_template(ui, "winnow_demo_compare")
    set_input(ui, NODE, "dense_layers", "2-7")
    verdicts = {}
    for quality in ("draft", "balanced", "high"):
        set_input(ui, NODE, "quality", quality)
        if verdicts:
            for place in (on_a_node(ui, "Pass 1"), on_a_node(ui, "Measured with"), in_the_sidebar(ui, "Pass 1")):
                place.get_by_text("before Winnow Attention was changed").wait_for()
        run(ui, server)
        report, sidebar = on_a_node(ui, "Pass 1"), in_the_sidebar(ui, "Pass 1")
        comparison = on_a_node(ui, f"Measured with quality {quality}")
        sidebar.locator("[aria-current]").filter(has_text=quality).wait_for()
        places = report, comparison, sidebar
        (verdicts[quality],) = {said(place, "Closeness").locator("h4").text_content() for place in places}
        assert len({tuple(said(place, "What to try").all_text_contents()) for place in places}) == 1
        (speed,) = {said(place, "Speed").text_content() for place in (report, sidebar)}
        table = rows(comparison)
        time, psnr, closeness = table[quality]
        assert closeness == verdicts[quality] and all(f"PSNR {psnr}" in place.text_content() for place in places)
        assert f"took {time}, against {table['without Winnow'][0]} for" in speed and rows(sidebar) == table
        assert not any(re.search("[Pp]robably|later in this run|before Winnow", one.text_content()) for one in places)
    assert {name: row[2] for name, row in table.items()} == verdicts | {"without Winnow": ""}

    small = comparison.get_by_role("img").bounding_box()
    comparison.get_by_role("button").dispatch_event("click")
    large = ui.page.get_by_role("dialog").get_by_role("img")
    assert large.bounding_box()["width"] == ui.page.viewport_size["width"] > 2 * small["width"]
    ui.page.keyboard.press("Escape")
    large.wait_for(state="detached")


def test_a_layer_that_does_not_exist_is_named_in_a_toast_and_at_the_top_of_the_report(ui, server):
    open_template(ui, "winnow_demo", steps=1)
    set_input(ui, NODE, "dense_layers", "1-7, 40")
    run(ui, server)
    ui.toast("dense_layers names 40").wait_for()
    assert "dense_layers names 40" in on_a_node(ui, "Pass 1").locator(".winnow-answer").first.inner_text()


def test_a_cancelled_run_says_so_everywhere_and_keeps_the_finished_one(ui, server):
    open_template(ui, "winnow_demo_compare", steps=1)
    set_input(ui, NODE, "dense_layers", "1-7")
    run(ui, server)
    set_input(ui, "app.rootGraph.findNodeByTitle('With Winnow')", "steps", 500)
    ui.page.evaluate("app.api.addEventListener('progress', () => (window.sampling = true), {once: true})")
    ui.queue()
    try:
        ui.until("window.sampling")
    finally:
        server.request("/interrupt", {})
    for place in (on_a_node(ui, "was cancelled"), in_the_sidebar(ui, "Did not finish")):
        assert re.search(r"Pass 1 was cancelled in step \d+ of 500", place.inner_text())
        assert re.search(r"Earlier run.*PSNR.*, 1 step", place.inner_text(), re.DOTALL)
    assert "PSNR" in on_a_node(ui, "This is from an earlier run. The latest did not finish.").inner_text()


def test_capture_says_on_its_node_what_it_saved_or_why_nothing(ui, server):
    def capture(name, value):
        set_input(ui, "app.rootGraph.findNodesByType('WinnowCapture')[0]", name, value)
        run(ui, server)

    open_template(ui, "winnow_demo_with_capture")
    prefix = f"panel/{uuid4()}"
    capture("filename_prefix", prefix)
    files = list(server.base.glob(f"output/{prefix}_*.safetensors"))
    command = on_a_node(ui, f"Saved {len(files)} calls").locator("code").inner_text()
    assert files and all(file.name in command for file in files)

    capture("layers", "99")
    assert "layers names none of this model's layers" in on_a_node(ui, "Saved nothing").inner_text()


@pytest.mark.exhaustive
def test_nodes_inside_a_subgraph_show_their_panels(ui, server):
    open_template(ui, "winnow_demo_with_capture")
    chosen = "new Set(app.rootGraph.nodes.filter(node => /WinnowCapture|KSampler|WinnowReport/.test(node.type)))"
    # In one narrow row, as the frontend zooms to fit a subgraph, and draws no panel from afar.
    edit(ui, f"[...{chosen}].forEach((node, index) => (node.pos = [200 * index, 0]))")
    edit(ui, f"window.made = app.rootGraph.convertToSubgraph({chosen})")
    ui.page.evaluate("made.subgraph.findNodesByType('WinnowCapture')[0].widgets[0].value = '99'")
    run(ui, server)
    ui.page.evaluate("app.canvas.openSubgraph(made.subgraph, made.node)")
    on_a_node(ui, "Pass 1: KSampler"), on_a_node(ui, "layers names none")
