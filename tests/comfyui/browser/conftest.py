"""One server, and one page for each frontend: the one that ComfyUI pins, and the newest release."""

from copy import deepcopy
from uuid import uuid4

import pytest

from .frontend import newest_frontend, running_frontend
from .workflows import DEFAULTS, MISSING, WINNOW, demo_prompt


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Without --all, only the tests marked `both_frontends` run on the newest."""
    for item in items:
        on_newest = hasattr(item, "callspec") and item.callspec.params.get("shared_frontend") == "newest"
        if on_newest and not item.get_closest_marker("both_frontends"):
            item.add_marker(pytest.mark.exhaustive)


@pytest.fixture(scope="package", params=["pinned", "newest"])
def shared_frontend(request, server):
    with running_frontend(server, newest_frontend() if request.param == "newest" else None) as frontend:
        yield frontend


@pytest.fixture
def ui(shared_frontend):
    yield shared_frontend
    if shared_frontend.dialog.count():
        shared_frontend.answer("Cancel")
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
        node.pop("widgets_values_named", None)  # or the newest frontend would ignore a changed list
        node.update(inputs=node["inputs"][:1], properties={}, **changes)
        return copy

    return workflow


@pytest.fixture
def legacy(demo):
    """The demo with an old node that is not installed, at density 0.5."""
    return demo(type=MISSING, widgets_values=[0.5, "64", 0, 0, True, True, ""])
