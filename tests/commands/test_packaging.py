"""How the pack is found, imported and packaged."""

import re
import runpy
import shutil
import subprocess
import sys

from winnow_attention.cli.find_comfyui import PACK

WITHOUT_HOST_OR_TRITON = """
import importlib.util, sys
sys.modules.update(dict.fromkeys(["triton", "comfy", "comfy_api"]))  # importing these now fails
spec = importlib.util.spec_from_file_location("any name", sys.argv[1])
pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
import torch
x = torch.ones(1, 1, 200, 64)
print(round(float(pack.attention(x, x, 3 * x, sparsity=pack.Sparsity(density=0.5)).mean()), 3))
"""


def test_the_library_works_without_comfyui_and_triton(tmp_path):
    command = [sys.executable, "-c", WITHOUT_HOST_OR_TRITON, PACK / "__init__.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "3.0", done.stderr


def test_pyproject_lists_every_package():
    listed = re.findall(r'^ +"winnow_attention\.([\w.]+)",$', (PACK / "pyproject.toml").read_text(), re.MULTILINE)
    found = (file.parent.relative_to(PACK) for top in PACK.glob("*/__init__.py") for file in top.parent.rglob("*.py"))
    assert set(listed) == {".".join(folder.parts) for folder in found}


def test_comfyui_is_the_named_one_else_the_surrounding_one_else_the_downloaded_one(tmp_path, monkeypatch):
    pack = tmp_path / "surrounding" / "custom_nodes" / "winnow"
    (pack / "cli").mkdir(parents=True)
    find_comfyui = runpy.run_path(shutil.copy(PACK / "cli" / "find_comfyui.py", pack / "cli"))["find_comfyui"]
    monkeypatch.delenv("COMFYUI_ROOT", raising=False)
    assert find_comfyui() is None
    for root in (pack / ".venv" / "ComfyUI", tmp_path / "surrounding", tmp_path / "named"):
        (root / "comfy").mkdir(parents=True)
        (root / "comfy" / "cli_args.py").touch()
        if root.name == "named":
            monkeypatch.setenv("COMFYUI_ROOT", str(root))
        assert find_comfyui() == root
