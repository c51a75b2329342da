"""A render outlives a failed kernel and scarce memory, and ends at once when it is cancelled."""

import gc

import pytest
import torch

from winnow_attention.demo.model import LAYERS
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.pipeline import attend, steps
from winnow_attention.sampling.record import Route


def test_a_failed_kernel_is_not_tried_again_in_a_later_run_or_at_another_size(
    toy, monkeypatch, replace_work, winnow_log
):
    tried, run = [], attend.run

    def no_rung_for_sla(call):
        tried.append(call.sparsity.method)
        if call.sparsity.method == "sla":
            raise ladder.NoConfigFits("no tile fits this GPU's 1 bytes of shared memory at head dim 128")
        return run(call)

    replace_work(attend, "run", no_rung_for_sla)
    toy.sample(toy.patch(method="sla"), steps=1)
    monkeypatch.setitem(toy.latent, "samples", toy.latent["samples"][:, :, :2])
    toy.sample(toy.model, steps=1)  # on a GPU, a first run may differ from later ones
    assert torch.equal(toy.sample(toy.patch(method="sla"), steps=1), toy.sample(toy.model, steps=1))
    assert tried == ["sla"]
    assert [line.count("no tile fits") for line in winnow_log()] == [1, 1]
    assert len(toy.run(toy.patch(method="window"), steps=1).on(Route.SPARSE)) == LAYERS


def never_replay(monkeypatch):
    """On a GPU a repeated call skips the Python that these tests hook."""
    monkeypatch.setattr("winnow_attention.kernels.jit.replayed", lambda work, *arguments: work(*arguments))


def test_scarce_memory_changes_no_bit_and_moves_the_plans_off_the_device(toy, monkeypatch):
    from winnow_attention.sampling.plan_cache import PlanCache

    patched = toy.patch(quality="custom", density=0.4, error_limit=0)
    expected, run_chunk, heads, left = toy.sample(patched), steps.run_chunk, [], []

    def one_head_fits(backend, options, inputs, *rest):
        heads.append(inputs.k.shape[1])  # planning runs each head's queries in several orders
        if len(heads) > 3 and heads[-1] > 1:
            raise torch.OutOfMemoryError
        return run_chunk(backend, options, inputs, *rest)

    clear = PlanCache.clear
    monkeypatch.setattr(steps, "run_chunk", one_head_fits)
    never_replay(monkeypatch)
    monkeypatch.setattr(
        PlanCache, "clear", lambda self: left.append((self.device_bytes, self.total_bytes)) or clear(self)
    )
    assert torch.equal(toy.sample(patched), expected)
    assert len(toy.record(patched).on(Route.SPARSE)) == 2 * LAYERS
    assert heads.count(2) == 3 + 2 + 1  # the share that fitted is kept to, but for one later try of a larger one
    assert left[0][0] == 0 < left[0][1]


def test_ten_runs_leave_no_tensor_behind(toy):
    def tensors():
        gc.collect()
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    patched = toy.patch(dense_layers="1-7")
    toy.sample(patched, steps=1)
    held = tensors()
    for _ in range(10):
        toy.sample(patched, steps=1)
    assert tensors() <= held


def test_the_cancel_button_stops_a_call_midway_and_leaves_nothing(toy, monkeypatch, winnow_log):
    from comfy import model_management

    patched, pack, finished = toy.patch(), steps.pack, []
    expected = toy.sample(patched)

    def press_cancel(*args):
        model_management.interrupt_current_processing()
        finished.append(pack(*args))

    with monkeypatch.context() as patch, pytest.raises(model_management.InterruptProcessingException):
        patch.setattr(steps, "pack", press_cancel)
        never_replay(patch)
        toy.sample(patched)
    assert not finished and not model_management.processing_interrupted()
    assert len(toy.record(patched).entries) == 1 and "did nothing" not in winnow_log()[-1]
    assert torch.equal(toy.sample(patched), expected)


def test_a_pass_that_fails_before_any_attention_does_not_blame_the_node(toy, winnow_log):
    patched = toy.patch()
    patched.set_model_unet_function_wrapper(lambda apply_model, arguments: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        toy.sample(patched)
    assert winnow_log() == ["Winnow: the pass stopped with an error before its first attention call."]
