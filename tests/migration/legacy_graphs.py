"""Builds small workflows, and reads migrated ones as the frontend does."""

import copy
import json
from itertools import pairwise
from pathlib import Path

from winnow_attention.migration import migrate_workflow
from winnow_attention.migration.rules.target import DEFAULTS

FIXTURES = Path(__file__).parents[1] / "fixtures" / "legacy"
EXPECTED = json.loads((FIXTURES / "expected.json").read_text(encoding="utf-8"))
LINK_FIELDS = ("id", "origin_id", "origin_slot", "target_id", "target_slot", "type")
SAGE, FP16 = "PathchSageAttentionKJ", "sageattn_qk_int8_pv_fp16_cuda"


def fixture(name):
    return json.loads((FIXTURES / name).read_text(encoding="utf-8"))


def node(node_id, node_type, values=None, **fields):
    made = {"id": node_id, "type": node_type, "pos": [400 * node_id, 0], "size": [300, 200], "flags": {}, "order": 0}
    made |= {"mode": 0, "inputs": [], "outputs": [{"name": "MODEL", "type": "MODEL", "links": []}], "properties": {}}
    return made | ({} if values is None else {"widgets_values": values}) | fields


def connect(graph, origin_id, origin_slot, target_id, name="model", kind="MODEL"):
    """Any input but a MODEL is a widget. The subgraph's own ends are -10 and -20."""
    link_id = graph.get("first_link", 1) + len(graph["links"])
    nodes = {each["id"]: each for each in graph["nodes"]}
    if origin_id == -10:
        graph["inputs"][origin_slot]["linkIds"].append(link_id)
    else:
        nodes[origin_id]["outputs"][origin_slot]["links"].append(link_id)
    if target_id == -20:
        slot = 0
        graph["outputs"][0]["linkIds"].append(link_id)
    else:
        slot = len(nodes[target_id]["inputs"])
        widget = {} if kind == "MODEL" else {"widget": {"name": name}}
        nodes[target_id]["inputs"].append({"name": name, "type": kind, "link": link_id} | widget)
    link = [link_id, origin_id, origin_slot, target_id, slot, kind]
    graph["links"].append(dict(zip(LINK_FIELDS, link, strict=True)) if "name" in graph else link)


def chain(*nodes, subgraphs=()):
    """Each node's model goes to the next, and the last one's to a sampler with id 99."""
    nodes = [*nodes, node(99, "KSampler")]
    graph = {"last_node_id": 99, "last_link_id": 90, "nodes": nodes, "links": [], "version": 0.4}
    for origin, target in pairwise(nodes):
        connect(graph, origin["id"], 0, target["id"])
    return graph | ({"definitions": {"subgraphs": list(subgraphs)}} if subgraphs else {})


def subgraph(name, nodes, promoted=()):
    """A chain of `nodes`. `promoted` holds (input name, type, ids of the nodes whose widget of that name it feeds)."""
    inputs = [{"name": each, "type": kind, "linkIds": []} for each, kind, *_ in [("model", "MODEL"), *promoted]]
    graph = {"id": name, "name": name, "first_link": 100 * nodes[0]["id"], "nodes": nodes, "links": []}
    graph |= {"state": {"lastNodeId": 99, "lastLinkId": 90}, "inputs": inputs}
    graph["outputs"] = [{"name": "MODEL", "type": "MODEL", "linkIds": []}]
    ids = [-10, *(each["id"] for each in nodes), -20]
    for origin, target in pairwise(ids):
        connect(graph, origin, 0, target)
    for slot, (widget, kind, targets) in enumerate(promoted, 1):
        for target in targets:
            connect(graph, -10, slot, target, widget, kind)
    return graph


def api_chain(*nodes):
    """From (class_type, inputs) pairs, with ids from 1."""
    prompt = {}
    for index, (class_type, inputs) in enumerate([*nodes, ("KSampler", {})], 1):
        model = {"model": [str(index - 1), 0]} if index > 1 else {}
        prompt[str(index)] = {"class_type": class_type, "inputs": inputs | model}
    return prompt


def graphs(workflow):
    return [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]


def links(graph):
    listed = (link if isinstance(link, dict) else dict(zip(LINK_FIELDS, link, strict=True)) for link in graph["links"])
    return {link["id"]: link for link in listed}


def find(workflow, node_id):
    return next(each for graph in graphs(workflow) for each in graph["nodes"] if each["id"] == node_id)


def widgets(winnow):
    assert winnow["type"] == "WinnowAttention"
    return dict(zip(DEFAULTS, winnow["widgets_values"], strict=True))


def nearest_inputs(workflow):
    """The inputs of the WinnowAttention that feeds the sampler, with an instance's promoted values."""
    if "nodes" not in workflow:
        sampler = next(each for each in workflow.values() if each["class_type"] == "KSampler")
        winnow = workflow[sampler["inputs"]["model"][0]]
        assert winnow["class_type"] == "WinnowAttention"
        return winnow["inputs"]
    sampler = next(each for each in workflow["nodes"] if each["type"] == "KSampler")
    outer = find(workflow, links(workflow)[sampler["inputs"][0]["link"]]["origin_id"])
    for inner in graphs(workflow)[1:]:
        if inner["id"] == outer["type"]:
            winnow = inner["nodes"][-1]
            slots = {socket["name"]: links(inner)[socket["link"]]["origin_slot"] for socket in winnow["inputs"][1:]}
            return widgets(winnow) | {name: outer["widgets_values"][slot - 1] for name, slot in slots.items()}
    return widgets(outer)


def assert_consistent(workflow):
    """Ids are unique, and each link and its two ends name each other."""
    if "nodes" not in workflow:
        origins = [value[0] for each in workflow.values() for value in each["inputs"].values() if type(value) is list]
        assert set(origins) <= set(workflow)
        return
    for graph in graphs(workflow):
        nodes, by_id = graph["nodes"], links(graph)
        assert len({each["id"] for each in nodes}) == len(nodes) and len(by_id) == len(graph["links"])
        leaving = [(i, -10, n) for n, socket in enumerate(graph.get("inputs", [])) for i in socket["linkIds"]]
        entering = [(i, -20, n) for n, socket in enumerate(graph.get("outputs", [])) for i in socket["linkIds"]]
        for each in nodes:
            leaving += [(i, each["id"], n) for n, socket in enumerate(each["outputs"]) for i in socket["links"]]
            entering += [(socket["link"], each["id"], n) for n, socket in enumerate(each["inputs"]) if socket["link"]]
        assert sorted(leaving) == sorted((i, link["origin_id"], link["origin_slot"]) for i, link in by_id.items())
        assert sorted(entering) == sorted((i, link["target_id"], link["target_slot"]) for i, link in by_id.items())


def migrated(workflow, **options):
    """Migrate, and check what holds for every migration."""
    before = copy.deepcopy(workflow)
    result = migrate_workflow(workflow, **options)
    assert workflow == before
    assert_consistent(result.workflow)
    assert len(result.notes) >= result.changed and all(note.isprintable() for note in result.notes)
    again = migrate_workflow(result.workflow, **options)
    assert (json.dumps(again.workflow), again.changed) == (json.dumps(result.workflow), 0)
    return result
