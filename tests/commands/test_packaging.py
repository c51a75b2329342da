"""How the pack is found, imported and packaged."""

import ast
import importlib.metadata
import re
import runpy
import shutil
import subprocess
import sys

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from winnow_attention.cli.find_comfyui import PACK

GPU_STACK = re.compile(r"torch|triton|xformers|nvidia|cuda|rocm")  # any of these can replace the user's build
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


def brought_by(lines):
    """The names of these requirements and of all that they need in turn, as far as those are installed here."""
    names, waiting = set(), [Requirement(line) for line in lines]
    while waiting:
        requirement = waiting.pop()
        if (name := canonicalize_name(requirement.name)) in names:
            continue
        names.add(name)
        for installed in importlib.metadata.distributions(name=name):
            extras = [{"extra": extra} for extra in ("", *requirement.extras)]
            needs = map(Requirement, installed.requires or ())
            waiting += [need for need in needs if not need.marker or any(map(need.marker.evaluate, extras))]
    return names


def test_f25_no_way_of_installing_brings_torch_or_triton():
    pyproject = pytest.importorskip("tomllib").loads((PACK / "pyproject.toml").read_text(encoding="utf-8"))
    project = pyproject["project"]
    lines = [*pyproject["build-system"]["requires"], *project["dependencies"]]
    lines += [line for extra in project.get("optional-dependencies", {}).values() for line in extra]
    for file in PACK.glob("requirements*.txt"):  # what the Manager installs
        lines += filter(None, (line.partition("#")[0].strip() for line in file.read_text().splitlines()))
    assert not project.get("dynamic")
    assert list(filter(GPU_STACK.search, brought_by(lines))) == []
    assert "torch" in brought_by(["safetensors[torch]"])  # the search does see what comes indirectly


def test_f25_nothing_that_comfyui_or_its_manager_runs_can_call_pip():
    assert [name for name in ("install.py", "prestartup_script.py", "setup.py") if (PACK / name).exists()] == []
    loaded = [file for top in ("kernels", "nodes", "patches") for file in (PACK / top).rglob("*.py")]
    for file in (PACK / "__init__.py", *loaded):
        # A message may advise a pip command, so only imports and the words of an argument list count.
        tree = ast.walk(ast.parse(file.read_text(encoding="utf-8")))
        words = {getattr(node, field, None) for node in tree for field in ("name", "module", "attr", "value")}
        assert not words & {"ensurepip", "pip", "pip._internal", "uv"}, file
