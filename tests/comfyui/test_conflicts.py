"""Where another patch takes attention over, it is named, and Winnow does not blame itself."""

import runpy
from types import SimpleNamespace

import pytest
import torch
from workflow_parts import SLOT, with_override

from winnow_attention.demo.model import LAYERS
from winnow_attention.sampling.record import Route

QUICK = {"method": "sla", "dense_layers": "1-7"}
PACK = """
def sageattn(module, x, freqs):
    return type(module).forward(module, x, freqs)

def own_forward(self, x, freqs, transformer_options={}):
    return sageattn(self, x, freqs)

def polite_forward(self, x, freqs, transformer_options={}):
    return type(self).forward(self, x, freqs, transformer_options)

def block_without_options(arguments, extra):
    return extra["original_block"](arguments | {"transformer_options": {}})

def model_without_options(self, *args, transformer_options, **kwargs):
    return type(self).forward_orig(self, *args, **kwargs)

class Node:
    RETURN_TYPES, FUNCTION = ("MODEL",), "patch"

class OwnAttention(Node):
    def patch(self, model, layers, forward=None):
        model = model.clone()
        for layer in layers:
            key = f"diffusion_model.blocks.{layer}.self_attn"
            model.add_object_patch(f"{key}.forward", (forward or own_forward).__get__(model.get_model_object(key)))
        return model

class Sage(Node):
    def patch(self, model, lengths):
        def attention_override_sage(backend, *args, **kwargs):
            lengths.append(args[0].shape[1])
            return backend(*args, **kwargs)

        model = model.clone()
        model.model_options["transformer_options"]["optimized_attention_override"] = attention_override_sage
        return model
"""


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    file = tmp_path_factory.mktemp("comfyui") / "custom_nodes" / "Fast-Pack" / "nodes.py"
    file.parent.mkdir(parents=True)
    file.write_text(PACK, encoding="utf-8")
    return SimpleNamespace(**runpy.run_path(str(file)))


@pytest.fixture
def in_prompt(comfyui, pack, monkeypatch):
    """As while ComfyUI runs a prompt that has both of the pack's nodes, one with a title of the user's."""
    from comfy_execution import progress
    from comfy_execution.graph import DynamicPrompt

    import nodes

    for name in ("OwnAttention", "Sage"):
        monkeypatch.setitem(nodes.NODE_CLASS_MAPPINGS, name, getattr(pack, name))
    monkeypatch.setitem(nodes.NODE_DISPLAY_NAME_MAPPINGS, "Sage", "Patch Sage")
    prompt = {"1": {"class_type": "OwnAttention", "_meta": {"title": "Less VRAM"}}, "2": {"class_type": "Sage"}}
    monkeypatch.setattr(progress, "global_progress_registry", progress.ProgressRegistry("p", DynamicPrompt(prompt)))


def test_a_patch_with_its_own_kernel_is_named_by_title_and_pack_before_sampling(toy, pack, in_prompt, winnow_log):
    def first_forward(apply_model, arguments):
        said_before.extend(winnow_log())
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    said_before, model = [], toy.patch(pack.OwnAttention().patch(toy.model, range(LAYERS)))
    model.set_model_unet_function_wrapper(first_forward)
    record = toy.run(model, steps=1)
    assert record.winner == '"Less VRAM" (Fast-Pack)'
    assert said_before == record.notes and "Bypass that node" in said_before[0]
    assert not [line for line in winnow_log() if "remove" in line.lower()]


def test_a_patch_that_takes_some_layers_is_named_with_their_number(toy, pack):
    record = toy.run(toy.patch(pack.OwnAttention().patch(toy.model, [2, 5]), **QUICK), steps=1)
    assert record.winner == "own_forward (Fast-Pack)" and record.on(Route.SPARSE)
    assert f"in 2 of {LAYERS} layers" in record.notes[0]


def test_a_patch_that_keeps_comfyuis_hook_is_not_blamed(toy, pack):
    model = pack.OwnAttention().patch(toy.model, range(LAYERS), pack.polite_forward)
    record = toy.run(toy.patch(model, **QUICK), steps=1)
    assert (record.winner, record.notes, len(record.on(Route.SPARSE))) == (None, [], 1)


def test_a_patch_on_every_block_that_drops_the_options_is_named(toy, pack):
    model = toy.patch()
    for layer in range(LAYERS):
        model.set_model_patch_replace(pack.block_without_options, "dit", "double_block", layer)
    assert toy.run(model, steps=1).winner == "block_without_options (Fast-Pack)"


def test_a_patch_on_the_whole_model_that_drops_the_options_is_named(toy, pack):
    model = toy.patch()
    forward = pack.model_without_options.__get__(model.model.diffusion_model)
    model.add_object_patch("diffusion_model.forward_orig", forward)
    assert toy.run(model, steps=1).winner == "model_without_options (Fast-Pack)"


def test_a_sage_override_is_named_and_is_the_attention_that_winnow_is_timed_against(toy, pack, in_prompt):
    lengths = []
    record = toy.run(toy.patch(pack.Sage().patch(toy.model, lengths), method="sla"), steps=1)
    assert record.override == '"Patch Sage" (Fast-Pack)'
    assert len(lengths) > len(record.on(Route.PASSED_THROUGH)) and not record.estimate_skips_override


def test_an_override_without_a_node_is_named_by_the_function_that_made_it(toy):
    model = with_override(toy.model)
    assert SLOT in model.model_options["transformer_options"]
    assert toy.run(toy.patch(model, **QUICK), steps=1).override == "with_override"


@pytest.mark.parametrize("error", [OSError(28, "No space left on device"), torch.OutOfMemoryError()])
def test_a_failure_that_has_passed_is_gone_at_the_next_prompt(toy, monkeypatch, error):
    from winnow_attention.kernels.pipeline import attend

    def fail(*args):
        raise error

    model = toy.patch(**QUICK)
    with monkeypatch.context() as patch:
        patch.setattr(attend, "run", fail)
        assert not toy.run(model, steps=1).on(Route.SPARSE)
    assert len(toy.run(model, steps=1).on(Route.SPARSE)) == 1
