"""Winnow's page of settings."""

from live_server import NEEDS_SERVER

from winnow_attention.sampling.settings import PRECISIONS, QUALITIES, NodeInputs

from .frontend import TOASTS
from .workflows import (
    ALIASES,
    CONVERT,
    DEFAULTS,
    MISSING,
    NODE,
    PRECISION,
    QUALITY,
    SPARSITY,
    WINNOW,
)

pytestmark = NEEDS_SERVER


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
    warnings = ui.page.locator(TOASTS).filter(has_text="Winnow ignores your aliases")
    warnings.nth(1).wait_for(state="detached", timeout=2000)  # converting shows it anew, and the old one fades out
    assert warnings.count() == 1
    field.fill(f"Fork = {MISSING}")
    ui.toast("Winnow ignores your aliases").wait_for(state="detached")
    ui.page.keyboard.press("Escape")
    panel.wait_for(state="detached")
    ui.errors = [error for error in ui.errors if "status of 400" not in error]  # the browser logs every refusal
