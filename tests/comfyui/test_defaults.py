"""The node's defaults need no advice."""

import json
import re

import pytest

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.kernels.spec.sparsity import PRESETS, preset
from winnow_attention.sampling.settings import NodeInputs, Settings

TEMPLATES = sorted(PACK.glob("example_workflows/*.json"))
PAGES = [PACK / "README.md", *PACK.glob("docs/*.md"), *PACK.glob("web/docs/*.md")]


@pytest.mark.parametrize("file", [file for file in TEMPLATES if "demo" not in file.stem], ids=lambda file: file.stem)
def test_a_real_models_template_has_the_default_precision_and_min_tokens(file):
    nodes = [
        node for node in json.loads(file.read_text(encoding="utf-8"))["nodes"] if node["type"] == "WinnowAttention"
    ]
    assert nodes
    for node in nodes:
        values = dict(zip(vars(NodeInputs()), node["widgets_values"], strict=False))
        assert (values["sparsity"], values["precision"], values["min_tokens"]) == (True, "auto", NodeInputs.min_tokens)
        assert (values["density"], values["error_limit"]) == PRESETS["balanced"]


def test_on_a_new_node_custom_starts_at_balanced_and_a_prompt_that_omits_its_values_keeps_them(toy, pass_details):
    from winnow_attention.nodes import WinnowAttention

    def sparsity(**inputs):
        return Settings.from_inputs(NodeInputs(**inputs)).sparsity

    optional = WinnowAttention.INPUT_TYPES()["optional"]
    new = {name: optional[name][1]["default"] for name in ("density", "error_limit")}
    assert sparsity(quality="custom", **new) == sparsity(quality="balanced")
    assert sparsity(quality="custom") == sparsity(quality="custom", density=0.1, error_limit=0.2)
    toy.sample(toy.patch(**new), steps=1)
    assert "sparse calls" in pass_details() and "unused" not in pass_details()


def test_no_page_or_template_tells_the_user_to_change_min_tokens():
    advice = re.compile(r"\b(set|lower|raise|change)\W+min_tokens|for video,? use", re.IGNORECASE)
    assert [file.name for file in [*PAGES, *TEMPLATES] if advice.search(file.read_text(encoding="utf-8"))] == []
    assert f"| `min_tokens` | {NodeInputs.min_tokens} |" in (PACK / "docs" / "nodes.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("quality", PRESETS)
def test_the_manual_gives_each_presets_values(quality):
    row = "| `{}` | {} | {} | {}, {} |".format(quality, *preset(quality, "clustered"), *preset(quality, "window"))
    assert row in (PACK / "docs" / "nodes.md").read_text(encoding="utf-8")
