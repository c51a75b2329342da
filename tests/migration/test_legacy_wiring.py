"""Linked and promoted widgets, subgraphs, and chains of patches."""

import pytest
from legacy_graphs import (
    FP16,
    SAGE,
    api_chain,
    chain,
    connect,
    find,
    fixture,
    migrated,
    nearest_inputs,
    node,
    subgraph,
    widgets,
)
from legacy_versions import H3, SLA_6, SLA_10, SOL_8

MODE = "sage_attention"


def linked(node_type, values, name, origin):
    workflow = chain(node(2, node_type, values))
    workflow["nodes"].append(origin)
    connect(workflow, origin["id"], 0, 2, name, "FLOAT")
    return workflow


def values_of(workflow, *ids):
    return [find(workflow, node_id)["widgets_values"] for node_id in ids]


def sage_subgraph(*ids):
    return subgraph("inner", [node(each, SAGE, ["sageattn3", False]) for each in ids], [(MODE, "COMBO", ids)])


def test_a_link_that_means_the_same_moves_to_the_new_input():
    result = migrated(linked(H3, SLA_6, "min_seq_len", node(5, "Maths"))).workflow
    assert [socket["widget"] for socket in find(result, 2)["inputs"]] == [{"name": "min_tokens"}]
    prompt = api_chain(("Maths", {}), ("SolAttnPatch", {"dense_blocks": ["1", 0]}))
    assert nearest_inputs(migrated(prompt).workflow)["dense_layers"] == ["1", 0]


def test_a_primitives_value_wins_over_the_stale_slot_and_its_link_goes():
    workflow = linked(H3, SLA_6, "sparsity_ratio", node(5, "PrimitiveNode", [0.6, "fixed"]))
    workflow["extra"] = {"reroutes": [{"id": 1, "linkIds": [2]}], "linkExtensions": [{"id": 2, "parentId": 1}]}
    result = migrated(workflow)
    assert nearest_inputs(result.workflow)["density"] == 0.4
    assert "outside the node: sparsity_ratio" in result.notes[0]
    assert result.workflow["extra"] == {"reroutes": [{"id": 1, "linkIds": []}], "linkExtensions": []}
    prompt = api_chain(("PrimitiveFloat", {"value": 0.6}), (H3, {"sparsity_ratio": ["1", 0]}))
    assert nearest_inputs(migrated(prompt).workflow)["density"] == 0.4


@pytest.mark.parametrize("origin", [node(5, "Maths", [0.6]), node(5, "PrimitiveNode", [0.6, "randomize"])])
def test_a_node_is_left_if_a_computed_value_needs_converting(origin):
    workflow = linked(H3, SLA_6, "sparsity_ratio", origin)
    result = migrated(workflow)
    assert result.workflow == workflow and "sparsity_ratio needs converting" in result.notes[0]


def test_a_computed_value_without_a_counterpart_loses_its_link():
    result = migrated(linked("SolAttnPatch", SOL_8, "tau", node(5, "Maths")))
    assert result.changed == 1 and len(result.workflow["links"]) == 1


def test_a_node_is_left_if_a_link_enters_an_unknown_input():
    workflow = linked(SAGE, ["auto"], "sigmas", node(5, "BasicScheduler"))
    result = migrated(workflow)
    assert result.workflow == workflow and "linked input sigmas" in result.notes[0]


def test_each_instance_keeps_its_own_promoted_value():
    instances = [node(1, "inner", [FP16]), node(2, "inner", ["disabled"]), node(3, "inner", [])]
    result = migrated(chain(*instances, subgraphs=[sage_subgraph(10, 11)])).workflow
    assert values_of(result, 1, 2, 3) == [["auto"], ["16-bit"], []]
    assert widgets(find(result, 10))["precision"] == widgets(find(result, 11))["precision"] == "auto"
    assert result["definitions"]["subgraphs"][0]["inputs"][1]["label"] == "precision"


def test_a_value_promoted_through_two_subgraphs_is_converted_in_every_copy():
    outer = subgraph("outer", [node(20, "inner", ["disabled"])], [(MODE, "COMBO", [20])])
    quarantine = [{"originalEntry": ["-1", MODE], "hostValue": FP16}]
    instance = node(1, "outer", ["disabled"], widgets_values_named={MODE: "disabled"})
    instance["properties"]["proxyWidgetErrorQuarantine"] = quarantine
    workflow = chain(instance, node(2, "outer", ["disabled"]), subgraphs=[outer, sage_subgraph(10)])
    result = migrated(workflow, prefer_named=False).workflow
    assert values_of(result, 1, 2, 20) == [["auto"], ["16-bit"], ["16-bit"]]
    assert find(result, 1)["widgets_values_named"] == {MODE: "auto"}
    assert find(result, 1)["properties"]["proxyWidgetErrorQuarantine"] == []  # or it would override later edits


def test_a_promoted_widget_without_a_counterpart_does_not_shift_the_others():
    promoted = [("tau", "FLOAT"), ("min_tokens", "INT")]
    inner = subgraph("inner", [node(10, "SolAttnPatch", SOL_8)], [(*each, [10]) for each in promoted])
    outer = subgraph("outer", [node(20, "inner", [1.1, 11])], [(*each, [20]) for each in promoted])
    by_proxy = node(2, "outer", [33, 1.3], properties={"proxyWidgets": [["-1", "min_tokens"], ["-1", "tau"]]})
    result = migrated(chain(node(1, "outer", [1.2, 22]), by_proxy, subgraphs=[inner, outer])).workflow
    assert values_of(result, 20, 1, 2) == [[11], [22], [33]]
    assert find(result, 2)["properties"]["proxyWidgets"] == [["-1", "min_tokens"]]


def without_the_pack(name, node_id, values, **properties):
    """The fixture as a frontend saves it when its old node is missing."""
    workflow = fixture(name)
    find(workflow, node_id).update(widgets_values=values)
    find(workflow, node_id)["properties"].update(properties)
    return workflow


DROPPED = [  # a node that the frontend takes values from, what it leaves there, and what it takes
    ("promoted_ui.json", 9, [], {"sparsity_ratio": 0.6, "min_seq_len": 2048}),
    ("promoted_with_sampler_ui.json", 7, [1, 20, 4.5], {"sparsity_ratio": 0.6}),
    ("primitives_ui.json", 51, [], {"value": 3000, "control_after_generate": "fixed"}),
]


@pytest.mark.parametrize(("name", "node_id", "values", "dropped"), DROPPED)
def test_values_that_the_browser_kept_convert_as_the_original_file_does(name, node_id, values, dropped):
    workflow = without_the_pack(name, node_id, values, winnow_kept_values=dropped)
    assert migrated(workflow) == migrated(fixture(name))


@pytest.mark.parametrize(("name", "node_id", "values", "dropped"), DROPPED)
def test_a_node_whose_values_were_dropped_is_left_and_the_note_says_to_reopen_the_file(name, node_id, values, dropped):
    workflow = without_the_pack(name, node_id, values)
    result = migrated(workflow, keep={SAGE})
    assert (result.workflow, result.left) == (workflow, 1) and "Reopen the original file" in result.notes[0]


def test_a_promoted_widget_that_had_no_value_of_its_own_gets_the_inner_nodes():
    workflow = without_the_pack(
        "promoted_ui.json", 9, [], winnow_kept_values={"sparsity_ratio": None, "min_seq_len": 9}
    )
    assert values_of(migrated(workflow).workflow, 9) == [[0.125, 9]]


@pytest.mark.parametrize(("prefer_named", "density"), [(True, 0.3), (False, 0.4)])
def test_an_instances_list_and_named_values_are_read_as_the_frontend_reads_them(prefer_named, density):
    workflow = fixture("promoted_ui.json")
    find(workflow, 9)["widgets_values_named"] = {"sparsity_ratio": 0.7, "min_seq_len": 2048}
    instance = find(migrated(workflow, prefer_named=prefer_named).workflow, 9)
    assert instance["widgets_values"] == [*instance["widgets_values_named"].values()] == [density, 2048]


def test_an_old_style_promotion_follows_the_converted_widget():
    views = {"proxyWidgets": [["10", "allow_compile"], ["10", MODE]]}
    inner = subgraph("inner", [node(10, SAGE, ["disabled", False])])
    result = migrated(chain(node(1, "inner", [True, FP16], properties=views), subgraphs=[inner])).workflow
    assert (find(result, 1)["properties"], *values_of(result, 1)) == ({"proxyWidgets": [["10", "precision"]]}, ["auto"])


def test_an_old_style_promotion_that_the_frontend_has_set_aside_is_converted_and_promoted_again():
    aside = [{"originalEntry": ["10", MODE], "hostValue": FP16}, {"originalEntry": ["10", "allow_compile"]}]
    inner = subgraph("inner", [node(10, SAGE, ["disabled", False]), node(11, "Other")], [("steps", "INT", [11])])
    instance = node(1, "inner", [20], properties={"proxyWidgetErrorQuarantine": aside})
    result = migrated(chain(instance, subgraphs=[inner])).workflow
    converted = find(result, 1)
    assert converted["widgets_values"] == [20, "auto"]
    assert converted["properties"] == {"proxyWidgetErrorQuarantine": []}
    assert result["definitions"]["subgraphs"][0]["inputs"][2]["label"] == find(result, 10)["inputs"][1]["name"]


def test_an_input_shared_with_another_kind_of_node_is_not_rewritten():
    def workflow(*modes):
        inner = subgraph("inner", [node(10, "Other"), node(11, SAGE, ["disabled"])], [(MODE, "COMBO", [10, 11])])
        return chain(*(node(index, "inner", [mode]) for index, mode in enumerate(modes, 1)), subgraphs=[inner])

    result = migrated(workflow(FP16, FP16)).workflow
    assert values_of(result, 1, 2) == [[FP16], [FP16]] and nearest_inputs(result)["precision"] == "auto"
    result = migrated(workflow(FP16, "disabled"))
    assert values_of(result.workflow, 1, 2) == [[FP16, "auto"], ["disabled", "16-bit"]]
    assert "each use keeps its own value: precision" in result.notes[0]


def test_two_different_old_nodes_on_one_promoted_input_each_follow_it_in_their_own_way():
    nodes = [node(10 + n, H3, [*SLA_10, "Off", False, True, on]) for n, on in enumerate(("comfy_kitchen", "triton"))]
    inner = subgraph("inner", nodes, [("use_int8_qk", "BOOLEAN", [10, 11])])
    result = migrated(chain(node(1, "inner", [True]), node(2, "inner", [False]), subgraphs=[inner])).workflow
    assert values_of(result, 1, 2) == [["auto"], ["16-bit"]] and widgets(find(result, 10))["precision"] == "auto"


def test_an_input_with_no_value_gives_all_of_its_widgets_that_of_the_first():
    instances = [node(20, "inner", ["disabled"]), node(21, "inner", [FP16])]
    outer = subgraph("outer", instances, [(MODE, "COMBO", [20, 21])])
    result = migrated(chain(node(1, "outer", []), subgraphs=[outer, sage_subgraph(10)])).workflow
    assert values_of(result, 20, 21) == [["16-bit"], ["16-bit"]]


@pytest.mark.parametrize(("dtype", "loader_type"), [("default", "UNETLoader"), ("bf16", "DiffusionModelLoaderKJ")])
def test_a_split_loaders_promoted_widgets_go_to_the_new_loader_or_to_winnow(dtype, loader_type):
    loader = node(10, "DiffusionModelLoaderKJ", ["stale", dtype, "default", False, "disabled", False])
    inner = subgraph("inner", [loader], [("model_name", "COMBO", [10]), (MODE, "COMBO", [10])])
    result = migrated(
        chain(node(1, "inner", ["a", "disabled"]), node(2, "inner", ["b", FP16]), subgraphs=[inner])
    ).workflow
    assert values_of(result, 1, 2) == [["a", "16-bit"], ["b", "auto"]]
    assert find(result, 10)["type"] == loader_type and nearest_inputs(result)["precision"] == "auto"
    assert result["last_node_id"] == result["definitions"]["subgraphs"][0]["state"]["lastNodeId"] == 100


def test_subgraphs_that_contain_each_other_or_unfold_past_the_limits_are_refused():
    first = subgraph("first", [node(10, SAGE, ["auto"]), node(11, "second", ["auto"])], [(MODE, "COMBO", [10, 11])])
    second = subgraph("second", [node(20, "first", ["auto"]), node(21, SAGE, ["auto"])], [(MODE, "COMBO", [20])])
    deep = [subgraph(f"s{n}", [node(20, f"s{n - 1}")]) for n in range(400)]
    doubling = [subgraph(f"s{n}", [node(20, f"s{n - 1}"), node(21, f"s{n - 1}")]) for n in range(60)]
    for subgraphs, cause in (([first, second], "contain each other"), (deep, "levels deep"), (doubling, "the limit")):
        with pytest.raises(ValueError, match=cause):
            migrated(chain(node(1, subgraphs[-1]["id"]), subgraphs=subgraphs))


def test_a_dense_patch_serves_a_later_sparse_one_and_never_undoes_an_earlier_one():
    inner = subgraph("inner", [node(10, SAGE, ["disabled"])])
    nodes = [node(1, SAGE, ["auto"]), node(2, H3, SLA_6), node(3, "LoraLoaderModelOnly"), node(4, "inner")]
    result = migrated(chain(*nodes, node(5, SAGE, ["auto"]), subgraphs=[inner]))
    assert [find(result.workflow, node_id)["mode"] for node_id in (1, 2, 10, 5)] == [0, 0, 4, 4]
    assert "A later node switches sparsity on" in result.notes[0]
    assert sum("bypassed" in note for note in result.notes) == 2
    assert find(migrated(chain(node(2, H3, SLA_6, mode=4), node(5, SAGE, ["auto"]))).workflow, 5)["mode"] == 0


def test_each_use_of_a_subgraph_is_on_a_chain_of_its_own():
    def workflow(inner, *after):
        """One instance comes after a sparse patch, and another, with the nodes `after` it, does not."""
        graph = chain(node(3, "inner"), *after, subgraphs=[subgraph("inner", [inner])])
        graph["nodes"] += [node(1, H3, SLA_6), node(2, "inner")]
        connect(graph, 1, 0, 2)
        return graph

    assert find(migrated(workflow(node(10, "LoraLoaderModelOnly"), node(4, SAGE, ["auto"]))).workflow, 4)["mode"] == 0
    assert find(migrated(workflow(node(10, SAGE, ["disabled"]))).workflow, 10)["mode"] == 4
    result = migrated(workflow(node(10, SAGE, ["auto"])))
    assert find(result.workflow, 10)["type"] == SAGE and "the others need it" in result.notes[1]


def test_a_proxy_of_a_proxy_and_a_proxy_of_a_primitive_give_the_outermost_value():
    inner = subgraph("inner", [node(10, H3, SLA_6)])
    inner["nodes"].append(node(11, "PrimitiveInt", [0, "fixed"]))
    connect(inner, 11, 0, 10, "dense_last_steps", "INT")
    proxies = {"proxyWidgets": [["10", "sparsity_ratio"], ["11", "value"]]}
    outer = subgraph("outer", [node(20, "inner", [0.5, 2], properties=proxies)])
    instance = node(1, "outer", [0.75], properties={"proxyWidgets": [["20", "10: sparsity_ratio"]]})
    result = migrated(chain(instance, subgraphs=[inner, outer]))
    assert find(result.workflow, 1)["properties"] == {"proxyWidgets": [["20", "10: density"]]}
    assert values_of(result.workflow, 1) == [[0.25]] and "is 0.25, as before" in result.notes[0]
    assert widgets(find(result.workflow, 10))["dense_steps"] == "-2, -1"


@pytest.mark.parametrize(("count", "words"), [(2, "is 0.8 or 0.9,"), (6, "is between 0.4 and 0.9,")])
def test_the_note_gives_the_densities_of_the_uses_and_not_the_unused_one_inside(count, words):
    inner = subgraph("inner", [node(10, H3, [0.95, *SLA_6[1:]])], [("sparsity_ratio", "FLOAT", [10])])
    instances = [node(index, "inner", [index / 10]) for index in range(1, count + 1)]
    assert words in migrated(chain(*instances, subgraphs=[inner])).notes[0]


def test_a_muted_primitive_leaves_the_value_to_the_widget():
    for name, new, value in (("min_seq_len", "min_tokens", 8000), ("sparsity_ratio", "density", 0.1)):
        for origin in ("PrimitiveFloat", "Maths")[: 1 + (new == "min_tokens")]:
            result = migrated(linked(H3, SLA_6, name, node(5, origin, [1], mode=2)))
            assert nearest_inputs(result.workflow)[new] == value


def test_uses_that_differ_and_have_no_saved_values_are_left_for_a_frontend_to_fill_in():
    workflow = fixture("two_uses_ui.json")
    assert values_of(migrated(workflow).workflow, 7, 8) == [
        [1, 20, False, 4.5, 0.7, "16-bit"],
        [2, 10, True, 3, 1, "auto"],
    ]
    find(workflow, 8).update(widgets_values=[], properties={})
    result = migrated(workflow)
    assert result.workflow == workflow and "convert it there" in result.notes[0]


def test_a_value_that_was_set_aside_for_a_node_that_pasting_has_renumbered_is_not_ignored():
    aside = [{"originalEntry": ["7", MODE], "reason": "missingSourceWidget", "hostValue": "disabled"}]
    instance = node(1, "inner", properties={"proxyWidgetErrorQuarantine": aside})
    result = migrated(chain(instance, subgraphs=[subgraph("inner", [node(10, SAGE, ["auto"])])]))
    assert result.changed == 0 and "Reopen the original file" in result.notes[0]


@pytest.mark.parametrize(("values", "converted"), [([], ["16-bit"]), ([20], None)])
def test_a_proxy_is_promoted_beside_values_that_were_dropped_only_if_no_other_would_be_lost(values, converted):
    promoted = [("strength", "FLOAT", [11]), ("steps", "INT", [11])]
    inner = subgraph("inner", [node(10, SAGE, ["auto"]), node(11, "Other")], promoted)
    aside = [{"originalEntry": ["10", MODE], "hostValue": "disabled"}]
    instance = node(1, "inner", values, properties={"previewExposures": [], "proxyWidgetErrorQuarantine": aside})
    result = migrated(chain(instance, subgraphs=[inner]))
    assert (result.changed, *values_of(result.workflow, 1)) == (bool(converted), converted or values)


def test_a_shared_promoted_widget_is_not_converted_under_a_node_that_is_left():
    inner = sage_subgraph(10, 11)
    inner["nodes"][1]["outputs"].append({"name": "extra", "links": []})
    connect(inner, 11, 1, -20)
    workflow = chain(node(1, "inner", [FP16]), subgraphs=[inner])
    result = migrated(workflow)
    assert result.workflow == workflow and "shares a promoted widget" in result.notes[0]


def test_a_chain_is_followed_through_set_and_get_nodes():
    for name, mode in (("model", 4), ("another", 0)):
        workflow = chain(node(3, "GetNode", [name]), node(4, SAGE, ["disabled"]))
        workflow["nodes"] += [node(1, H3, SLA_6), node(2, "SetNode", ["model"])]
        connect(workflow, 1, 0, 2)
        assert find(migrated(workflow).workflow, 4)["mode"] == mode


def test_a_bypassed_subgraph_only_passes_its_model_on():
    inner = subgraph("inner", [node(10, H3, SLA_6)])
    for before, mode in (([], 0), ([node(1, H3, SLA_6)], 4)):
        workflow = chain(*before, node(2, "inner", mode=4), node(3, SAGE, ["auto"]), subgraphs=[inner])
        assert find(migrated(workflow).workflow, 3)["mode"] == mode


def test_a_clash_with_a_node_that_is_converted_at_another_time_is_noted():
    sage = (SAGE, {MODE: FP16})
    for workflow in (chain(node(1, H3, SLA_6), node(2, SAGE, [FP16])), api_chain((H3, {}), sage)):
        first = migrated(workflow, keep={H3})
        assert "switches its sparsity off" in migrated(first.workflow).notes[0]
    first = migrated(api_chain(sage, (H3, {})), keep={H3})
    assert "sparsity off" not in migrated(first.workflow).notes[0]


def test_an_unquantised_patch_after_a_quantised_one_is_noted():
    for mode in (FP16, "disabled"):
        notes = migrated(chain(node(1, SAGE, [mode]), node(2, "PatchFlashAttentionKJ", [False]))).notes
        assert ("still makes attention 8-bit" in notes[1]) == (mode == FP16)


def test_a_prompt_is_rewired_past_dense_patches_that_follow_a_sparse_one():
    prompt = api_chain(("UNETLoader", {}), (H3, {}), (SAGE, {MODE: "disabled"}), (SAGE, {MODE: "auto"}))
    assert migrated(prompt).workflow["5"]["inputs"]["model"] == ["2", 0]


def test_the_branches_of_a_switch_stay_apart():
    workflow = chain(node(1, "UNETLoader"), node(2, H3, SLA_6), node(4, "ComfySwitchNode"))
    workflow["nodes"].append(node(3, SAGE, ["auto"]))
    connect(workflow, 1, 0, 3)
    connect(workflow, 3, 0, 4, "on_false")
    result = migrated(workflow).workflow
    assert result["links"] == workflow["links"] and find(result, 3)["mode"] == 0
    assert [widgets(find(result, node_id))["sparsity"] for node_id in (2, 3)] == [True, False]


def test_a_node_in_a_group_node_is_left_with_the_fix():
    workflow = chain() | {"extra": {"groupNodes": {"Speed": {"nodes": [{"index": 0, "type": SAGE}]}}}}
    assert "convert the group" in migrated(workflow).notes[0]
