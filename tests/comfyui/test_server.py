"""A real ComfyUI server, which loads a copy of the pack from custom_nodes and runs prompts through its API."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
from copy import deepcopy
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.error import HTTPError, URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from PIL import Image

from winnow_attention.cli.find_comfyui import PACK, find_comfyui

PATIENCE_SECONDS = 600
SERVER_PACKAGES = ("aiohttp", "alembic", "comfyui_frontend_package", "sqlalchemy")  # sampling works without them
MISSING = [name for name in SERVER_PACKAGES if find_spec(name) is None]

pytestmark = [
    pytest.mark.xdist_group("server"),
    pytest.mark.skipif(bool(MISSING), reason=f"ComfyUI's web server needs {', '.join(MISSING)}"),
]


@dataclass
class Server:
    process: subprocess.Popen
    port: int
    base: Path

    def log(self):
        return (self.base / "server.log").read_text(encoding="utf-8", errors="replace")

    def request(self, route, body=None):
        data = None if body is None else json.dumps(body).encode()
        request = Request(f"http://127.0.0.1:{self.port}{route}", data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=PATIENCE_SECONDS) as response:
            return json.load(response)

    def wait_for(self, route):
        """The route's first answer that is not empty."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            try:
                if answer := self.request(route):
                    return answer
            except URLError:
                pass  # not listening yet
            time.sleep(0.2)
        pytest.fail(f"No answer from {route}:\n{self.log()}")

    def run(self, workflow):
        """The outputs of a prompt that must succeed."""
        prompt_id = self.request("/prompt", {"prompt": workflow})["prompt_id"]
        history = self.wait_for(f"/history/{prompt_id}")[prompt_id]
        assert history["status"]["status_str"] == "success", self.log()
        return history["outputs"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    root = find_comfyui()
    assert root is not None, "ComfyUI was not found. Set COMFYUI_ROOT, or run scripts/test."
    base = tmp_path_factory.mktemp("comfyui")
    shutil.copytree(PACK, base / "custom_nodes" / "winnow pack.1", ignore=shutil.ignore_patterns(".*", "__pycache__"))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, root / "main.py", "--cpu", "--use-pytorch-cross-attention", "--base-directory", base]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--database-url", "sqlite:///:memory:"]
    command += ["--disable-api-nodes", "--disable-auto-launch"]
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=base, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        started = Server(process, port, base)
        started.wait_for("/system_stats")
        yield started
    finally:
        process.kill()
        process.wait()


@pytest.fixture
def workflow():
    return json.loads((PACK / "example_workflows" / "api" / "demo.json").read_text(encoding="utf-8"))


def test_the_demo_workflow_runs_sparse_and_saves_a_clip(server, workflow):
    workflow["model"]["inputs"].update(width=64, height=32, frames=4)
    workflow["winnow"]["inputs"].update(start_percent=0.2)
    earlier = len(server.log())
    outputs = server.run(workflow)

    with Image.open(server.base / "output" / outputs["save"]["images"][0]["filename"]) as clip:
        assert (clip.size, clip.n_frames) == ((64, 32), 4)
    (line,) = (line for line in server.log()[earlier:].splitlines() if "Winnow:" in line)
    assert "64 sparse (int8" in line
    assert "16 x before start_percent" in line
    assert "64 sparse (int8" in outputs["report"]["text"][0]
    assert (server.base / "temp" / outputs["report"]["images"][0]["filename"]).is_file()


def test_the_report_has_this_prompts_passes_in_order_cached_ones_too(server, workflow):
    def titles():
        return [line for line in server.run(workflow)["report"]["text"][0].splitlines() if line.startswith("Pass")]

    workflow["model"]["inputs"].update(width=32, height=32, frames=2)
    workflow["other model"], workflow["other winnow"] = deepcopy((workflow["model"], workflow["winnow"]))
    workflow["other model"]["inputs"].update(frames=1)
    workflow["other winnow"]["inputs"].update(model=["other model", 0])
    first, second = workflow["sampler"], workflow.setdefault("second", deepcopy(workflow["sampler"]))
    first["inputs"].update(steps=1)
    second["inputs"].update(model=["other winnow", 0], latent_image=["sampler", 0], steps=2, denoise=0.5)
    workflow["report"]["inputs"].update(latent=["second", 0])
    assert titles() == ["Pass 1: WAN21, 1 step", "Pass 2: WAN21, 2 steps"]

    second["inputs"].update(steps=3)
    assert titles() == ["Pass 1: WAN21, 1 step (cached from an earlier prompt)", "Pass 2: WAN21, 3 steps"]

    first["inputs"].update(model=["model", 0])  # the same node, now without Winnow
    assert titles() == ["Pass 1: WAN21, 3 steps"]

    second["inputs"].update(model=["model", 0])
    assert titles() == []


@pytest.mark.parametrize(
    ("inputs", "said"), [({"dense_layers": "3-x"}, "dense_layers: '3-x'"), ({"density": 2}, "bigger than max")]
)
def test_a_bad_widget_is_refused_when_the_prompt_is_queued(server, workflow, inputs, said):
    workflow["winnow"]["inputs"].update(inputs)
    with pytest.raises(HTTPError) as refusal:
        server.request("/prompt", {"prompt": workflow})
    assert refusal.value.code == 400
    assert said in refusal.value.read().decode()
