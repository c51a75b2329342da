"""Ten times the nodes take ten times the work, wherever they lie. Work is counted in calls, which no clock disturbs."""

import cProfile
from random import Random

import pytest
from legacy_graphs import SAGE, api_chain, connect, node, subgraph
from legacy_versions import H3, SLA_6

from winnow_attention.migration import migrate_workflow

LOADER = "DiffusionModelLoaderKJ", ["m", "default", False, "auto"]


def placed(count, position, kind=LOADER, **others):
    nodes = [node(index + 1, *kind, pos=position(index)) for index in range(count)]
    return {"nodes": nodes, "links": [], **others}


def each_in_a_group(count):
    groups = [{"bounding": [1000 * index - 50, -100, 900, 900]} for index in range(count)]
    return placed(count, lambda index: [1000 * index, 0], groups=groups)


def promoted(count, shared):
    inner = subgraph("inner", [node(index + 1, H3, SLA_6) for index in range(count)])
    for index in range(count):
        if not (shared and index):
            inner["inputs"].append({"name": f"ratio {index}", "type": "FLOAT", "linkIds": []})
        connect(inner, -10, len(inner["inputs"]) - 1, index + 1, "sparsity_ratio", "FLOAT")
    instance = node(count + 1, "inner", [0.5] * (len(inner["inputs"]) - 1))
    return {"nodes": [instance], "links": [], "definitions": {"subgraphs": [inner]}}


def instances(count):
    inner = subgraph("inner", [node(10**6, H3, SLA_6)], [("sparsity_ratio", "FLOAT", [10**6])])
    nodes = [node(index + 1, "inner", [index / count]) for index in range(count)]
    return {"nodes": nodes, "links": [], "definitions": {"subgraphs": [inner]}}


LAYOUTS = {
    "in one pile": lambda count: placed(count, lambda index: [0, 0]),
    "in a loose pile": lambda count: placed(count, lambda index: [Random(index).random() * 50, index % 7]),
    "patches in a pile": lambda count: placed(count, lambda index: [0, 0], (SAGE, ["auto"])),
    "in a row": lambda count: placed(count, lambda index: [700 * index, 0]),
    "each in a group": each_in_a_group,
    "under piled groups": lambda count: placed(
        count, lambda index: [700 * index, 0], groups=[{"bounding": [0, 0, 1e8, 1e8]}] * count
    ),
    "each promoted": lambda count: promoted(count, shared=False),
    "on one promoted input": lambda count: promoted(count, shared=True),
    "as instances": instances,
    "in a prompt's chain": lambda count: api_chain((H3, {}), *[(SAGE, {"sage_attention": "auto"})] * count),
}


def calls_to_convert(workflow):
    with cProfile.Profile() as profile:
        assert migrate_workflow(workflow).changed
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ten_times_the_nodes_take_ten_times_the_work(layout):
    few, many = (calls_to_convert(LAYOUTS[layout](count)) for count in (40, 400))
    assert many < 12 * few
