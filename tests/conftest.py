"""Imports the repository's root as `winnow_attention`, and decides which tests run on this machine."""

import contextlib
import gc
import importlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from hypothesis import HealthCheck, settings

gc.set_threshold(50_000)  # the default scans PyTorch's and ComfyUI's many objects far too often

# `python -m pytest` puts the root on the path, where our `kernels` would hide the package that diffusers looks for.
sys.path[:] = [path for path in sys.path if Path(path).resolve() != Path(__file__).resolve().parents[1]]
importlib.import_module("package")

if not torch.cuda.is_available() and importlib.util.find_spec("triton"):
    # A kernel is interpreted or compiled from the moment it is defined, Triton's own included.
    with mock.patch.dict(os.environ, TRITON_INTERPRET="1"):
        importlib.import_module("winnow_attention.kernels.jit")
    importlib.import_module("interpreter").speed_up()

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def nothing_remembered(monkeypatch):
    """The first-use check is off but for its own tests: its launches would pass for those of the call under test."""
    from winnow_attention.kernels.library import fallback
    from winnow_attention.kernels.pipeline import first_use, retry

    monkeypatch.setattr(first_use, "DEVICE_TYPES", ())
    yield
    for memory in (retry._failed, first_use.comparisons, fallback._warned):
        memory.clear()


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow, exhaustive tests")
    parser.addoption("--geforce", action="store_true", help="hold a Hopper GPU to a GeForce card's instructions")


@pytest.fixture(autouse=True, scope="session")
def geforce_if_asked(pytestconfig):
    from winnow_attention.kernels.device.ladder import geforce_proxy

    with contextlib.ExitStack() as stack:
        if pytestconfig.getoption("--geforce"):
            stack.enter_context(mock.patch.dict(os.environ, DISABLE_MMA_V3="1"))
            stack.enter_context(geforce_proxy())
        yield


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: "tests/comfyui/" in item.nodeid)  # the short ones last, so that workers end together
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA GPU"))
        if item.get_closest_marker("exhaustive") and not config.getoption("--all"):
            item.add_marker(pytest.mark.skip(reason="slow: run scripts/test --all"))
