"""Each model follows its own node, and each real pass is reported once."""

import pytest
import torch
from other_packs import whole, with_attention
from tiny_sampling import Tiny
from tiny_workflows import WORKFLOWS
from workflow_parts import noise

from winnow_attention.sampling.record import Route

SPARSE = {"method": "sla", "density": 0.25}


@pytest.fixture(scope="module")
def first(tensor_options):
    return Tiny(WORKFLOWS["Wan Camera"], tensor_options["dtype"])


@pytest.fixture(scope="module")
def second(tensor_options):
    return Tiny(WORKFLOWS["Wan Phantom"], tensor_options["dtype"])


@torch.inference_mode()
def predictions(positive, negative, callback=None):
    """What each of the two models gives in the first of two steps under Dual Model CFG Guider."""
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import DualModelGuider

    def keep(arguments):
        found.append((arguments["cond_denoised"].clone(), arguments["uncond_denoised"].clone()))
        return arguments["denoised"]

    found, positive, start = [], positive.clone(), noise(1, 16, 3, 20, 24, seed=0)
    positive.set_model_sampler_post_cfg_function(keep)
    prompts = [[[noise(1, 13, 32, seed=seed), {}]] for seed in (1, 2)]
    guider = DualModelGuider.execute(positive, prompts[0], 3.0, negative, prompts[1])[0]
    sigmas = torch.tensor([1.0, 0.5, 0.0])
    guider.sample(start, start, comfy.samplers.ksampler("euler"), sigmas, callback=callback, disable_pbar=True, seed=0)
    return found[0]


def sparse_layers(model):
    from winnow_attention.patches.install import last_record

    return [(entry.step, entry.layer) for entry in last_record(model).on(Route.SPARSE)]


@pytest.mark.parametrize("has_node", [(True, False), (False, True), (True, True)], ids=["first", "second", "both"])
def test_each_of_two_models_follows_its_own_node_in_one_reported_pass(first, second, winnow_log, has_node):
    plain = predictions(first.model, second.model)
    models = [
        tiny.patch(**SPARSE, dense_layers=str(layer)) if patched else tiny.model
        for layer, (tiny, patched) in enumerate(zip((first, second), has_node, strict=True))
    ]
    for run in (1, 2):
        results = predictions(*models)
        assert tuple(not torch.equal(*pair) for pair in zip(results, plain, strict=True)) == has_node
        assert len(winnow_log()) == run
        for dense_layer, model in enumerate(models):
            assert not has_node[dense_layer] or sparse_layers(model) == [(0, 1 - dense_layer), (1, 1 - dense_layer)]


def test_a_cancelled_pass_ends_the_second_models_run(first, second, winnow_log):
    from comfy.model_management import InterruptProcessingException

    def cancel(*_):
        raise InterruptProcessingException

    negative = second.patch(**SPARSE)
    with pytest.raises(InterruptProcessingException):
        predictions(first.model, negative, cancel)
    assert "cancelled" in winnow_log()[0] and sparse_layers(negative) == [(0, 0), (0, 1)]


def sampling_twice(model, replays):
    """As a forecasting node does, if the second pass `replays` the model's stored outputs."""
    from comfy.patcher_extension import WrappersMP

    def twice(executor, *args, **kwargs):
        stored.clear()
        executor(*args, **kwargs)
        return executor(*args, **kwargs)

    def forward(executor, *args, **kwargs):
        if not (replays and stored):
            stored.append(executor(*args, **kwargs))
        return stored[-1]

    stored, clone = [], model.clone()
    clone.add_wrapper_with_key(WrappersMP.OUTER_SAMPLE, "twice", twice)
    clone.add_wrapper_with_key(WrappersMP.DIFFUSION_MODEL, "twice", forward)
    return clone


@pytest.mark.parametrize(("replays", "passes"), [(True, 1), (False, 2)])
def test_a_replay_of_stored_outputs_is_not_reported_and_a_real_second_pass_is(first, winnow_log, replays, passes):
    bystander = with_attention(first.model, "Wan Camera", lambda layer: whole)  # which a replay must not blame
    model = first.patch(sampling_twice(bystander, replays), **SPARSE)
    for run in (1, 2):
        first.sample(model)
        assert len(winnow_log()) == run * passes and "saw no attention" not in " ".join(winnow_log())
        assert sparse_layers(model) == [(0, 0), (0, 1)]
