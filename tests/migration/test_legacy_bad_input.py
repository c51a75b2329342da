"""Whatever comes in, the result is a consistent graph or a one-line ValueError."""

import copy
import functools
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from legacy_graphs import EXPECTED, FP16, SAGE, fixture, graphs, migrated
from legacy_versions import LEFT, VERSIONS

from winnow_attention.migration import legacy_nodes, migrate_workflow
from winnow_attention.migration.parsing import MAX_NODES
from winnow_attention.migration.rules.table import TABLE

WORKFLOWS = {name: fixture(name) for name in EXPECTED}
SCALARS = [None, True, False, 0, 1, 2, -10, 0.5, 10**400, float("inf"), "", "1", "-1", "a\nb", "auto", FP16, SAGE]
JUNK = [*SCALARS, [], {}, [[]], [None, 1], ["1", 0], {"name": []}, [{"link": 1}]]
NODES = [{}] * (MAX_NODES // 2 + 1)
NOT_WORKFLOWS = {
    "not a ComfyUI workflow": [None, [], "{}", {}, {"nodes": 3}, {"prompt": "a cat"}, {"prompt": {}}, {"1": {}}],
    "levels deep": [{"nodes": functools.reduce(lambda inner, _: [inner], range(5000), [])}],
    "the limit is": [
        {"nodes": NODES * 2},
        {"nodes": NODES, "definitions": {"subgraphs": [{"nodes": NODES}]}},
        dict.fromkeys(range(MAX_NODES + 1), WORKFLOWS["sla_after_backend_api.json"]["1"]),
    ],
}


def places(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [place for key in keys for place in [(value, key), *places(value[key])]]


@pytest.mark.parametrize("cause", NOT_WORKFLOWS)
def test_what_is_not_a_workflow_gets_one_line(cause):
    for value in NOT_WORKFLOWS[cause]:
        with pytest.raises(ValueError, match=rf"^[^\n]*{cause}[^\n]*$"):
            migrate_workflow(value)


@settings(max_examples=150)
@given(st.sampled_from(list(WORKFLOWS)), st.randoms(use_true_random=True))
def test_any_type_and_values_on_a_consistent_graph_give_a_consistent_graph(name, random):
    workflow = copy.deepcopy(WORKFLOWS[name])
    if "nodes" in workflow:
        for node in (node for graph in graphs(workflow) for node in graph["nodes"]):
            if node["type"] in TABLE or random.random() < 0.2:
                node["type"], values, _ = random.choice(VERSIONS + LEFT)
                values = [random.choice(JUNK) if random.random() < 0.05 else value for value in values or []]
                node.update(widgets_values=values[: random.randrange(30)], mode=random.choice([0, 0, 2, 4]))
    else:
        for node in workflow.values():
            if node["class_type"] in TABLE:
                node["class_type"] = random.choice([node["class_type"], random.choice(list(TABLE))])
                node["inputs"][random.choice(list(node["inputs"]))] = random.choice([*SCALARS, ["1", 0]])
    migrated(workflow, core=True)


@settings(max_examples=200)
@given(st.sampled_from(list(WORKFLOWS)), st.randoms(use_true_random=True))
def test_a_damaged_file_gives_json_that_is_fully_migrated_or_a_clear_error(name, random):
    workflow = copy.deepcopy(WORKFLOWS[name])
    for owner, key in random.sample(places(workflow), 8):
        owner[key] = copy.deepcopy(random.choice(JUNK))
    owner, key = random.choice(places(workflow))
    del owner[key]
    before = json.dumps(workflow)
    try:
        result = migrate_workflow(workflow, core=True)
    except ValueError as error:
        assert str(error).startswith(("This is not a ComfyUI workflow", "Its subgraphs contain each other"))
        return
    assert json.dumps(workflow) == before and all(note.isprintable() for note in result.notes)
    assert (json.dumps(result.workflow) == before) == (result.changed == 0)
    assert not legacy_nodes(result.workflow)
