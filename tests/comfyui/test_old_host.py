"""The pack runs on the oldest ComfyUI that it supports, and tells an older one which version it needs."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

import winnow_attention
from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.demo.model import LAYERS
from winnow_attention.patches import environment

OLDEST = PACK / ".venv" / "ComfyUI-0.18"


@pytest.mark.skipif(not OLDEST.is_dir(), reason="needs the ComfyUI 0.18 that scripts/test downloads")
def test_the_oldest_host_loads_the_pack_and_runs_the_demo_workflow_sparse(tmp_path):
    workflow = json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))
    workflow["model"]["inputs"].update(width=64, height=32, frames=2)
    workflow["winnow"]["inputs"].update(dense_steps="0", dense_layers="-1")
    workflow["sampler"]["inputs"].update(steps=2)
    command = [sys.executable, Path(__file__).with_name("run_prompt.py"), OLDEST, tmp_path, PACK, json.dumps(workflow)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr

    result = json.loads(done.stdout.splitlines()[-1])
    report, saved = result["outputs"]["report"], result["outputs"]["save"]
    assert result["version"] == "{}.{}.0".format(*environment.OLDEST)
    assert f"\n{LAYERS - 1} sparse calls (int8" in report["text"][0]
    assert f"{LAYERS} x in dense_steps" in report["text"][0]
    assert json.loads(report["winnow"][0])["passes"][0]["calls"]["sparse"] > 0
    with Image.open(tmp_path / "output" / saved["images"][0]["filename"]) as clip:
        assert (clip.size, clip.n_frames) == ((64, 32), 2)


@pytest.mark.parametrize("version", ["0.3.64", "0.9.2", "0.17.2"])
def test_an_older_host_is_told_the_version_to_get(comfyui, monkeypatch, version):
    monkeypatch.setattr("comfyui_version.__version__", version)
    with pytest.raises(RuntimeError) as refusal:
        winnow_attention.comfy_entrypoint()
    assert str(refusal.value) == f"Winnow needs ComfyUI 0.18 or newer, and this is {version}. Update ComfyUI."


@pytest.mark.parametrize("version", ["0.18.0", "0.100.1", "1.0.0rc1", "nightly"])
def test_a_newer_or_unnumbered_host_gets_the_nodes(comfyui, monkeypatch, version):
    from comfy_api.latest import ComfyExtension

    monkeypatch.setattr("comfyui_version.__version__", version)
    assert isinstance(winnow_attention.comfy_entrypoint(), ComfyExtension)


def test_a_loader_that_never_calls_the_entrypoint_is_told_on_import(comfyui, monkeypatch, winnow_log):
    importlib.import_module("nodes")
    environment.warn_if_entrypoint_is_unknown()
    assert winnow_log() == []

    monkeypatch.setattr("comfyui_version.__version__", "0.3.40")
    monkeypatch.setitem(sys.modules, "comfy_api.latest", None)
    environment.warn_if_entrypoint_is_unknown()
    assert winnow_log() == ["Winnow needs ComfyUI 0.18 or newer, and this is 0.3.40. Update ComfyUI."]
