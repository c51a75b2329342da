"""These tests need the optional diffusers, which scripts/test installs on the Pythons that it supports."""

import importlib.util

import pytest
import torch
from tiny_clips import skipping_in_tiny_clips

collect_ignore_glob = [] if importlib.util.find_spec("diffusers") else ["*.py"]


@pytest.fixture(autouse=True, scope="module")
def tiny_clips_are_sparse():
    with skipping_in_tiny_clips():
        yield


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield
