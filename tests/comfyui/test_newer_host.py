"""What newer ComfyUI does to the attention hook, played out on the tested one."""

import contextlib
import threading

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


@pytest.mark.parametrize(("has_node", "fix"), [(True, "Keep Model Sparse"), (False, "Add ComfyUI's Model Sparse")])
def test_winnow_steps_aside_for_a_checkpoint_that_was_trained_for_vsa(tensor_options, winnow_log, has_node, fix):
    """FastH3 differs from H3 by a gate in each attention, which the tested ComfyUI does not load."""
    from comfy.patcher_extension import CallbacksMP
    from tiny_sampling import Tiny
    from tiny_workflows import WORKFLOWS

    tiny = Tiny(WORKFLOWS["MiniMax-H3, keyframe"], tensor_options["dtype"])
    attention = tiny.model.model.diffusion_model.blocks[0].attn
    attention.to_gate_compress = None
    assert tiny.run(density=0.1, method="sla")[0].on(Route.SPARSE)

    attention.to_gate_compress = torch.nn.Identity()
    if has_node:
        tiny.model.add_callback_with_key(CallbacksMP.ON_PREPARE_STATE, "block_sparse_attention", lambda *_: None)
    assert torch.equal(tiny.sample(tiny.patch(density=0.1, precision="int8")), tiny.sample(tiny.model))
    said = winnow_log()[-1]
    assert "trained for vsa" in said and "stepped aside" in said and fix in said
    assert "ypass" not in said and "sparsity on" not in said


class MallocGraph:
    """The memory compiler's rule: it records an allocation on its stream unless it is paused. A pause is one flag."""

    _comfy_active, paused, stream = True, False, 0

    @property
    def records(self):
        return not self.paused and self.stream == 0

    @contextlib.contextmanager
    def pausing(self):
        self.paused = True
        yield
        self.paused = False

    @contextlib.contextmanager
    def use_stream(self, stream):
        before, self.stream = self.stream, stream.cuda_stream
        yield
        self.stream = before


def test_plans_stay_out_of_the_memory_compiler_and_a_pause_that_comfyui_opened_stays_open(toy, monkeypatch):
    from winnow_attention.kernels.pipeline import planner

    def in_a_pause(arguments, extra):
        with graph.pausing():
            out = extra["original_block"](arguments)
            recording.append(graph.records)
        return out

    def make_plan(*arguments, stock=planner.make_plan):
        recording.append(graph.records)
        return stock(*arguments)

    graph, recording, model = MallocGraph(), [], toy.patch(dense_layers="2-7")
    monkeypatch.setattr("comfy.model_prefetch.MALLOC_GRAPHS", {threading.get_ident(): graph}, raising=False)
    monkeypatch.setattr("comfy.model_prefetch.pause_malloc_graph", graph.pausing, raising=False)
    monkeypatch.setattr(planner, "make_plan", make_plan)
    model.set_model_patch_replace(in_a_pause, "dit", "double_block", 0)
    assert len(toy.run(model, steps=1).on(Route.SPARSE)) == 2
    assert len(recording) >= 3 and not any(recording) and graph.records
