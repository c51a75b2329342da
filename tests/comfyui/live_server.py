"""A real ComfyUI server, which loads a copy of the pack from custom_nodes and runs prompts through its API."""

import contextlib
import json
import shutil
import socket
import subprocess
import sys
import time
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from urllib.error import URLError
from urllib.request import ProxyHandler, Request, build_opener

import pytest
from processes import without_interpreter

from winnow_attention.cli.find_comfyui import PACK, find_comfyui

PATIENCE_SECONDS = 600
FOLDER = "winnow pack.1"
SERVER_PACKAGES = ("aiohttp", "alembic", "comfyui_frontend_package", "sqlalchemy")  # sampling works without them
MISSING = [name for name in SERVER_PACKAGES if find_spec(name) is None]

# A legacy node that is installed, but whose kernels are not.
OTHER_PACK = """
class Sage:
    RETURN_TYPES, FUNCTION, CATEGORY = ("MODEL",), "patch", "other"

    @classmethod
    def INPUT_TYPES(cls):
        modes = ["disabled", "auto", "sageattn_qk_int8_pv_fp16_cuda", "sageattn_qk_int8_pv_fp16_triton"]
        widgets = {"sage_attention": (modes,)}
        return {"required": {"model": ("MODEL",), **widgets}, "optional": {"allow_compile": ("BOOLEAN", {})}}

    def patch(self, model, sage_attention, allow_compile=False):
        if sage_attention != "disabled":
            import sageattention
        return (model,)

NODE_CLASS_MAPPINGS = {"PathchSageAttentionKJ": Sage}
"""

NEEDS_SERVER = [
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
            return json.loads(response.read() or "null")

    def set_setting(self, name, value):
        self.request("/settings", {name: value})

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


def install_packs(base):
    shutil.copytree(PACK, base / "custom_nodes" / FOLDER, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    (base / "custom_nodes" / "other_pack.py").write_text(OTHER_PACK, encoding="utf-8")
    return base


@contextlib.contextmanager
def running_server(base, python=sys.executable, options=()):
    root = find_comfyui()
    assert root is not None, "ComfyUI was not found. Set COMFYUI_ROOT, or run scripts/test."
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [python, root / "main.py", "--cpu", "--use-pytorch-cross-attention", "--base-directory", base]
    command += ["--listen", "127.0.0.1", "--port", str(port), "--database-url", "sqlite:///:memory:"]
    command += ["--disable-api-nodes", "--disable-auto-launch", *options]
    environment = without_interpreter()
    with (base / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=base, env=environment, stdout=log, stderr=subprocess.STDOUT)
    try:
        started = Server(process, port, base)
        started.wait_for("/system_stats")
        yield started
    finally:
        process.kill()
        process.wait()
