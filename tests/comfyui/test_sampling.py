"""The node in real sampling runs: what it computes, what it leaves alone, and what it says."""

import pytest
import torch
from workflow_parts import SLOT

from winnow_attention.demo.model import LAYERS
from winnow_attention.kernels.device.support import has_fp8
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.pipeline.retry import WORKSPACE_FRACTIONS
from winnow_attention.sampling.record import Route


def psnr(clip, reference):
    return float(-10 * (clip - reference).square().mean().log10())


def sparse_steps(record):
    return sorted({entry.step for entry in record.on(Route.SPARSE)})


def with_override(model, calls, chain):
    """A clone with another pack's override, which notes each call and either chains to the slot or takes it."""
    clone = model.clone()
    options = clone.model_options["transformer_options"]
    previous = options.get(SLOT) if chain else None

    def override(backend, *args, **kwargs):
        calls.append((args, kwargs))
        return previous(backend, *args, **kwargs) if previous else backend(*args, **kwargs)

    options[SLOT] = override
    return clone


def test_keeping_every_block_gives_the_unpatched_clip_and_leaves_nothing_behind(toy):
    before = toy.sample(toy.model, steps=4)
    patched = toy.patch(precision="16-bit", quality="custom", density=1.0, min_tokens=0, start_percent=0.0)
    clip = toy.sample(patched, steps=4)
    after = toy.sample(toy.model, steps=4)

    assert psnr(clip, before) >= 50
    sparse, passed_through = (toy.record(patched).on(path) for path in (Route.SPARSE, Route.PASSED_THROUGH))
    assert [(entry.step, entry.layer) for entry in sparse] == [(s, n) for s in range(4) for n in range(LAYERS)]
    assert {(entry.density, entry.precision, entry.triton) for entry in sparse} == {
        (1.0, "16-bit", torch.cuda.is_available())
    }
    assert [entry.why_dense for entry in passed_through] == ["cross-attention"] * 4 * LAYERS
    assert torch.equal(after, before)
    assert SLOT not in toy.model.model_options["transformer_options"]


def test_comfyui_samples_the_toy_model_as_its_own_definition_does(toy):
    from winnow_attention.demo.model import load_toy, sample

    expected = sample(load_toy("cpu"), (3, 8, 11), seed=0, steps=4).movedim(1, -1)
    assert psnr(toy.sample(toy.model, steps=4), expected) > 40


def test_fewer_blocks_move_the_clip_further_and_a_seed_repeats(toy, unpatched_clip):
    few, many = (toy.patch(method="sla", quality="custom", density=density, error_limit=0) for density in (0.2, 0.8))
    clip = toy.sample(few)
    assert psnr(clip, unpatched_clip) + 3 < psnr(toy.sample(many), unpatched_clip) < 100
    assert torch.equal(toy.sample(few), clip)
    assert [entry.density for entry in toy.record(few).on(Route.SPARSE)] == pytest.approx([0.2] * 2 * LAYERS)


@pytest.mark.parametrize(
    ("inputs", "why"), [({"sparsity": False}, "sparsity is off"), ({"min_tokens": 265}, "under min_tokens")]
)
def test_passing_every_call_through_changes_no_bit_and_says_why(toy, unpatched_clip, pass_details, inputs, why):
    assert torch.equal(toy.sample(toy.patch(**inputs)), unpatched_clip)
    assert pass_details().startswith(f"{4 * LAYERS} calls passed through") and why in pass_details()


@pytest.mark.parametrize(
    ("inputs", "options", "expected"),
    [
        ({"start_percent": 0.2}, {}, [1, 2, 3, 4]),
        ({"start_percent": 0.21, "end_percent": 0.6}, {}, [2, 3]),
        ({"dense_steps": "0, -2--1"}, {}, [1, 2]),
        ({"dense_steps": "1"}, {"sampler": "heun"}, [0, 2, 3, 4]),
        ({"dense_steps": "1"}, {"sampler": "dpm_2", "cfg": 2.0}, [0, 2, 3, 4]),
        ({"start_percent": 0.4, "dense_steps": "-1"}, {"start_step": 2}, [0, 1]),  # the second of two passes
    ],
)
def test_the_schedule_follows_sigma(toy, inputs, options, expected):
    assert sparse_steps(toy.run(toy.patch(**inputs), steps=5, **options)) == expected


def test_percents_follow_a_shift_that_is_set_after_the_node(toy):
    from comfy_extras.nodes_model_advanced import ModelSamplingSD3

    (shifted,) = ModelSamplingSD3().patch(toy.patch(start_percent=0.5), shift=1.0)
    assert sparse_steps(toy.run(shifted, steps=4)) == [2, 3]


def test_dense_layers_count_from_both_ends(toy):
    record = toy.run(toy.patch(dense_layers="0-2, -1"), steps=1)
    assert [entry.layer for entry in record.on(Route.SPARSE)] == [3, 4, 5, 6]


def test_lists_that_name_nothing_are_pointed_out(toy, winnow_log):
    toy.sample(toy.patch(dense_layers="30", dense_steps="5-9"))
    (line,) = winnow_log()
    assert "dense_steps names 5-9, but this sampler's steps are 0 to 1" in line
    assert "dense_layers names 30, but this model's layers are 0 to 7" in line


def test_cross_attention_is_dense_even_with_as_many_keys_as_queries(toy):
    record = toy.run(toy.patch(), steps=1, conditioning=[[torch.zeros(1, 264, 4096), {}]])
    assert {entry.why_dense for entry in record.entries} == {"cross-attention"}


@pytest.mark.parametrize("place", ["before", "after, chaining", "after, taking the slot"])
def test_another_override_gets_each_declined_call_once(toy, winnow_log, place):
    calls = []
    if place == "before":
        model = toy.patch(with_override(toy.model, calls, chain=False))
    else:
        model = with_override(toy.patch(), calls, chain="chaining" in place)
    for _ in range(2):
        calls.clear()
        record = toy.run(model, steps=1)
        assert len(record.on(Route.SPARSE)) == len(record.on(Route.PASSED_THROUGH)) == len(calls) == LAYERS
    args, kwargs = calls[0]
    assert (len(args), set(kwargs)) == (3, {"heads", "transformer_options", "_inside_attn_wrapper"})
    assert len(winnow_log()) == 2


def test_the_later_of_two_nodes_decides_sparsity(toy, unpatched_clip, winnow_log):
    first = toy.patch()
    assert torch.equal(toy.sample(toy.patch(first, sparsity=False)), unpatched_clip)
    assert ["the later one decides" in line for line in winnow_log()] == [True]
    assert sparse_steps(toy.run(first)) == [0, 1]


@pytest.mark.gpu
def test_calls_that_the_later_node_hands_on_run_dense_at_the_earlier_precision(toy):
    patched = toy.patch(toy.patch(precision="int8"), dense_steps="0")
    assert toy.sample(patched).isfinite().all()  # the toy's cross-attention is all zeros, which gives a scale of 0
    record = toy.record(patched)
    assert {entry.precision for entry in record.on(Route.SPARSE)} == {"16-bit"}
    assert [(entry.precision, entry.triton) for entry in record.on(Route.DENSE)] == [("int8", True)] * 3 * LAYERS


@pytest.mark.parametrize("precision", ["auto", "fp8"])
def test_8_bit_attention_stays_close_to_the_unpatched_clip(toy, unpatched_clip, precision):
    patched = toy.patch(precision=precision, quality="custom", density=1.0)
    assert 30 < psnr(toy.sample(patched), unpatched_clip) < 100
    expected = "fp8" if precision == "fp8" and has_fp8(toy.model.load_device) else "int8"
    assert {entry.precision for entry in toy.record(patched).on(Route.SPARSE)} == {expected}


def test_fp8_becomes_int8_on_a_device_without_it(toy, winnow_log, monkeypatch):
    monkeypatch.setattr("winnow_attention.sampling.dispatch.has_fp8", lambda device: False)
    clip = toy.sample(toy.patch(precision="fp8"))
    assert winnow_log()[0].count("int8 ran in its place") == 1
    assert torch.equal(clip, toy.sample(toy.patch(precision="int8")))


# A call that fits at no size says nothing of the next one, which starts again from the full workspace.
TRIES_OF_EVERY_CALL = len(WORKSPACE_FRACTIONS) * 2 * LAYERS


@pytest.mark.parametrize(
    ("error", "said", "tries"),
    [(RuntimeError("it\nbroke"), "it broke", 1), (torch.OutOfMemoryError(), "out of memory", TRIES_OF_EVERY_CALL)],
)
def test_a_failing_kernel_is_passed_through_and_said_once(
    toy, unpatched_clip, winnow_log, replace_work, error, said, tries
):
    calls = []

    def fail(call):
        calls.append(call.precision)
        raise error

    replace_work(attend, "run", fail)
    assert torch.equal(toy.sample(toy.patch()), unpatched_clip)
    (line,) = winnow_log()
    assert line.count(said) == 1
    assert len(calls) == tries


def test_cancelling_stops_the_run_and_the_next_one_starts_afresh(toy, monkeypatch):
    from comfy.model_management import InterruptProcessingException

    def cancel(call, execution):
        raise InterruptProcessingException

    patched = toy.patch()
    expected = toy.sample(patched)
    with monkeypatch.context() as patch, pytest.raises(InterruptProcessingException):
        patch.setattr(attend, "run", cancel)
        toy.sample(patched)
    assert torch.equal(toy.sample(patched), expected)
    assert len(toy.record(patched).entries) == 4 * LAYERS


def test_a_model_that_never_calls_the_hook_is_reported(toy, winnow_log):
    patched = toy.patch()
    patched.set_model_unet_function_wrapper(lambda apply_model, arguments: arguments["input"])
    toy.sample(patched)
    (line,) = winnow_log()
    assert "saw no attention call" in line


def test_a_sampler_that_skips_the_wrappers_gets_stock_attention_and_one_warning(toy, tensor_options, winnow_log):
    from comfy.ldm.modules.attention import attention_pytorch

    options = toy.patch().model_options["transformer_options"]
    x = torch.randn(1, 70, 128, generator=torch.Generator().manual_seed(0)).to(**tensor_options)
    for _ in range(2):
        assert torch.equal(attention_pytorch(x, x, x, 2, transformer_options=options), attention_pytorch(x, x, x, 2))
    (line,) = winnow_log()
    assert "idle" in line
