"""Newer ComfyUI lets a checkpoint or a LoRA name each module's attention. Its rule is played out on the real Wan."""

import functools

import pytest
import torch
from tiny_sampling import Tiny
from tiny_workflows import WORKFLOWS
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from workflow_parts import SLOT, compiled

from winnow_attention.sampling.record import Route

SELF, CROSS = (f"diffusion_model.blocks.1.{name}.comfy_attention" for name in ("self_attn", "cross_attn"))


class ComfyAttention(nn.Module):
    def __init__(self, function=None):
        super().__init__()
        self.function = function


@pytest.fixture
def tiny(tensor_options):
    """A module's choice acts only where there is no override, which is never told of it."""

    def forward(module, *args, transformer_options, **kwargs):
        if module.comfy_attention.function is not None and SLOT not in transformer_options:
            transformer_options = {
                SLOT: lambda _, *given, **keywords: module.comfy_attention.function(*given, **keywords)
            }
        return type(module).forward(module, *args, transformer_options=transformer_options, **kwargs)

    tiny = Tiny(WORKFLOWS["Wan Camera"], tensor_options["dtype"])
    for block in tiny.model.model.diffusion_model.blocks:
        for module in (block.self_attn, block.cross_attn):
            module.comfy_attention, module.forward = ComfyAttention(), functools.partial(forward, module)
    return tiny


def scaled_attention(factor, name="attention_comfy_kitchen_int8"):
    """One of ComfyUI's backends, which leaves a mark on its result, and notes the number of queries of each call."""
    from comfy.ldm.modules.attention import attention_pytorch

    def attention(q, *args, **kwargs):
        attention.queries.append(q.shape[1])
        return factor * attention_pytorch(q, *args, **kwargs)

    attention.queries, attention.__module__, attention.__name__ = [], attention_pytorch.__module__, name
    return attention


def with_choices(model, **functions):
    """As a LoRA names them."""
    clone = model.clone()
    for key, function in functions.items():
        clone.add_object_patch({"own": SELF, "cross": CROSS}[key], ComfyAttention(function))
    return clone


@pytest.mark.parametrize("named_by", ["checkpoint", "LoRA"])
def test_each_call_that_is_passed_through_goes_to_its_own_modules_choice(tiny, named_by):
    usual, model = tiny.sample(tiny.model), tiny.model
    if named_by == "LoRA":
        model = with_choices(model, own=scaled_attention(2), cross=scaled_attention(-1))
    else:
        for key, factor in ((SELF, 2), (CROSS, -1)):
            model.get_model_object(key).function = scaled_attention(factor)
    expected = tiny.sample(model)
    assert not torch.equal(expected, usual)
    assert torch.equal(tiny.sample(tiny.patch(model, min_tokens=9999)), expected)
    if named_by == "LoRA":
        assert torch.equal(tiny.sample(tiny.patch(min_tokens=9999)), usual)


def test_sparse_calls_are_timed_against_the_choice_and_auto_leaves_dense_calls_to_it(tiny, monkeypatch):
    from winnow_attention.patches.install import last_record
    from winnow_attention.sampling import run
    from winnow_attention.sampling.causes import Reason

    monkeypatch.setattr(run, "architecture", lambda device: "GeForce")
    own, cross = scaled_attention(1), scaled_attention(1)
    model = tiny.patch(with_choices(tiny.model, own=own, cross=cross), method="sla", dense_layers="0", precision="auto")
    tiny.sample(model)
    _, usual, sparse, chosen = last_record(model).entries
    assert (usual.reason, sparse.path, chosen.reason) == (Reason.NO_GAIN, Route.SPARSE, Reason.OTHER_BACKEND)
    assert own.queries and sparse.dense_seconds > 0 and cross.queries == [462]


def test_a_call_in_containers_reaches_the_choice_in_its_containers(comfyui):
    from test_host_calls import in_forward, randn, start_run
    from test_memory import Container

    class Attention(nn.Module):
        def forward(self, options):
            containers = [Container(randn(1, 70, 128)) for _ in range(3)]
            return run.attend_containers(None, *containers, 2, transformer_options=options)

    module = Attention()
    module.comfy_attention = ComfyAttention(lambda q, *args, **kwargs: type(q))
    run = start_run(module, min_tokens=9999)
    assert in_forward(run, module, module) is Container


def test_another_nodes_override_still_takes_the_place_of_the_choice(tiny):
    own = scaled_attention(2)
    model = with_choices(tiny.model, own=own)
    model.model_options["transformer_options"][SLOT] = lambda backend, *args, **kwargs: backend(*args, **kwargs)
    assert torch.equal(tiny.sample(tiny.patch(model, min_tokens=9999)), tiny.sample(model))
    assert not own.queries


def test_winnow_steps_aside_for_a_choice_that_is_sparse_itself(tiny, winnow_log):
    model = with_choices(tiny.model, own=functools.partial(scaled_attention(2, "attention_comfy_kitchen_sol"), tau=1.0))
    assert torch.equal(tiny.sample(tiny.patch(model, density=0.1, precision="int8")), tiny.sample(model))
    assert "names a sparse attention of its own, so Winnow stepped aside" in winnow_log()[-1]


@pytest.mark.exhaustive
def test_the_choice_holds_in_a_compiled_model(tiny):
    torch._dynamo.reset()
    model = with_choices(tiny.model, own=scaled_attention(2), cross=scaled_attention(-1))
    patched = compiled(tiny.patch(model, min_tokens=9999), CompileCounterWithBackend("eager"))
    torch.testing.assert_close(tiny.sample(patched, steps=2), tiny.sample(model, steps=2), atol=5e-3, rtol=5e-3)
