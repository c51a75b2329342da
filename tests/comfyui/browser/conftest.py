"""One page for each frontend: the one that ComfyUI pins and, with --all, the newest release."""

from copy import deepcopy
from uuid import uuid4

import pytest
from live_server import install_packs, running_server

from .frontend import newest_frontend, running_frontend
from .workflows import DEFAULTS, WINNOW, demo_prompt


@pytest.fixture(scope="package", params=["pinned", pytest.param("newest", marks=pytest.mark.exhaustive)])
def server(request, tmp_path_factory):
    if request.param == "pinned":
        yield request.getfixturevalue("server")  # the one that the other tests use
        return
    options = ["--front-end-root", newest_frontend()]
    with running_server(install_packs(tmp_path_factory.mktemp("comfyui")), options=options) as started:
        yield started


@pytest.fixture(scope="package")
def shared_frontend(server):
    with running_frontend(server) as frontend:
        yield frontend


@pytest.fixture
def ui(shared_frontend):
    yield shared_frontend
    shared_frontend.page.unroute_all()
    shared_frontend.set(DEFAULTS)
    shared_frontend.clear_toasts()
    errors, shared_frontend.errors = shared_frontend.errors, []
    assert errors == []


@pytest.fixture(scope="package")
def demo(shared_frontend):
    """A function that gives the demo as the frontend saves it, with `changes` to its attention node, number 2."""
    shared_frontend.open(demo_prompt())
    saved = shared_frontend.page.evaluate("JSON.parse(JSON.stringify(app.rootGraph.serialize()))")

    def workflow(**changes):
        copy = deepcopy(saved) | {"id": str(uuid4())}
        (node,) = (node for node in copy["nodes"] if node["type"] == WINNOW)
        node.update(inputs=node["inputs"][:1], properties={}, **changes)
        return copy

    return workflow
