"""How the pack is found, imported and packaged."""

import importlib.metadata
import re
import runpy
import shutil
import subprocess
import sys
import zipfile

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import winnow_attention
from winnow_attention.cli.find_comfyui import PACK, find_comfyui

GPU_STACK = re.compile(r"torch|triton|xformers|nvidia|cuda|rocm")  # any of these can replace the user's build
WITHOUT_HOST_OR_TRITON = """
import importlib.util, sys
sys.modules.update(dict.fromkeys(["triton", "comfy", "comfy_api", "diffusers"]))  # importing these now fails
spec = importlib.util.spec_from_file_location("any name", sys.argv[1])
pack = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
import torch
assert all(getattr(pack, name) for name in pack.__all__)
x = torch.ones(1, 1, 200, 64)
print(round(float(pack.attention(x, x, 3 * x, sparsity=pack.Sparsity(density=0.5)).mean()), 3))
"""
AT_COMFYUIS_START = """
import importlib.util, sys
sys.path.insert(0, sys.argv[2])
from comfy.cli_args import args
args.cpu = True
import utils, nodes
before = set(sys.modules)
spec = importlib.util.spec_from_file_location("pack", sys.argv[1] + "/__init__.py")
pack = sys.modules["pack"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(pack)
pack.comfy_entrypoint()
import pack.nodes.server.routes
print(*set(sys.modules) - before)
"""


def test_the_library_works_without_comfyui_and_triton(tmp_path):
    command = [sys.executable, "-c", WITHOUT_HOST_OR_TRITON, PACK / "__init__.py"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "3.0", done.stderr


def test_comfyuis_start_does_not_wait_for_the_kernels(tmp_path):
    command = [sys.executable, "-c", AT_COMFYUIS_START, PACK, find_comfyui()]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    loaded = done.stdout.splitlines()[-1].split()
    assert "pack.nodes.attention" in loaded
    assert [name for name in loaded if re.search(r"kernels\.(library|pipeline|jit)|^triton", name)] == []


@pytest.mark.parametrize("cause", ["No module named 'torch'", "a DLL is missing"])
def test_without_a_working_torch_migrate_runs_and_the_other_commands_name_the_extra(tmp_path, monkeypatch, cause):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    if "DLL" in cause:
        (tmp_path / "torch.py").write_text(f"raise OSError({cause!r})")

    def winnow(*arguments):  # -S hides every installed package
        command = [sys.executable, "-S", PACK / "scripts" / "winnow", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)

    for name in ("demo", "bench", "doctor"):
        done = winnow(name)
        (line,) = done.stderr.splitlines()
        assert done.returncode == 2 and cause in line and ".[torch]" in line
    assert "WinnowAttention" in winnow("migrate", PACK / "tests/fixtures/legacy/sla_after_backend_api.json").stdout


def test_the_wheel_builds_without_warnings_and_holds_every_file_that_the_pack_needs(tmp_path):
    source = shutil.copytree(PACK, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "build"))
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--verbose", "--wheel-dir", tmp_path]
    command = [sys.executable, "-m", "pip", "wheel", *options, source]
    said = subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)
    assert "adding 'winnow_attention/" in said and not re.findall(r"^.*(?:Warning|warning): .*", said, re.MULTILINE)
    held = zipfile.ZipFile(next(tmp_path.glob("*.whl"))).namelist()
    folders = (
        "cli",
        "demo",
        "diffusers_adapter",
        "example_workflows",
        "kernels",
        "migration",
        "nodes",
        "patches",
        "report",
        "sampling",
        "serving",
        "web",
    )
    due = [
        *(file for top in folders for file in (source / top).rglob("*.*")),
        *source.glob("*.py"),
        source / "py.typed",
    ]
    due = {f"winnow_attention/{file.relative_to(source).as_posix()}" for file in (*due, source / "scripts" / "winnow")}
    assert {name for name in held if ".dist-info" not in name} == due


def test_the_version_is_that_of_the_project():
    assert f'\nversion = "{winnow_attention.__version__}"\n' in (PACK / "pyproject.toml").read_text(encoding="utf-8")


def test_pyproject_lists_every_package():
    listed = re.findall(r'^ +"winnow_attention\.([\w.]+)",$', (PACK / "pyproject.toml").read_text(), re.MULTILINE)
    found = (file.parent.relative_to(PACK) for top in PACK.glob("*/__init__.py") for file in top.parent.rglob("*.py"))
    assert set(listed) == {".".join(folder.parts) for folder in found if folder.parts[0] != "benchmarks"}


def test_comfyui_is_the_named_one_else_the_surrounding_one_else_the_downloaded_one(tmp_path, monkeypatch):
    pack = tmp_path / "surrounding" / "custom_nodes" / "winnow"
    (pack / "cli").mkdir(parents=True)
    find = runpy.run_path(shutil.copy(PACK / "cli" / "find_comfyui.py", pack / "cli"))["find_comfyui"]
    monkeypatch.delenv("COMFYUI_ROOT", raising=False)
    assert find() is None
    for root in (pack / ".venv" / "ComfyUI", tmp_path / "surrounding", tmp_path / "named"):
        (root / "comfy").mkdir(parents=True)
        (root / "comfy" / "cli_args.py").touch()
        if root.name == "named":
            monkeypatch.setenv("COMFYUI_ROOT", str(root))
        assert find() == root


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


def test_nothing_but_the_torch_extra_brings_torch_or_triton():
    pyproject = pytest.importorskip("tomllib").loads((PACK / "pyproject.toml").read_text(encoding="utf-8"))
    project = pyproject["project"]
    lines = [*pyproject["build-system"]["requires"], *project["dependencies"]]
    extras = dict(project["optional-dependencies"])
    assert {Requirement(line).name for line in extras.pop("torch")} == {"torch", "triton", "triton-windows"}
    lines += [line for extra in extras.values() for line in extra]
    for file in PACK.glob("requirements*.txt"):  # what the Manager installs
        lines += filter(None, (line.partition("#")[0].strip() for line in file.read_text().splitlines()))
    assert not project.get("dynamic")
    assert list(filter(GPU_STACK.search, brought_by(lines))) == []
    assert "torch" in brought_by(["safetensors[torch]"])  # the search does see what comes indirectly
