"""A step is one that runs, however the sampler pads, trims or flips the sigmas that it was given."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from workflow_parts import noise

from winnow_attention.sampling.causes import Cause
from winnow_attention.sampling.record import Route
from winnow_attention.sampling.schedule import Schedule
from winnow_attention.sampling.settings import NodeInputs, Settings

SIGMAS = [1.0, 0.75, 0.5, 0.25, 0.0]


def schedule_of(sigmas, dense_steps=""):
    return Schedule(Settings.from_inputs(NodeInputs(dense_steps=dense_steps)), sigmas, lambda percent: 1 - percent)


def sampled(toy, given_sigmas, to_run):
    import comfy.sample
    import comfy.samplers
    from comfy.k_diffusion.sampling import sample_euler

    sampler = comfy.samplers.KSAMPLER(lambda model, x, _, **rest: sample_euler(model, x, x.new_tensor(to_run), **rest))
    model, latent = toy.patch(method="sla", dense_steps="0, -1", dense_layers="1-7"), toy.latent["samples"][:, :, :1]
    conds, sigmas = (toy.conditioning, toy.conditioning), torch.tensor(given_sigmas)
    with torch.inference_mode():
        comfy.sample.sample_custom(
            model, noise(*latent.shape, seed=0), 1.0, sampler, sigmas, *conds, latent, None, None, True
        )
    return toy.record(model)


@pytest.mark.parametrize(
    ("given_sigmas", "to_run"),
    [
        ([0.0, *SIGMAS, 0.0], SIGMAS),
        ([0.0, *SIGMAS[:-1], 0.1, 0.0], [*SIGMAS[:-1], 0.1]),
        ([*SIGMAS[::-1], 0.0], [0.01, *SIGMAS[-2::-1]]),
        ([*SIGMAS, 0.0, 0.0], SIGMAS),
        ([1.0, 0.9, *SIGMAS[1:]], [0.9, *SIGMAS[1:]]),
        (SIGMAS, [0.0001, *SIGMAS[-2::-1]]),
        ([*SIGMAS[:-1], 0.1, 0.0], [0.1, *SIGMAS[-2::-1]]),
    ],
    ids=[
        "padded",
        "padded, with noise left",
        "unsampling",
        "extra zeros",
        "trimmed",
        "flipped",
        "flipped without zero",
    ],
)
def test_the_first_and_the_last_step_that_run_are_the_dense_ones(toy, given_sigmas, to_run):
    record = sampled(toy, given_sigmas, to_run)
    calls = [
        (entry.step, entry.path is Route.SPARSE) for entry in record.entries if entry.token_layout and not entry.layer
    ]
    assert (record.steps, calls, record.notes) == (4, [(0, False), (1, True), (2, True), (3, False)], [])


def test_a_sampler_that_stops_early_is_pointed_out_with_the_number_to_write(toy):
    (note,) = sampled(toy, SIGMAS, SIGMAS[:3]).notes
    assert "Write 1 in place of -1" in note


def test_a_schedule_that_restarts_numbers_each_visit_to_a_sigma():
    schedule = schedule_of([1.0, 0.5, 0.25, 0.5, 0.25, 0.0, 0.5, 0.0])
    assert [schedule.advance(sigma)[0] for sigma in (1.0, 0.5, 0.25, 0.5, 0.25, 0.5)] == list(range(6))


@given(st.lists(st.integers(1, 1000), min_size=2, max_size=20, unique=True), st.booleans(), st.data())
def test_steps_are_numbered_from_the_first_that_runs(levels, padded, data):
    sigmas = [*sorted((level / 1000 for level in levels), reverse=True), 0.0]
    running = sigmas[data.draw(st.integers(0, len(levels) - 1)) : -1]
    schedule = schedule_of([0.0, *sigmas, 0.0] if padded else sigmas, "-1")
    causes = [None] * (len(running) - 1) + [Cause.IN_DENSE_STEPS]
    assert [schedule.advance(sigma) for sigma in running] == list(enumerate(causes))
