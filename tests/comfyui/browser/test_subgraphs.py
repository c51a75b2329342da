"""However a workflow promotes, nests and reuses a subgraph, each use runs with the values that the file gave it."""

from random import Random

import pytest
from live_server import FOLDER, NEEDS_SERVER

from winnow_attention.migration import migrate_workflow

from .frontend import SETTLED, TOASTS
from .subgraphs import Builder
from .workflows import BROKEN, CONVERT, ON_OPEN, WINNOW

pytestmark = NEEDS_SERVER

WAYS_IN = (
    "at_once",
    "always",
    "after_cancel",
    "after_undo",
    "after_saving",
    "after_unpacking",
    "after_reload",
    "command_line",
)
SEEDS = 64
IN_CI = {1, 3, 5, 7}
AWAIT_NOTES = """async folder => {  // which come once a conversion has been checked
    const { conversions } = await import(`/extensions/${folder}/conversion/notes.js`);
    window.hasNotes = false;
    conversions.addEventListener("notes", () => (window.hasNotes = true), {once: true});
}"""
UNPACK = """() => {
    for (let host; (host = app.rootGraph.nodes.find(node => node.isSubgraphNode())); )
        app.rootGraph.unpackSubgraph(host, {skipMissingNodes: true});
    app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState();
}"""


def due(built):
    """From converting each use's old node by itself, with plain values."""
    runs = []
    for old, sampler in built.uses():
        plain = {"nodes": [{"id": 1, "type": built.old_type, "widgets_values": list(old.values())}]}
        *loader, winnow = (node["widgets_values"] for node in migrate_workflow(plain).workflow["nodes"])
        runs.append([sampler["steps"], sampler["cfg"], winnow, *loader])
    return runs


def found(ui, built):
    prompt, runs = ui.prompt(), []

    def value(node, name):
        given = node["inputs"][name]
        return value(prompt[given[0]], "value") if isinstance(given, list) else given

    for sampler in (node for node in prompt.values() if node.get("class_type") == "KSampler"):
        winnow = prompt[sampler["inputs"]["model"][0]]
        before = prompt[winnow["inputs"]["model"][0]]
        assert winnow.get("class_type") == WINNOW and before.get("class_type") in ("UNETLoader", None)
        nodes = [winnow, before] if "Loader" in built.old_type else [winnow]
        values = [[value(node, name) for name in node["inputs"] if name != "model"] for node in nodes]
        runs.append([value(sampler, "steps"), value(sampler, "cfg"), *values])
    return runs


def outcome(ui):
    """Confirms the offer, if one comes. Returns what the user is told."""
    ui.dialog.or_(ui.toast("Winnow")).first.wait_for()
    if not ui.dialog.count():
        return ui.toast("Winnow").inner_text()
    text = ui.dialog.inner_text()
    ui.page.evaluate(AWAIT_NOTES, FOLDER)
    ui.answer("Confirm")
    ui.until(f"window.hasNotes || document.querySelector('{TOASTS}')?.innerText.includes('Winnow')")
    return " ".join([text, *ui.toast("Winnow").all_inner_texts()])


def convert(ui):
    ui.clear_toasts()
    ui.toast("Winnow").wait_for(state="detached")
    ui.command(CONVERT)
    return outcome(ui)


def cases():
    for seed in range(SEEDS):
        marks = [pytest.mark.both_frontends] if seed in IN_CI else [pytest.mark.exhaustive]
        yield pytest.param(seed, WAYS_IN[seed % len(WAYS_IN)], marks=marks)


@pytest.mark.parametrize(("seed", "way"), list(cases()))
def test_a_seeded_workflow_gives_the_right_prompt(ui, seed, way):
    if way == "after_unpacking" and ui.page.evaluate("__COMFYUI_FRONTEND_VERSION__").startswith("1.47."):
        pytest.skip("Frontend 1.47 itself loses promoted values and links in unpacking.")
    built = Builder(seed)
    is_offered = built.old_type != BROKEN  # an installed node is offered only if it needs its kernels
    ui.toast("Winnow").wait_for(state="detached")
    ui.set({ON_OPEN: {"at_once": "ask", "always": "always"}.get(way, "never") if is_offered else "never"})
    if way == "command_line":
        done = migrate_workflow(built.workflow)
        ui.open(done.workflow, "seeded")
        said = " ".join(done.notes)
    else:
        Random(seed).shuffle(built.workflow["definitions"]["subgraphs"])
        ui.open(built.workflow, "seeded")
        if way == "after_undo" and "Confirm" in (said := convert(ui)):
            assert "undone" not in said, said
            ui.command("Comfy.Undo")
            ui.until(f"({SETTLED})() && !JSON.stringify(app.rootGraph.serialize()).includes('\"{WINNOW}\"')")
        elif way == "after_saving":
            ui.open(ui.saved(), "seeded")
        elif way == "after_unpacking":
            ui.page.evaluate(UNPACK)
        elif way == "after_reload":
            ui.reload()
        said = outcome(ui) if way in ("at_once", "always") and is_offered else convert(ui)

    if way == "command_line" and "convert it there" in said:
        said = convert(ui)
    assert "is left as it is" not in said and "could not convert" not in said, said
    runs, expected = found(ui, built), due(built)
    assert all(runs.count(run) == expected.count(run) for run in runs + expected), (runs, expected)
