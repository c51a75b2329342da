"""A real ComfyUI in this process, on the GPU if there is one. Its modules import only once `comfyui` has run."""

import functools

import pytest
import torch
from live_server import install_packs, running_server
from tiny_clips import skipping_in_tiny_clips
from workflow_parts import decoded, denoised

from winnow_attention.cli.host import start_comfyui

# Every self-attention call sparse and every dense call passed through: the same routes on the CPU as on a GPU.
ALWAYS_SPARSE = {"precision": "16-bit", "min_tokens": 0, "start_percent": 0.0}


class Toy:
    """The demo nodes' model and a small clip of it: 3 frames of 8x11 tokens, which no block size divides."""

    def __init__(self):
        from winnow_attention.nodes import WinnowDemoModel

        self.model, self.conditioning, self.latent = WinnowDemoModel.execute(width=44, height=32, frames=3).result

    def patch(self, model=None, **inputs):
        from winnow_attention.nodes import WinnowAttention

        return WinnowAttention.execute(model or self.model, **ALWAYS_SPARSE | inputs)[0]

    @torch.inference_mode()
    def sample(self, model, conditioning=None, **options):
        return decoded(denoised(model, self.latent["samples"], conditioning or self.conditioning, **options))

    def record(self, model):
        from winnow_attention.patches.install import last_record

        return last_record(model)

    def run(self, model, **options):
        self.sample(model, **options)
        return self.record(model)


@pytest.fixture(autouse=True, scope="module")
def tiny_clips_are_sparse():
    with skipping_in_tiny_clips():
        yield


@pytest.fixture(scope="session")
def comfyui():
    return start_comfyui()


@pytest.fixture(scope="session")
def tensor_options(comfyui):
    """The device and dtype that ComfyUI would run a model in."""
    on_gpu = torch.cuda.is_available()
    return {"device": "cuda" if on_gpu else "cpu", "dtype": torch.float16 if on_gpu else torch.float32}


@pytest.fixture(scope="session")
def toy(comfyui):
    with torch.inference_mode():
        toy = Toy()
    toy.sample(toy.model, steps=1)  # on a GPU, stock ComfyUI's first run in a process differs from its later ones
    return toy


@pytest.fixture(scope="session")
def unpatched_clip(toy):
    return toy.sample(toy.model)


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """In a process of its own. Its tests are marked with `live_server.NEEDS_SERVER`."""
    with running_server(install_packs(tmp_path_factory.mktemp("comfyui"))) as started:
        yield started


@pytest.fixture
def replace_work(monkeypatch):
    """Replaces `attend.run` or `planner.make_plan` for real calls. On a GPU precompiling comes first, with no data."""

    def replace(module, name, replacement):
        work = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda call, *execution: work(call, *execution) if call.q.is_meta else replacement(call)
        )

    return replace


@pytest.fixture
def winnow_log(caplog):
    """A function that gives the lines that Winnow has logged so far."""
    caplog.set_level("INFO", logger="winnow")
    return lambda: [record.getMessage() for record in caplog.records if record.name == "winnow"]


@pytest.fixture
def pass_details(comfyui):
    """A function that gives the details of the latest pass, as its report folds them away."""
    from winnow_attention.patches.history import latest_report

    return lambda: " ".join(latest_report().passes[-1].lines)


@pytest.fixture
def small_pieces(comfyui, monkeypatch):
    """`save_vram` splits even a tiny model. Gives the names of the modules that it has split."""
    from winnow_attention.patches.pieces import saver

    names, run_checked = set(), saver.VramSaver._run_checked

    def listing(self, target, *args):
        result = run_checked(self, target, *args)
        names.add(target.split.name)
        return result

    monkeypatch.setattr(saver, "MIN_TOKENS", 64)
    monkeypatch.setattr(saver, "Job", functools.partial(saver.Job, fewest_pieces=2))
    monkeypatch.setattr(saver.VramSaver, "_run_checked", listing)
    return names
