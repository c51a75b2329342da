"""Faults that attention patches have had in ComfyUI: leaking, idling unseen, losing their place."""

import functools
import gc
import json
import os
import subprocess
import sys
import weakref
from pathlib import Path as FilePath

import pytest
import torch
import workflow_parts as parts
from workflow_parts import FEW_LAYERS, SLOT, at_steps, denoised, noise, sparse_calls

from winnow_attention.cli.find_comfyui import PACK
from winnow_attention.demo.model import LAYERS
from winnow_attention.demo.wan_checkpoint import TEXT_DIM
from winnow_attention.sampling.record import Route

LOSSY = FEW_LAYERS | {"quality": "custom", "density": 0.3, "error_limit": 0}  # so that a leak would move the clip
ONE_LAYER = LOSSY | {"dense_layers": "1-7"}


def outline(value):
    """Nested dicts and lists as they are now, with every other object by identity."""
    if isinstance(value, dict):
        return {key: outline(inner) for key, inner in value.items()}
    return [outline(inner) for inner in value] if isinstance(value, list) else id(value)


def state_of(model):
    modules = [
        (type(module), "forward" in vars(module), len(module._forward_pre_hooks), len(module._forward_hooks))
        for module in model.model.modules()
    ]
    return outline([model.model_options, model.wrappers, model.callbacks, model.object_patches]), modules


def test_loading_and_running_the_pack_change_no_global_or_class(comfyui, tmp_path):
    command = [sys.executable, FilePath(__file__).with_name("host_changes.py"), comfyui, PACK]
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "-1"}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    registries = ["nodes.LOADED_MODULE_DIRS", "nodes.NODE_CLASS_MAPPINGS", "nodes.NODE_DISPLAY_NAME_MAPPINGS"]
    changes = json.loads(done.stdout.splitlines()[-1])
    assert [name for name in changes["loading"] if name != "nodes.EXTENSION_WEB_DIRS"] == registries
    assert (changes["sampling"], changes["sparse calls"]) == ([], 2)


def test_one_loader_feeds_a_patched_and_a_plain_sampler(toy, unpatched_clip):
    sibling = toy.model.clone()
    toy.sample(sibling, steps=1)
    before = state_of(toy.model)
    patched = toy.patch(**LOSSY)
    for plain in (toy.model, sibling):
        assert not torch.equal(toy.sample(patched), unpatched_clip)
        assert torch.equal(toy.sample(plain), unpatched_clip)
    assert state_of(toy.model) == before


def test_a_run_leaves_the_patched_model_and_the_random_numbers_as_they_were(toy):
    def next_random_numbers(model):
        torch.manual_seed(0)
        toy.sample(model, steps=1)
        return torch.rand(4).tolist(), torch.rand(4, device=toy.model.load_device).tolist()

    patched = toy.patch(parts.with_replaced_block(toy.model), **LOSSY)
    expected, before = next_random_numbers(toy.model), state_of(patched)
    assert next_random_numbers(patched) == expected
    assert state_of(patched) == before


def test_a_deleted_node_is_gone_even_if_its_run_failed(toy, unpatched_clip):
    def fail(*progress):
        raise ZeroDivisionError

    toy.sample(toy.patch(**LOSSY), steps=1)  # a compiler may keep the frames of the call that started it
    patched = toy.patch(**LOSSY)
    with pytest.raises(ZeroDivisionError):
        toy.sample(patched, callback=fail)
    record = weakref.ref(toy.record(patched))
    assert sparse_calls(record()) == at_steps(0)
    del patched
    assert torch.equal(toy.sample(toy.model), unpatched_clip)
    gc.collect()
    assert record() is None


@pytest.fixture
def sdpa_calls(comfyui, monkeypatch):
    """The query shapes of the calls that reach ComfyUI's own attention."""
    import comfy.ops

    shapes, sdpa = [], comfy.ops.scaled_dot_product_attention

    def counted(q, *args, **kwargs):
        shapes.append(tuple(q.shape))
        return sdpa(q, *args, **kwargs)

    monkeypatch.setattr(comfy.ops, "scaled_dot_product_attention", counted)
    return shapes


def warnings_in(caplog):
    return [line.getMessage() for line in caplog.records if (line.name, line.levelname) == ("winnow", "WARNING")]


@pytest.mark.parametrize(
    ("keywords", "said"),
    [
        ({"transformer_options": {}}, "cannot reach Winnow"),
        ({"attn_precision": torch.float32}, f"{2 * LAYERS} attention calls ran without Winnow"),
    ],
    ids=["it skips the hook", "every call is passed through"],
)
def test_a_model_that_winnow_cannot_serve_is_reported(toy, unpatched_clip, monkeypatch, caplog, keywords, said):
    import comfy.ldm.wan.model as wan

    attention = wan.optimized_attention
    monkeypatch.setattr(wan, "optimized_attention", lambda *args, **kwargs: attention(*args, **kwargs | keywords))
    assert torch.equal(toy.sample(toy.patch()), unpatched_clip)
    assert said in warnings_in(caplog)[-1]


def test_a_node_that_takes_the_slot_at_every_step_is_reported(toy):
    from comfy.patcher_extension import CallbacksMP

    def take_slot(patcher, timestep, model_options):
        model_options["transformer_options"][SLOT] = lambda backend, *args, **kwargs: backend(*args, **kwargs)

    patched = toy.patch()
    patched.add_callback(CallbacksMP.ON_PREPARE_STATE, take_slot)
    toy.sample(patched, steps=1)
    assert toy.record(patched).winner == "test_a_node_that_takes_the_slot_at_every_step_is_reported"


def test_a_short_clip_at_the_defaults_costs_no_extra_attention(toy, unpatched_clip, sdpa_calls, caplog):
    from winnow_attention.nodes import WinnowAttention

    toy.sample(toy.model)
    expected = sdpa_calls.copy()
    sdpa_calls.clear()
    assert torch.equal(toy.sample(WinnowAttention.execute(toy.model)[0]), unpatched_clip)
    assert sdpa_calls == expected and len(expected) == 4 * LAYERS
    (line,) = warnings_in(caplog)
    assert "has 264 tokens, too few for min_tokens" in line


def test_the_dense_warm_up_keeps_the_users_backend_and_every_run_says_so(toy, pass_details):
    def fast_backend(backend, *args, **kwargs):
        layers.append(kwargs["transformer_options"]["block_index"])
        return backend(*args, **kwargs)

    model = toy.model.clone()
    model.model_options["transformer_options"][SLOT] = fast_backend
    patched = toy.patch(model, precision="auto", start_percent=0.5, **FEW_LAYERS)
    for _ in range(2):
        layers = []
        toy.sample(patched)
        assert layers[: 2 * LAYERS] == sorted(2 * list(range(LAYERS)))
        counts = [len(toy.record(patched).on(path)) for path in Route]
        assert counts == [3, 0, len(layers)] and sum(counts) == 4 * LAYERS
        assert "3 sparse calls" in pass_details() and f"{LAYERS} x before start_percent" in pass_details()


def with_cache(model):
    from comfy_extras.nodes_easycache import EasyCacheNode

    return EasyCacheNode.execute(model, reuse_threshold=1e9, start_percent=0.0, end_percent=0.6, verbose=False)[0]


@pytest.mark.parametrize(
    ("other", "options", "forwards"),
    [
        (None, {"sampler": "heun"}, 15),
        (None, {"cfg": 2.0, "negative": [[torch.zeros(1, 64, TEXT_DIM), {}]]}, 16),
        (with_cache, {}, 5),
    ],
    ids=["heun", "split CFG", "a cache skips steps"],
)
def test_each_forward_is_placed_by_its_own_sigma(toy, other, options, forwards):
    def note_sigma(arguments):
        if arguments["transformer_options"]["block_index"] == 0:
            sigmas.append(float(arguments["transformer_options"]["sigmas"][0]))
            schedule[:] = arguments["transformer_options"]["sample_sigmas"].tolist()
        return arguments["x"]

    sigmas, schedule = [], []
    model = toy.patch(start_percent=0.2, end_percent=0.8, dense_steps="-3", **ONE_LAYER)  # of 8 steps, 2-4 and 6
    model.set_model_attn1_patch(note_sigma)
    denoised(other(model) if other else model, toy.latent["samples"][:, :, :2], toy.conditioning, steps=8, **options)

    steps = [schedule.index(sigma) for sigma in sigmas]
    first_layer = [e for e in toy.record(model).entries if e.layer == 0 and e.why_dense != "cross-attention"]
    assert len(steps) == forwards
    assert [entry.step for entry in first_layer] == steps
    assert [entry.path is Route.SPARSE for entry in first_layer] == [step in (2, 3, 4, 6) for step in steps]


def test_a_pass_after_an_upscale_owes_nothing_to_the_first(toy):
    node = functools.partial(toy.patch, start_percent=0.2, dense_steps="-1", **ONE_LAYER)
    patched = node()
    small = denoised(patched, torch.zeros(1, 16, 2, 12, 14), toy.conditioning, steps=20)
    assert [step for step, _ in sparse_calls(toy.record(patched))] == list(range(4, 19))

    large = torch.nn.functional.interpolate(small.float(), scale_factor=(1, 2, 2))
    denoised(toy.model, large, toy.conditioning, steps=1)  # lets a GPU's libraries settle on this size
    refine = functools.partial(denoised, latent=large, positive=toy.conditioning, steps=8, denoise=0.5)
    assert torch.equal(refine(patched), refine(node()))
    sparse = toy.record(patched).on(Route.SPARSE)
    assert [(entry.step, entry.tokens) for entry in sparse] == [(step, 336) for step in range(7)]
    assert [entry.step for entry in sparse if entry.planned] == [0, 4]


def test_a_requeued_prompt_starts_from_its_first_step_after_a_cancel(toy):
    from comfy import model_management

    def cancel_at_the_second_step(step, *progress):
        model_management.interrupt_current_processing(step == 1)

    node = functools.partial(toy.patch, dense_steps="0", **LOSSY)
    expected, patched = toy.sample(node(), steps=3), node()
    other_input = toy.latent["samples"] + noise(*toy.latent["samples"].shape, seed=1)
    try:
        with pytest.raises(model_management.InterruptProcessingException):
            denoised(patched, other_input, toy.conditioning, steps=3, denoise=0.5, callback=cancel_at_the_second_step)
    finally:
        model_management.interrupt_current_processing(False)
    assert sparse_calls(toy.record(patched)) == at_steps(1)
    assert torch.equal(toy.sample(patched, steps=3), expected)
    assert sparse_calls(toy.record(patched)) == at_steps(1, 2)
