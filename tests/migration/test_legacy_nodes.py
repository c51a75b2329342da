"""What each old node becomes."""

import json
from itertools import combinations

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from legacy_graphs import EXPECTED, FP16, SAGE, api_chain, chain, find, fixture, migrated, nearest_inputs, node
from legacy_versions import FUN_11, FUN_PACK, H3, LEFT, ROCM, SLA_6, SLA_10, SOL_8, VERSIONS

from winnow_attention.migration import legacy_nodes, migrate_workflow, parse_aliases
from winnow_attention.migration.rules.table import TABLE
from winnow_attention.migration.rules.unconverted import NO_COUNTERPART
from winnow_attention.sampling.index_list import IndexList

KJ_LOADER = "DiffusionModelLoaderKJ"


def indices(text):
    return {index for low, high in IndexList.parse(text, "list").ranges for index in range(low, high + 1)}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_saved_workflow_gives_the_values_due_and_keeps_its_other_nodes(name):
    workflow, expected = fixture(name), EXPECTED[name]
    result = migrated(workflow, core=True)
    inputs = nearest_inputs(result.workflow)
    for key, value in expected["inputs"].items():
        if key.startswith("dense_"):
            assert indices(inputs[key]) == indices(value)
        else:
            assert inputs[key] == pytest.approx(value, abs=1e-6)
    assert list(legacy_nodes(workflow)) == expected["legacy_ids"] and not legacy_nodes(result.workflow)
    assert result.changed == len(result.notes) == len(expected["legacy_ids"])
    for old in workflow.get("nodes", []):
        if old["type"] in ("KSampler", "CLIPTextEncode", "UNETLoader"):
            assert find(result.workflow, old["id"]) == old


def test_each_version_of_each_node_converts(subtests):
    assert {case[0] for case in VERSIONS + LEFT} == {*TABLE, *NO_COUNTERPART}
    for node_type, values, expected in VERSIONS:
        with subtests.test(node_type, values=values):
            result = migrated(chain(node(2, node_type, values)), core=True)
            inputs = nearest_inputs(result.workflow)
            assert {name: inputs[name] for name in expected} == expected
            assert "ignored" not in result.notes[0]


@pytest.mark.parametrize(("node_type", "values", "reason"), LEFT)
def test_a_node_without_a_faithful_counterpart_is_left_with_the_reason(node_type, values, reason):
    workflow = chain(node(2, node_type, values, title="My\n<b>patch</b>"))
    result = migrated(workflow, core=True)
    assert (result.workflow, result.changed, legacy_nodes(workflow)) == (workflow, 0, {})
    (note,) = result.notes
    assert note.startswith(f'Node 2 "My <b>patch</b>" ({node_type}) is left as it is: ') and reason in note


def test_every_quantised_backend_becomes_auto_as_int8_would_be_slower_on_an_rtx_card():
    converted = (migrated(chain(node(2, node_type, values)), core=True) for node_type, values, _ in VERSIONS)
    assert {nearest_inputs(result.workflow)["precision"] for result in converted} == {"auto", "16-bit"}


@pytest.mark.parametrize(("least", "noted"), [(4096, True), (8192, False)])
def test_the_note_says_when_a_carried_min_tokens_is_too_low_to_pay(least, noted):
    (note,) = migrated(api_chain(("SolAttnPatch", {"min_tokens": least}))).notes
    assert ("faster with min_tokens at 8192" in note) == noted


def test_the_note_says_what_differs():
    (note,) = migrated(chain(node(2, ROCM, [*SLA_10[:9], True, True, True]))).notes
    assert all(words in note for words in ("What differs", "stabilize_motion", "h3_cache", "15%"))


@pytest.mark.parametrize(
    ("words", "node_type", "with_them", "without"),
    [
        ("dense steps", "SolAttnPatch", SOL_8, [*SOL_8[:4], False]),
        ("dense steps", H3, [*SLA_10, "Off", False, True], [*SLA_10, "Off", False, False]),
        ("dense steps", "H3SparseAttentionAdvanced", [0.3], [0.3, 0, 1, 0, 1, "BF16 Triton"]),
        ("now protected", "SolAttentionPatch", [True, 1.0], [True, 1.0, "triton", 0, 1, 0, 0, "", "exact_kv"]),
        ("H3 only", FUN_PACK, FUN_11, [*FUN_11[:3], "sage"]),
    ],
)
def test_the_note_names_what_the_old_node_did_not_do(words, node_type, with_them, without):
    notes = [migrated(chain(node(2, node_type, values))).notes[0] for values in (with_them, without)]
    assert [words in note for note in notes] == [True, False]


def test_an_api_prompt_gets_the_defaults_that_it_ran_with():
    inputs = nearest_inputs(migrated(api_chain((ROCM, {"sparsity_ratio": "0.75", "unheard_of": 1}))).workflow)
    assert (inputs["density"], inputs["dense_steps"], inputs["protect"]) == (0.25, "-1", "text and audio")


def test_values_by_name_are_read_where_there_is_no_list_or_its_order_is_unknown():
    named = {"sage_attention": FP16}
    for values, by_name in ((named, None), (None, named), ([7, FP16], named)):
        saved = node(2, SAGE, values, widgets_values_named=by_name)
        assert nearest_inputs(migrated(chain(saved)).workflow)["precision"] == "auto"


@pytest.mark.parametrize(("options", "precision"), [({}, "auto"), ({"prefer_named": False}, "16-bit")])
def test_a_list_and_named_values_that_disagree_are_read_as_the_frontend_reads_them(options, precision):
    saved = node(2, SAGE, ["disabled", False, "removed"], widgets_values_named={"sage_attention": FP16})
    result = migrated(chain(saved), **options)
    assert find(result.workflow, 2)["widgets_values_named"] == nearest_inputs(result.workflow)
    assert nearest_inputs(result.workflow)["precision"] == precision
    assert "two values for sage_attention" in result.notes[0] and "past the first 2" in result.notes[0]


@pytest.mark.parametrize(
    ("workflow", "phrases"),
    [
        (fixture("promoted_ui.json"), ["ComfyUI-PlagueKind-Nodes is not installed", "becomes Winnow Attention"]),
        (fixture("promoted_ui.json"), ["is 0.4, as before", "similar picture and speed"]),
        (chain(node(2, "SolAttnPatch", SOL_8)), ["quality balanced", "the picture and the speed will change"]),
        (chain(node(2, SAGE, ["auto"])), ["picture stays nearly the same", "you can now switch sparsity on"]),
        (chain(node(2, SAGE, ["auto"])), ["at a similar speed"]),
        (chain(node(2, SAGE, ["disabled"])), ["the picture and the speed do not change"]),
    ],
)
def test_the_note_says_what_is_missing_what_it_becomes_and_what_to_expect(workflow, phrases):
    note = migrated(workflow, installed=()).notes[-1]
    assert [phrase for phrase in phrases if phrase not in note] == []
    assert not any(
        "not installed" in note for note in migrated(workflow).notes + migrated(workflow, installed=TABLE).notes
    )


@pytest.mark.parametrize(
    ("node_type", "noted"),
    [
        *[(name, True) for name in ("MiniMaxH3SparkAttentionSM89", "MiniMaxLowVRAMAttention", "SolAttnVideoPatch")],
        *[(name, False) for name in ("SelfAttentionGuidance", "UNetSelfAttentionMultiply", "AttentionCouplePPM")],
        *[(name, False) for name in ("Sage_KSampler", "WinnowAttention", "ModelAttentionBackend")],
    ],
)
def test_an_unknown_node_gets_a_note_if_its_id_suggests_an_attention_patch(node_type, noted):
    for workflow in (chain(node(1, "UNETLoader"), node(2, node_type)), api_chain(("UNETLoader", {}), (node_type, {}))):
        result = migrated(workflow)
        assert (result.workflow, result.left, len(result.notes)) == (workflow, noted, noted)
        assert migrated(workflow, keep={node_type}).notes == []


@pytest.mark.parametrize(
    ("node_type", "title", "stays"),
    [
        (SAGE, "Patch Sage Attention KJ", False),
        ("LTX2MemoryEfficientSageAttentionPatch", "LTX2 Mem Eff Sage Attention Patch", False),
        ("SolAttnMiniMax", "Patch Sol-Attn (MiniMax)", False),
        ("BlockSparseAttention", "Model Sparse Attention", False),
        (SAGE, "Patch Sage Attention KJ (high noise)", True),
        (SAGE, "Patch Sage Attention KJ 高", True),
    ],
)
def test_only_a_title_that_the_user_gave_stays(node_type, title, stays):
    converted = find(migrated(chain(node(2, node_type, title=title)), core=True).workflow, 2)
    assert (converted["type"], converted.get("title")) == ("WinnowAttention", title if stays else None)
    prompt = {"1": {"class_type": node_type, "inputs": {}, "_meta": {"title": title}}}
    assert migrated(prompt, core=True).workflow["1"]["_meta"]["title"] == (title if stays else "Winnow Attention")


def covers(one, other):
    """A title bar is 30 high, above the position. A collapsed node is only that, and up to 200 wide."""

    def spans(each):
        (x, y), (width, height) = each["pos"], (200, 0) if each["flags"].get("collapsed") else each["size"]
        return (x, x + width), (y - 30, y + height)

    return all(a[0] < b[1] and b[0] < a[1] for a, b in zip(spans(one), spans(other), strict=True))


@settings(max_examples=25)
@given(st.sets(st.tuples(st.integers(0, 4), st.integers(0, 6)), min_size=2), st.randoms())
def test_converted_nodes_cover_no_neighbour_and_stay_in_their_group(spots, random):
    nodes = [
        node(index, random.choice([SAGE, "Other"]), ["auto"], pos=[290 * column, 130 * row], size=[270, 82])
        for index, (column, row) in enumerate(sorted(spots), 1)
    ]
    workflow = {"nodes": nodes, "links": [], "groups": [{"bounding": [-10, -40, 580, 910]}]}
    after = migrated(workflow).workflow["nodes"]
    assert not any(covers(*pair) for pair in combinations(after, 2))
    for old, new in zip(nodes, after, strict=True):
        assert new == old or old["type"] == SAGE
        width, height = (200, 0) if new["flags"].get("collapsed") else new["size"]
        x, y = new["pos"][0] + width / 2, new["pos"][1] + (height - 30) / 2
        assert (-10 <= x < 570 and -40 <= y < 870) == (old["pos"][0] < 570)


@pytest.mark.parametrize("mode", [0, 2, 4])
def test_a_node_keeps_its_mode_fields_and_key_order_and_records_what_it_was(mode):
    properties = {"cnr_id": "comfyui-kjnodes", "ver": "1", "Node name for S&R": SAGE, "mine": 1}
    old = node(2, SAGE, ["auto"], mode=mode, properties=properties, title="Fast", unknown={"b": 1, "a": 2})
    workflow = {"zebra": [1]} | chain(old)
    result = migrated(workflow).workflow
    new = find(result, 2)
    assert (list(result), list(new)) == (list(workflow), list(old))
    assert {key for key in old if json.dumps(old[key]) != json.dumps(new[key])} == {
        "type",
        "size",
        "properties",
        "widgets_values",
    }
    record = {"type": SAGE, "widgets_values": ["auto"], "cnr_id": "comfyui-kjnodes", "ver": "1"}
    assert new["properties"] == {"Node name for S&R": "WinnowAttention", "mine": 1, "winnow_migrated_from": record}


def test_a_prompt_body_keeps_its_other_fields_and_gains_meta():
    prompt = api_chain(("UNETLoader", {}), (SAGE, {"sage_attention": "auto"}))
    body = migrate_workflow({"client_id": "me", "prompt": prompt}).workflow
    record = {"type": SAGE, "inputs": prompt["2"]["inputs"]}
    assert body["client_id"] == "me"
    assert body["prompt"]["2"]["_meta"] == {"title": "Winnow Attention", "winnow_migrated_from": record}


def test_core_and_kept_types_are_left_without_a_note():
    workflow = fixture("sla_after_backend_api.json")
    assert migrated(workflow).workflow["20:3"] == workflow["20:3"]
    result = migrated(workflow, keep={H3})
    assert (result.workflow, result.notes) == (workflow, [])


def test_an_alias_converts_a_fork_unless_that_is_installed():
    workflow, aliases = chain(node(2, "My Sage", ["auto"])), {"My Sage": SAGE}
    assert migrated(workflow).changed == migrated(workflow, aliases=aliases, keep={"My Sage"}).changed == 0
    assert migrated(workflow, aliases=aliases, keep={SAGE}).changed == 1
    assert legacy_nodes(workflow, aliases) == {"My Sage": ("sageattention",)}


def test_an_alias_matches_an_id_that_the_frontend_has_stripped_of_markup():
    for node_type in ("Sage & Co", "Sage  Co"):
        assert migrated(chain(node(2, node_type, ["auto"])), aliases=parse_aliases(f"Sage & Co = {SAGE}")).changed == 1


def test_an_id_in_the_wrong_case_gets_the_alias_to_write():
    for node_type, aliases in (("H3Turbo", {"h3turbo": H3}), ("H3SlaAttention", {})):
        result = migrated(chain(node(2, node_type, SLA_6)), aliases=aliases)
        assert result.left == 1 and f"add the alias '{node_type} = {H3}'" in result.notes[0]


def test_only_nodes_that_run_need_their_kernel_package():
    assert legacy_nodes(chain(node(1, SAGE, ["disabled"]), node(2, SAGE, ["auto"], mode=4))) == {SAGE: ()}
    workflow = chain(node(1, SAGE, ["auto"]), node(2, SAGE, ["sageattn3"]), node(3, H3, [*SLA_6[:5], False]))
    assert legacy_nodes(workflow) == {SAGE: ("sageattention", "sageattn3"), H3: ()}


def test_a_split_loader_gets_a_patch_on_free_canvas_with_fresh_ids():
    workflow = fixture("kj_loader_ui.json")
    workflow["nodes"][0]["mode"] = 4
    result = migrated(workflow).workflow
    loader, *others, patch = result["nodes"]
    assert (loader["type"], loader["widgets_values"]) == ("UNETLoader", ["model.safetensors", "fp8_e4m3fn"])
    assert (patch["id"], patch["mode"], result["last_node_id"], result["last_link_id"]) == (6, 4, 6, 6)
    assert not any(covers(patch, other) for other in (loader, *others))


def test_a_checkpoint_loaders_other_outputs_stay_on_it():
    prompt = api_chain(("CheckpointLoaderKJ", {"ckpt_name": "m", "sage_attention": "auto"}))
    prompt["text"] = {"class_type": "CLIPTextEncode", "inputs": {"clip": ["1", 1]}}
    result = migrated(prompt).workflow
    assert (result["1"]["class_type"], result["1"]["inputs"]) == ("CheckpointLoaderSimple", {"ckpt_name": "m"})
    assert result["text"] == prompt["text"] and nearest_inputs(result)["model"] == ["1", 0]


@pytest.mark.parametrize(
    ("node_type", "values", "changes", "reason"),
    [
        (KJ_LOADER, ["m", "bf16", "default", False, "auto", False], {4: "disabled"}, "weight_dtype"),
        (KJ_LOADER, ["m", "default", "fp16", False, "auto", False], {4: "disabled"}, "compute_dtype"),
        (KJ_LOADER, ["m", "default", "default", False, "auto", True], {4: "disabled"}, "fp16_accumulation"),
        ("CheckpointLoaderKJ", ["m", "fp8_e5m2", "default", False, "auto"], {4: "disabled"}, "weight_dtype"),
        (FUN_PACK, ["m.GGUF", "default", "default", "sage", *FUN_11[4:]], {3: "default", 5: False}, "GGUF"),
        (FUN_PACK, [*FUN_11[:4], "raven.safetensors", *FUN_11[4:]], {6: False}, "raven_lora"),
    ],
)
def test_a_loader_that_core_cannot_replace_stays_with_its_attention_off(node_type, values, changes, reason):
    result = migrated(chain(node(1, node_type, values)))
    loader = find(result.workflow, 1)
    assert loader["type"] == node_type and nearest_inputs(result.workflow)
    assert loader["widgets_values"] == [changes.get(index, value) for index, value in enumerate(values)]
    assert reason in result.notes[0] and "still needs" in result.notes[0]
    assert migrated(result.workflow).notes == []


def test_a_loader_whose_status_is_read_stays():
    prompt = api_chain((FUN_PACK, {"model_name": "m", "sla": True}))
    prompt["show"] = {"class_type": "PreviewAny", "inputs": {"source": ["1", 1]}}
    result = migrated(prompt).workflow
    assert (result["1"]["class_type"], result["1"]["inputs"]["sla"]) == (FUN_PACK, False)
    assert result["show"] == prompt["show"] and nearest_inputs(result)["sparsity"]


def test_aliases_are_read_as_people_type_them():
    text = f" \"My Sage\" = {SAGE} ,, Fork|v2: h3slaattention;\r\n\n\u201cns:Old\u201d -> 'SolAttnPatch' ;"
    assert parse_aliases(text) == {"My Sage": SAGE, "Fork|v2": H3, "ns:Old": "SolAttnPatch"}
    assert parse_aliases(" \n") == {}


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("MyFork", "Write each as"),
        (f"= {H3}", "Write each as"),
        (f"A = {H3} B = {H3}", "commas"),
        ("A = PatchSageAttentionKJ", f"Did you mean {SAGE}"),
        (f"{H3} = MyFork", "known id last"),
        ("MyFork = WinnowAttention", "the old node that it is a copy of"),
        ("A = zzz", "table"),
        (f"A = {H3}, A = {SAGE}", "Remove one"),
        (f"WinnowAttention = {H3}", "Remove that"),
    ],
)
def test_a_bad_alias_gets_one_line_with_a_fix(text, fix):
    with pytest.raises(ValueError, match=rf"^[^\n]*{fix}[^\n]*$"):
        parse_aliases(text)
