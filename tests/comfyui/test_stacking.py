"""Rows of the manual's table of other nodes that no other test covers."""

import copy
from concurrent.futures import ThreadPoolExecutor

import torch
from tiny_sampling import SAME, relative_error, tiny_of

from winnow_attention.sampling.record import Route


def test_normalized_attention_guidance_acts_on_sparse_attention(tensor_options):
    from comfy_extras.nodes_nag import NAGuidance

    from winnow_attention.patches.install import last_record

    tiny = tiny_of("Chroma", tensor_options["dtype"])
    guided = NAGuidance.execute(tiny.model, nag_scale=5.0, nag_alpha=0.5, nag_tau=1.5)[0]
    expected, patched = tiny.sample(guided, negative=13), tiny.patch(guided, density=1.0)
    assert relative_error(tiny.sample(patched, negative=13), expected) < SAME
    assert relative_error(tiny.sample(tiny.model, negative=13), expected) > SAME
    assert len(last_record(patched).on(Route.SPARSE)) == 3


def test_copies_of_the_model_that_run_at_once_in_threads_each_know_their_layers(tensor_options):
    """As under ComfyUI's multi-GPU split of the conditions."""
    from winnow_attention.patches.install import last_record

    def on_two_copies(apply_model, arguments):
        def forward(model):
            with torch.inference_mode():
                options = dict(arguments["c"]["transformer_options"])
                conds = arguments["c"] | {"transformer_options": options}
                return model.apply_model(arguments["input"], arguments["timestep"], **conds)

        second = copy.copy(tiny.model.model)
        second._modules = second._modules | {"diffusion_model": copy.deepcopy(second.diffusion_model)}
        with ThreadPoolExecutor(2) as threads:
            outputs = list(threads.map(forward, (tiny.model.model, second)))
        assert torch.equal(*outputs)
        return outputs[0]

    tiny = tiny_of("LTX-Video", tensor_options["dtype"])
    patched = tiny.patch(method="sla", density=0.3, dense_layers="0")
    expected = tiny.sample(patched)
    patched.set_model_unet_function_wrapper(on_two_copies)
    assert torch.equal(tiny.sample(patched), expected)
    assert [entry.layer for entry in last_record(patched).on(Route.SPARSE)] == [1, 1]
