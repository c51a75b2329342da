"""A layer is the block that is running, whatever other nodes do to the blocks and their attention."""

import functools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from other_packs import PARTS, head_by_head, not_at_all, whole, with_attention, with_block_runs
from tiny_sampling import Tiny, on_top, tiny_of
from tiny_workflows import WORKFLOWS
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from workflow_parts import compiled

from winnow_attention.patches.families import layers_of
from winnow_attention.sampling.causes import Cause
from winnow_attention.sampling.layers import find_layers
from winnow_attention.sampling.record import Route

DEPTH, HEADS = 4, 2
CALLS = {whole: 1, head_by_head: HEADS, not_at_all: 0}


@pytest.fixture(scope="module")
def deep(tensor_options):
    @functools.cache
    def build(name):
        kind, config = WORKFLOWS[name].model
        return Tiny(WORKFLOWS[name]._replace(model=(kind, config | {"num_layers": DEPTH})), tensor_options["dtype"])

    return build


def sampled(tiny, model, steps=1):
    from winnow_attention.patches.install import last_record

    tiny.sample(model, steps=steps)
    return last_record(model)


def main_calls(record):
    return [(entry.layer, entry.path is Route.SPARSE) for entry in record.entries if entry.token_layout]


@pytest.mark.parametrize("name", PARTS)
@settings(max_examples=6)
@given(
    runs=st.lists(st.integers(0, 2), min_size=DEPTH, max_size=DEPTH),
    ways=st.lists(st.sampled_from(list(CALLS)), min_size=DEPTH, max_size=DEPTH),
    dense=st.sets(st.integers(-DEPTH, DEPTH - 1), max_size=2),
)
def test_every_call_is_on_its_true_layer_when_blocks_are_skipped_repeated_and_split(deep, name, runs, ways, dense):
    tiny = deep(name)
    model = with_block_runs(with_attention(tiny.model, name, ways.__getitem__), runs)
    record = sampled(tiny, tiny.patch(model, method="sla", dense_layers=", ".join(map(str, dense))))
    layers = [layer for layer in range(DEPTH) for _ in range(runs[layer] * CALLS[ways[layer]])]
    assert main_calls(record) == [(layer, not {layer, layer - DEPTH} & dense) for layer in layers]


def test_a_layer_that_is_split_by_heads_keeps_a_plan_for_each_group_and_changes_nothing(deep):
    tiny = deep("MiniMax-H3, keyframe")
    inputs = {"density": 0.3, "dense_layers": "0, -1"}
    split, unsplit = (
        tiny.patch(with_attention(tiny.model, "MiniMax-H3, keyframe", lambda layer, way=way: way), **inputs)
        for way in (head_by_head, whole)
    )
    sparse = sampled(tiny, split, steps=3).on(Route.SPARSE)
    assert [(entry.layer, entry.heads, entry.planned) for entry in sparse if entry.step == 0] == [
        (layer, 1, True) for layer in (1, 1, 2, 2)
    ]
    assert not all(entry.planned for entry in sparse)
    torch.testing.assert_close(tiny.sample(split, steps=3), tiny.sample(unsplit, steps=3), atol=0.02, rtol=0.02)


@pytest.mark.parametrize(
    "keys", [["diffusion_model"], [f"diffusion_model.transformer_blocks.{n}" for n in range(DEPTH)]]
)
def test_a_skipped_block_shifts_no_layer_under_compile(deep, keys):
    torch._dynamo.reset()
    tiny = deep("LTX-Video")
    patched = tiny.patch(with_block_runs(tiny.model, [0, 1, 2, 1]), method="sla", dense_layers="-1")
    model = compiled(patched, CompileCounterWithBackend("eager"), keys=keys)
    assert main_calls(sampled(tiny, model, steps=2)) == 2 * [(1, True), (2, True), (2, True), (3, False)]


@pytest.mark.exhaustive
def test_blocks_keep_their_layers_when_graphs_break_inside_them_and_a_plain_sampler_follows(deep, monkeypatch):
    torch._dynamo.reset()
    tiny, counter = deep("Wan Camera"), CompileCounterWithBackend("eager")
    plain = compiled(tiny.model, counter)
    expected = tiny.sample(tiny.model)
    for block in tiny.model.model.diffusion_model.blocks:  # as weights that are dequantised on the fly do
        monkeypatch.setattr(block.ffn, "forward", torch.compiler.disable(block.ffn.forward), raising=False)
    record = sampled(tiny, tiny.patch(plain, method="sla", dense_layers="1"), steps=2)
    assert main_calls(record) == 2 * [(0, True), (1, False), (2, True), (3, True)]
    torch.testing.assert_close(tiny.sample(plain), expected, atol=0.02, rtol=0.02)


def test_a_cache_that_runs_the_blocks_from_inside_one_patch_keeps_them_sparse(deep):
    tiny = deep("Wan Camera")
    blocks = tiny.model.model.diffusion_model.blocks

    def first_block(arguments, extra):
        x, keywords = arguments["img"], {"e": arguments["vec"], "freqs": arguments["pe"], "context": arguments["txt"]}
        for block in blocks[::2]:
            x = block(x, **keywords, transformer_options=arguments["transformer_options"])
        return {"img": x}

    model = with_block_runs(tiny.model, [0] * DEPTH)
    model.set_model_patch_replace(first_block, "dit", "double_block", 0)
    assert main_calls(sampled(tiny, tiny.patch(model, method="sla"))) == [(0, True), (2, True)]


@pytest.mark.parametrize("announced", [True, False])
def test_blocks_that_are_run_without_their_hooks_fall_back_on_comfyuis_index(deep, monkeypatch, announced):
    def drop_index(below, *args, transformer_options, **kwargs):
        options = {key: value for key, value in transformer_options.items() if announced or key != "block_index"}
        return below(*args, transformer_options=options, **kwargs)

    tiny = deep("Wan Camera")
    block_class = type(tiny.model.model.diffusion_model.blocks[0])
    monkeypatch.setattr(block_class, "__call__", block_class.forward, raising=False)
    record = sampled(tiny, on_top(tiny.patch(method="sla", dense_layers="-1"), drop_index))
    if announced:
        assert main_calls(record) == [(0, True), (1, True), (2, True), (3, False)]
    else:
        assert {entry.why_dense for entry in record.entries if entry.token_layout} == {Cause.UNKNOWN_LAYER}


@pytest.mark.parametrize("name", ["Flux", "HunyuanVideo", "Z-Image", "Wan VACE", "LTX-2", "MiniMax-H3, keyframe"])
def test_searching_a_model_as_an_unknown_one_finds_its_familys_blocks(tensor_options, name):
    model = tiny_of(name, tensor_options["dtype"]).model.model.diffusion_model
    assert find_layers(model) == [blocks[:1] for blocks in layers_of(model)]


def test_an_unknown_models_layers_are_its_lists_of_attention_blocks_without_side_stacks():
    def stack(depth):
        return nn.ModuleList(nn.ModuleDict({"attn": nn.Identity()}) for _ in range(depth))

    parts = {"text_refiner": stack(2), "joint": stack(2), "norms": nn.ModuleList([nn.Identity()]), "single": stack(3)}
    model = nn.Module()
    model.core = nn.Module()
    for name, part in parts.items():
        model.core.add_module(name, part)
    assert find_layers(model) == [[block] for block in (*parts["joint"], *parts["single"])]
