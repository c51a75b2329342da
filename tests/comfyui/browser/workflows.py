"""Names and workflows that the browser tests share."""

import json

from winnow_attention.cli.find_comfyui import PACK

ON_OPEN, ALIASES = "Winnow.Migration.OnOpen", "Winnow.Migration.Aliases"
SPARSITY, PRECISION, QUALITY = (f"Winnow.NewNodes.{name}" for name in ("Sparsity", "Precision", "Quality"))
DEFAULTS = {ON_OPEN: "ask", ALIASES: "", SPARSITY: True, PRECISION: "auto", QUALITY: "balanced"}
MISSING, BROKEN, WINNOW = "H3SLAAttention", "PathchSageAttentionKJ", "WinnowAttention"
CONVERT = "Winnow.ConvertAttentionNodes"
MARKUP = "<img src=x onerror=console.error('winnow')>"
NODE = f"app.rootGraph.findNodesByType('{WINNOW}')[0]"


def legacy_file(name):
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
