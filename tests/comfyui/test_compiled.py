"""ComfyUI's compile node, before and after ours."""

import pytest
import torch
from tiny_sampling import SAME, relative_error, tiny_of
from torch._dynamo.testing import CompileCounterWithBackend
from workflow_parts import SLOT, compiled

from winnow_attention.demo.model import LAYERS
from winnow_attention.sampling.record import Route

SCHEDULED = {"method": "sla", "quality": "custom", "density": 0.3, "error_limit": 0, "dense_steps": "1"}


@pytest.fixture
def counter():
    torch._dynamo.reset()
    return CompileCounterWithBackend("aot_eager")


def routes(record):
    return [(entry.step, entry.layer, entry.path, entry.why_dense) for entry in record.entries]


def assert_same_clip(ours, due):
    assert (ours - due).square().mean() < 1e-5


@pytest.mark.parametrize("place", ["before", "after"])
def test_one_whole_graph_serves_every_step_and_run_and_matches_eager(toy, counter, place):
    eager = toy.patch(dense_layers="-1", **SCHEDULED)
    due = toy.sample(eager, steps=3)
    if place == "before":
        model = toy.patch(compiled(toy.model, counter, fullgraph=True), dense_layers="-1", **SCHEDULED)
    else:
        model = compiled(eager, counter, fullgraph=True)
    expected = routes(toy.record(eager))
    for _ in range(2):
        assert_same_clip(toy.sample(model, steps=3), due)
        assert routes(toy.record(model)) == expected
    assert counter.frame_count == 1
    assert len(toy.record(model).on(Route.SPARSE)) == 2 * (LAYERS - 1)


def test_one_compiled_model_feeds_a_plain_and_a_patched_sampler(toy, counter, unpatched_clip):
    plain = compiled(toy.model, counter)
    patched = toy.patch(plain, **SCHEDULED)
    first = toy.sample(plain)
    assert_same_clip(first, unpatched_clip)
    assert len(toy.run(patched).on(Route.SPARSE)) == LAYERS
    assert torch.equal(toy.sample(plain), first)


def test_blocks_compiled_one_by_one_share_a_graph_and_keep_their_layers(toy, counter):
    eager = toy.patch(dense_layers="2", **SCHEDULED)
    due, expected = toy.sample(eager), routes(toy.record(eager))
    keys = [f"diffusion_model.blocks.{layer}" for layer in range(LAYERS)]
    model = compiled(eager, counter, keys=keys, fullgraph=True, options=None)
    for _ in range(2):
        assert_same_clip(toy.sample(model), due)
        assert routes(toy.record(model)) == expected
    assert counter.frame_count <= 2  # the first block's input is laid out differently


@pytest.mark.parametrize("fullgraph", [False, True])
def test_another_override_still_reads_the_options_that_the_model_sets(
    comfyui, tensor_options, counter, winnow_log, fullgraph
):
    def negate_a_layer(backend, *args, **kwargs):
        out = backend(*args, **kwargs)
        return -out if kwargs["transformer_options"].get("block_index") == 1 else out

    tiny = tiny_of("Wan Camera", tensor_options["dtype"])
    other = tiny.model.clone()
    other.model_options["transformer_options"][SLOT] = negate_a_layer
    model = compiled(tiny.patch(other, sparsity=False), counter, fullgraph=fullgraph)
    assert (
        relative_error(tiny.sample(model), tiny.sample(other))
        < SAME
        < relative_error(tiny.sample(tiny.model), tiny.sample(other))
    )
    assert ("needs fullgraph turned off" in winnow_log()[0]) == fullgraph


@pytest.mark.gpu
def test_comfyuis_own_node_with_inductor(toy):
    from comfy_extras.nodes_torch_compile import TorchCompileModel

    torch._dynamo.reset()
    eager = toy.patch(**SCHEDULED | {"density": 1.0})
    due, expected = toy.sample(eager), routes(toy.record(eager))
    model = TorchCompileModel.execute(eager, "inductor")[0]
    assert (toy.sample(model) - due).square().mean() < 1e-3
    assert routes(toy.record(model)) == expected
