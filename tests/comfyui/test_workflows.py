"""The node in whole workflows. With every block kept, each gives the clip that it gives without the node."""

import functools

import pytest
import torch
import workflow_parts as parts
from workflow_parts import CHANGED, EVERY_BLOCK, SAME, at_steps, decoded, denoised, noise, psnr, sparse_calls

from winnow_attention.demo.model import LAYERS
from winnow_attention.demo.wan_checkpoint import TEXT_DIM, wan_state_dict
from winnow_attention.sampling.record import Route

pytestmark = pytest.mark.xdist_group("workflows")

HEADS = 2
ORDERS = ["Winnow first", "Winnow last"]


def prompt(tokens, seed):
    return [[noise(1, tokens, TEXT_DIM, seed=seed), {}]]


def in_order(order, toy, other, model, **inputs):
    return other(toy.patch(model, **inputs)) if order == "Winnow first" else toy.patch(other(model), **inputs)


@pytest.fixture(scope="module")
def model(toy):
    """The toy with random text layers in place of its zeros, so that a mix-up of conditions would show."""
    import comfy.sd

    weights = wan_state_dict()
    for seed, (name, weight) in enumerate(weights.items()):
        if not weight.any() and name.endswith(".weight"):
            random = noise(*weight.shape, seed=seed) * weight.shape[-1] ** -0.5
            weights[name] = (random if weight.ndim == 2 else 1 + random).to(weight.dtype)
    with torch.inference_mode():
        return comfy.sd.load_diffusion_model_state_dict(weights)


@pytest.fixture(scope="module")
def clip_of(toy):
    return lambda model, **options: decoded(denoised(model, toy.latent["samples"], prompt(7, seed=1), **options))


@pytest.fixture(scope="module")
def without_winnow(model, clip_of):
    """A function that gives the clip with only that other node, or with none."""
    return functools.cache(lambda other=None: clip_of(other(model) if other else model))


@pytest.fixture
def lora_folder(comfyui, tmp_path, monkeypatch):
    import folder_paths

    parts.save_lora(tmp_path)
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "loras", ([str(tmp_path)], {".safetensors"}))


def test_heun_is_sparse_in_both_evaluations_of_a_step(toy, model, clip_of, without_winnow):
    patched, expected = toy.patch(model, **EVERY_BLOCK), clip_of(model, sampler="heun")
    assert psnr(clip_of(patched, sampler="heun"), expected) > SAME
    assert psnr(expected, without_winnow()) < CHANGED
    assert sparse_calls(toy.record(patched)) == at_steps(0, 1, 1)  # a step's second is at the next step's sigma


@pytest.mark.parametrize(
    ("negative_tokens", "forwards", "batch"), [(7, (0, 1), 2), (64, (0, 0, 1, 1), 1)], ids=["batched", "split"]
)
def test_cfg_keeps_its_conditions_apart(toy, model, clip_of, without_winnow, negative_tokens, forwards, batch):
    guided = {"cfg": 3.0, "negative": prompt(negative_tokens, seed=2)}  # ComfyUI batches only prompts of like length
    patched, expected = toy.patch(model, **EVERY_BLOCK), clip_of(model, **guided)
    assert psnr(clip_of(patched, **guided), expected) > SAME
    assert psnr(expected, without_winnow()) < CHANGED
    assert sparse_calls(toy.record(patched)) == at_steps(*forwards)
    assert {entry.heads for entry in toy.record(patched).on(Route.SPARSE)} == {batch * HEADS}


def test_two_passes_on_two_models_each_follow_their_own_node(toy, model):
    def clip(high_noise, low_noise):
        text = prompt(7, seed=1)
        halfway = denoised(high_noise, toy.latent["samples"], text, steps=4, last_step=2)
        return decoded(denoised(low_noise, halfway, text, steps=4, start_step=2, add_noise=False))

    first, second = (toy.patch(one, start_percent=0.2, **EVERY_BLOCK) for one in (model, toy.model))
    expected = clip(model, toy.model)
    assert psnr(clip(first, second), expected) > SAME
    assert sparse_calls(toy.record(first)) == at_steps(1)
    assert sparse_calls(toy.record(second)) == at_steps(0, 1)  # it starts past start_percent


@pytest.mark.parametrize("order", ORDERS)
def test_context_windows_of_unequal_length_are_each_sparse(toy, model, clip_of, without_winnow, order):
    patched = in_order(order, toy, parts.with_context_windows, model, **EVERY_BLOCK)
    assert psnr(clip_of(patched), without_winnow(parts.with_context_windows)) > SAME
    assert psnr(without_winnow(parts.with_context_windows), without_winnow()) < CHANGED
    record = toy.record(patched)
    assert sparse_calls(record) == at_steps(0, 0, 1, 1)
    assert [entry.tokens for entry in record.on(Route.SPARSE) if entry.layer == 0] == [176, 264, 176, 264]


@pytest.mark.usefixtures("lora_folder")
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("other", [parts.with_lora, parts.with_function_wrapper, parts.with_override])
def test_winnow_and_another_patch_both_act(toy, model, clip_of, without_winnow, other, order):
    patched = in_order(order, toy, other, model, **EVERY_BLOCK)
    assert psnr(clip_of(patched), without_winnow(other)) > SAME
    assert psnr(without_winnow(other), without_winnow()) < CHANGED
    assert sparse_calls(toy.record(patched)) == at_steps(0, 1)


@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize(("other", "calls"), [(parts.with_replaced_block, 2), (parts.with_patch_after_a_block, 1)])
def test_a_control_tower_acts_and_stays_dense(toy, model, clip_of, without_winnow, other, calls, order):
    patched = in_order(order, toy, other, model, **EVERY_BLOCK)
    assert psnr(clip_of(patched), without_winnow(other)) > SAME
    assert psnr(without_winnow(other), without_winnow()) < CHANGED
    record = toy.record(patched)
    assert sparse_calls(record) == at_steps(0, 1)  # the patched block's own attention too
    in_tower = [entry.step for entry in record.entries if entry.why_dense == "inside another node's block patch"]
    assert in_tower == [0] * calls + [1] * calls
    assert len(record.entries) == 2 * (2 * LAYERS + calls)


def test_a_second_winnow_keeps_the_patches_between_the_two(toy, model, clip_of, without_winnow):
    first = toy.patch(model, quality="custom", density=0.1, error_limit=0)
    second = toy.patch(parts.with_override(first), **EVERY_BLOCK)
    assert psnr(clip_of(second), without_winnow(parts.with_override)) > SAME
    assert sparse_calls(toy.record(second)) == at_steps(0, 1)
    assert len(toy.record(second).entries) == 4 * LAYERS
    assert toy.record(first) is None
