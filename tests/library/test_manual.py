"""The examples in the library's manual."""

import re
from pathlib import Path

import winnow_attention

MANUAL = Path(__file__).parents[2] / "docs" / "library.md"


def test_the_examples_run_in_order_and_use_every_name(full_speed):
    names = {}
    for example in re.findall(r"^```python\n(.*?)^```", MANUAL.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE):
        exec(example, names)
    types_in_prose = {name for name in ("RunRecord", "Stats") if name in MANUAL.read_text(encoding="utf-8")}
    elsewhere = {"comfy_entrypoint", "patch_diffusers", "DiffusersPatch", "Family", "Tokens"}
    assert set(winnow_attention.__all__) - names.keys() - types_in_prose == elsewhere
    assert names["out"].isfinite().all()
