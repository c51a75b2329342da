"""What newer ComfyUI does to the attention hook, played out on the tested one."""

import pytest
import torch
from workflow_parts import FEW_LAYERS, SLOT, sparse_calls

from winnow_attention.sampling.record import Route


@pytest.mark.parametrize("keyword", [{"is_causal": True}, {"window_size": (8, 8)}, {"softcap": 30.0}])
def test_a_keyword_that_may_change_the_result_keeps_the_call_off_the_kernels(
    toy, unpatched_clip, monkeypatch, winnow_log, keyword
):
    import comfy.ldm.wan.model as wan

    attention = wan.optimized_attention
    monkeypatch.setattr(wan, "optimized_attention", lambda *args, **kwargs: attention(*args, **kwargs, **keyword))
    patched = toy.patch(**FEW_LAYERS)
    assert torch.equal(toy.sample(patched), unpatched_clip)
    assert {entry.path for entry in toy.record(patched).entries} == {Route.PASSED_THROUGH}
    assert next(iter(keyword)) in winnow_log()[0]


def test_a_sparse_node_that_climbs_on_top_keeps_its_dense_steps_and_is_named(toy, winnow_log):
    """As ComfyUI's Model Sparse Attention does: at every step it wraps the slot, and hands down what must be dense."""
    from comfy.patcher_extension import CallbacksMP

    def climb(patcher, timestep, model_options):
        options = model_options["transformer_options"]
        below = options[SLOT]

        def other_sparse_attention(backend, *args, **kwargs):
            warming_up = float(kwargs["transformer_options"]["sigmas"][0]) == 1
            return below(backend, *args, **kwargs) if warming_up else backend(*args, **kwargs)

        if below.__name__ != other_sparse_attention.__name__:
            options[SLOT] = other_sparse_attention

    patched = toy.patch(**FEW_LAYERS)
    patched.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention", climb)
    toy.sample(patched)
    assert sparse_calls(toy.record(patched)) == []
    assert "Model Sparse Attention" in winnow_log()[0]


@pytest.mark.parametrize("chosen", [None, print])
def test_a_checkpoints_own_choice_of_attention_is_named_when_it_loses(toy, monkeypatch, winnow_log, chosen):
    preference = type("ComfyAttention", (torch.nn.Module,), {})()
    preference.function = chosen
    monkeypatch.setitem(toy.model.model.diffusion_model.blocks[0].self_attn._modules, "preference", preference)
    toy.sample(toy.patch(**FEW_LAYERS), steps=1)
    assert ("chooses its own attention" in winnow_log()[0]) == (chosen is not None)
