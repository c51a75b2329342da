"""Each way of installing the last commit, then what a new user does first. These need git and a package index."""

import json
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
from live_server import NEEDS_SERVER, running_server
from processes import without_interpreter

from winnow_attention.cli.find_comfyui import PACK, find_comfyui

pytestmark = [pytest.mark.exhaustive, *NEEDS_SERVER]


def run(*command, folder, **variables):
    environment = without_interpreter(**variables)
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def new_python(folder, without=None):
    """An environment that sees this one's packages, but for those whose names start with `without`."""
    venv.create(folder, symlinks=True)
    (seen := folder / "seen").mkdir()
    for package in Path(sysconfig.get_path("purelib")).iterdir():
        if not (without and package.name.startswith(without)):
            (seen / package.name).symlink_to(package)
    (next(folder.glob("lib/*/site-packages")) / "seen.pth").write_text(str(seen))
    return folder / "bin" / "python"


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clone")
    run("git", "clone", PACK, ".", folder=folder)
    return folder


@pytest.fixture(scope="module")
def archive(clone, tmp_path_factory):
    tools = tmp_path_factory.mktemp("comfy-cli")
    venv.create(tools, with_pip=True)
    run(tools / "bin" / "pip", "install", "comfy-cli~=1.23", folder=tools)
    done = run(
        tools / "bin" / "comfy", "--skip-prompt", "node", "pack", folder=clone, DO_NOT_TRACK="1", HOME=str(tools)
    )
    assert "warning" not in done.stdout.lower()
    return zipfile.ZipFile(clone / "node.zip")


@pytest.mark.parametrize("without", [None, "triton"], ids=["with Triton", "without Triton"])
@pytest.mark.parametrize("name", ["winnow", "ComfyUI Winnow v0.1", "winnow-attention"])
def test_in_custom_nodes_it_loads_quietly_and_runs_the_demo_workflow_and_the_doctor(request, tmp_path, name, without):
    pack, python = tmp_path / "custom_nodes" / name, new_python(tmp_path / "python", without)
    if name == "winnow-attention":  # as the Manager names it
        request.getfixturevalue("archive").extractall(pack)
        assert not (pack / "tests").exists() and not (pack / "benchmarks").exists()
        assert [file.name for file in (pack / "scripts").iterdir()] == ["winnow"]
    else:
        run("git", "clone", PACK, pack, folder=tmp_path)
    with running_server(tmp_path, python) as server:
        (line,) = (line for line in server.log().splitlines() if "winnow" in line.lower())
        assert line.endswith(f" seconds: {pack}") and "Traceback" not in server.log()
        assert len(server.request("/api/workflow_templates")[name]) == len([*PACK.glob("example_workflows/*.json")])
        outputs = server.run(json.loads((pack / "example_workflows" / "api" / "demo.json").read_bytes()))
    assert "80 sparse calls (int8" in outputs["report"]["text"][0] and outputs["save"]["images"]
    said = run(python, pack / "scripts" / "winnow", "doctor", folder=tmp_path).stdout
    assert "works" in said and "failed" not in said and ("not installed" in said) == bool(without)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_after_pip_each_command_runs_and_the_long_ones_show_progress(clone, tmp_path, source):
    python, requirement = new_python(tmp_path / "python"), f"git+{clone.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", clone, folder=tmp_path)
        (requirement,) = tmp_path.glob("*.whl")
    run(python, "-m", "pip", "install", requirement, folder=tmp_path)

    def winnow(*arguments):
        return run(python.with_name("winnow"), *arguments, folder=tmp_path, COMFYUI_ROOT=str(find_comfyui()))

    demo, bench, doctor = winnow("demo", "--steps=2"), winnow("bench", "--only=sla", "--rounds=1"), winnow("doctor")
    assert "PSNR" in demo.stdout and "2/2" in demo.stderr and (tmp_path / "winnow-demo" / "comparison.png").is_file()
    assert "Winnow sla" in bench.stdout and "..." in bench.stderr
    assert "works" in doctor.stdout and "..." in doctor.stderr
    assert "WinnowAttention" in winnow("migrate", PACK / "tests/fixtures/legacy/sla_after_backend_api.json").stdout
