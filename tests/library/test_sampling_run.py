"""`SamplingRun`, the node's behaviour for a pipeline with its own loop. It needs no ComfyUI."""

import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn.functional import scaled_dot_product_attention

from winnow_attention import Route, SamplingRun, Sparsity, attention
from winnow_attention.kernels.spec.precision import MODES
from winnow_attention.sampling.plan_cache import PlanCache
from winnow_attention.serving.inputs import settings_from


def randn(*shape, seed):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def test_the_schedule_the_layers_and_the_protected_tokens_act_as_in_the_node():
    q, k, v = (randn(1, 2, 600, 64, seed=seed) for seed in range(3))
    dense, outputs = scaled_dot_product_attention(q, k, v), {}
    inputs = {"precision": "16-bit", "quality": "custom", "error_limit": 0, "min_tokens": 0}
    with SamplingRun(steps=4, layers=2, start_percent=0.25, dense_steps="-1", dense_layers="0", **inputs) as run:
        for step in range(4):
            run.begin_forward(step, randn(1, 4, 8, 8, seed=step))
            for layer in range(2):
                outputs[step, layer] = run.attention(q, k, v, layer=layer, protected=[(0, 77)])
    sparse = run.record.on(Route.SPARSE)
    assert [(entry.step, entry.layer) for entry in sparse] == [(1, 1), (2, 1)]
    assert sparse[0].planned and all(0 < entry.density < 1 and entry.error > 0 for entry in sparse)
    assert [place for place, out in outputs.items() if not torch.equal(out, dense)] == [(1, 1), (2, 1)]
    torch.testing.assert_close(outputs[1, 1][:, :, :77], dense[:, :, :77], atol=1e-3, rtol=1e-3)


def test_a_call_before_a_forward_or_a_step_outside_the_pass_says_what_to_do():
    x, run = torch.zeros(1, 1, 8, 64), SamplingRun(steps=2, layers=1)
    with pytest.raises(RuntimeError, match="begin_forward"):
        run.attention(x, x, x, layer=0)
    with pytest.raises(ValueError, match="from 0 to 1"):
        run.begin_forward(2, x)


def test_conditions_give_the_same_bits_batched_or_one_after_the_other():
    def outputs(forwards):
        with SamplingRun(steps=1, layers=1, min_tokens=0, quality="custom", error_limit=0) as run:
            for q, k, v in zip(*(x.chunk(forwards) for x in qkv), strict=True):
                run.begin_forward(0, latent.expand(len(q), -1))
                yield run.attention(q, k, v, layer=0, protected=[(0, 77)])
        assert sum(entry.planned for entry in run.record.entries) == 1

    qkv, latent = [randn(2, 2, 877, 64, seed=seed) for seed in range(3)], randn(1, 99, seed=3)
    assert torch.equal(*(torch.cat(list(outputs(forwards))) for forwards in (1, 2)))


def sampled(steps=(0,), total=None, seed=0, batch=1, **inputs):
    """The last output, and the run."""
    q, k, v = randn(3, batch, 1, 700, 32, seed=seed).bfloat16()
    with SamplingRun(total or len(steps), 1, min_tokens=0, **inputs) as run:
        for step in steps:
            run.begin_forward(step, v)
            out = run.attention(q, k, v, layer=0)
    return out, run


def dense_steps_of(run):
    return [call.step for call in run.record.entries if call.path is not Route.SPARSE]


@pytest.mark.parametrize("steps", [range(2, 10), [9, 8, 7, 6], [5, 6, 6, 7, 5]], ids=str)
def test_steps_keep_the_numbers_that_they_are_given(steps):
    run = sampled(steps, total=10, dense_steps="6", method="sla")[1]
    assert [call.step for call in run.record.entries] == list(steps) and set(dense_steps_of(run)) == {6}
    assert run.record.steps == 10


@pytest.mark.parametrize(
    "given",
    ["0, 1, -1", [0, 1, -1], (0, 1, 3), {0, 1, 3}, [range(2), -1], ["0-1", 3], torch.tensor([0, 1, 3])],
    ids=repr,
)
def test_a_list_of_steps_may_have_any_of_pythons_forms(given):
    assert dense_steps_of(sampled(range(4), dense_steps=given, method="sla")[1]) == [0, 1, 3]


@pytest.mark.parametrize(("given", "due"), [(0, [0]), (range(1, 3), [1, 2]), (None, []), ([], [])])
def test_a_list_of_steps_may_be_one_number_a_range_or_empty(given, due):
    assert dense_steps_of(sampled(range(4), dense_steps=given, method="sla")[1]) == due


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "inputs",
    [
        {"sparsity": Sparsity("sla", density=0.5, block_size=(64, 64))},
        {"method": "sla", "density": 0.5, "block_size": (64, 64)},
        {"method": "sla", "quality": "custom", "density": 0.5, "block_size": "64x64"},
    ],
)
def test_a_sparsity_and_the_keywords_mean_what_they_do_in_attention(inputs):
    q, k, v = randn(3, 1, 1, 700, 32, seed=0).bfloat16()
    due = attention(q, k, v, precision="auto", sparsity=Sparsity("sla", density=0.5, block_size=(64, 64)))
    assert torch.equal(sampled(**inputs)[0], due)


def test_an_error_limit_alone_keeps_the_default_density():
    sparsity = settings_from({"error_limit": 0.05}).sparsity
    assert (sparsity.density, sparsity.limit) == (settings_from({}).sparsity.density, 0.05)


@pytest.mark.parametrize("precision", [name for name in MODES if name != "auto"])
def test_every_precision_of_the_library_runs(precision):
    assert sampled(precision=precision, method="sla")[1].record.entries[0].precision == precision


@pytest.mark.parametrize("precision", ["fp8", "fp8-qk"])
def test_each_fp8_precision_becomes_int8_on_a_device_without_it(monkeypatch, precision):
    monkeypatch.setattr("winnow_attention.sampling.dispatch.has_fp8", lambda device: False)
    with pytest.warns(RuntimeWarning, match="int8 ran in its place"):
        out = sampled(precision=precision)[0]
    assert torch.equal(out, sampled(precision="int8")[0])


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"sparsity": "high"}, "sparsity cannot be 'high'"),
        ({"sparsity": 0.1}, "sparsity cannot be 0.1"),
        ({"sparsity": Sparsity(), "density": 0.3}, "already sets density"),
        ({"sparsity": Sparsity(protected=[(0, 9)])}, "belong to each call"),
        ({"sparsity": False, "quality": "best"}, "quality cannot be 'best'"),
        ({"sparsity": False, "dense_steps": "x"}, "dense_steps: 'x'"),
        ({"quality": "high", "density": 7}, "density is 7"),
        ({"block_size": (16, 16)}, "block_size cannot be"),
        ({"block_size": "16x16"}, "block_size cannot be"),
        ({"precision": "int4"}, "precision cannot be 'int4'.*int8-full"),
        ({"start_percent": "0.2"}, "start_percent is '0.2'"),
        ({"start_percent": 20}, "start_percent is 20"),
        ({"min_tokens": -1}, "min_tokens is -1"),
        ({"dense_layers": [0.5]}, "dense_layers: '0.5'"),
        ({"dense_steps": True}, "dense_steps: 'True'"),
        ({"densty": 0.1}, "no input called 'densty'"),
    ],
)
def test_an_invalid_value_raises_with_its_cause_even_where_it_would_be_idle(inputs, message):
    with pytest.raises((TypeError, ValueError), match=message):
        SamplingRun(2, 1, **inputs)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"quality": "high", "density": 0.3}, "Winnow ignores density, since quality is 'high'."),
        ({"block_size": "32x32"}, "Winnow ignores block_size, since method is 'clustered'."),
        ({"save_vram": True}, "Winnow ignores save_vram, since only the ComfyUI node can run a model in pieces."),
        ({"sparsity": False, "dense_steps": [0]}, "Winnow ignores dense_steps, since sparsity is False."),
    ],
)
def test_an_idle_value_warns_once(inputs, message):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            SamplingRun(2, 1, **inputs)
    assert [str(warning.message) for warning in caught] == [message]


def test_inputs_that_the_pass_left_idle_are_warned_of_at_its_end():
    with pytest.warns(RuntimeWarning, match="dense_steps names 5"):
        sampled(dense_steps=[5], method="sla")
    with pytest.warns(RuntimeWarning, match="No attention call reached"), SamplingRun(1, 1):
        pass
    x = randn(1, 1, 700, 32, seed=0)
    with pytest.warns(RuntimeWarning, match="ignores protected"), SamplingRun(1, 1, protect="off", min_tokens=0) as run:
        run.begin_forward(0, x)
        run.attention(x, x, x, layer=0, protected=[(0, 9)])
    with pytest.warns(RuntimeWarning, match="ignores grid"), SamplingRun(1, 1, min_tokens=0) as run:
        run.begin_forward(0, x)
        run.attention(x, x, x, layer=0, grid=(7, 10, 11))


def test_no_sparsity_is_dense_as_in_attention():
    assert settings_from({"sparsity": None}).sparsity is None


@pytest.mark.parametrize(
    ("place", "message"),
    [({"layer": 2}, "layer is 2"), ({"layer": None}, "layer is None"), ({"layer": 0, "grid": (8, 1)}, "grid cannot")],
)
def test_a_call_in_no_place_of_the_model_is_refused(place, message):
    x, run = torch.zeros(1, 1, 8, 64), SamplingRun(steps=1, layers=2)
    run.begin_forward(0, x)
    with pytest.raises(ValueError, match=message):
        run.attention(x, x, x, **place)


def test_a_run_that_has_ended_cannot_go_on():
    with pytest.raises(RuntimeError, match="has ended"):
        sampled(method="sla")[1].begin_forward(0, torch.zeros(1, 1))


def test_a_cancelled_run_frees_its_plans(monkeypatch):
    alive, keep, x = weakref.WeakSet(), PlanCache.keep, randn(1, 1, 700, 32, seed=0)
    monkeypatch.setattr(PlanCache, "keep", lambda cache, key, plan: (alive.add(plan), keep(cache, key, plan)))
    with pytest.raises(KeyboardInterrupt), SamplingRun(2, 1, min_tokens=0) as run:
        run.begin_forward(0, x)
        run.attention(x, x, x, layer=0)
        assert len(alive) == 1
        raise KeyboardInterrupt
    assert not alive and run.record.stopped


def test_runs_in_threads_give_the_bits_that_they_give_alone():
    def output(seed):
        return sampled(range(2), seed=seed, error_limit=0)[0]

    with ThreadPoolExecutor(3) as pool:
        assert all(map(torch.equal, list(pool.map(output, range(3))), map(output, range(3))))


def test_the_report_and_the_record_have_the_error_of_each_item_of_a_batch():
    q, k, v = randn(3, 2, 2, 700, 32, seed=0).bfloat16()
    sparsity = Sparsity("sla", 0.3, error_limit=0.05)
    q[1] = k[1] = 2 * randn(1, 1, 11, 32, seed=1).repeat_interleave(64, 2)[:, :, :700]  # each block attends to itself
    stats = attention(q, k, v, precision="auto", sparsity=sparsity, return_stats=True)[1]
    with SamplingRun(1, 1, sparsity=sparsity, min_tokens=0) as run:
        run.begin_forward(0, v)
        run.attention(q, k, v, layer=0)
        assert "1 sparse call" in run.report() and "node" not in run.report()
    (call,) = run.record.entries
    assert call.item_densities == pytest.approx(stats.density.mean(1).tolist())
    assert call.item_errors == pytest.approx(stats.error.mean(1).tolist())
    assert call.item_densities[0] > call.density > call.item_densities[1]


def test_autocast_acts_as_it_does_on_pytorchs_attention():
    q, k, v = randn(3, 1, 1, 700, 32, seed=0)
    with SamplingRun(1, 1, min_tokens=0) as run, torch.autocast("cpu", torch.bfloat16):
        run.begin_forward(0, v)
        out = run.attention(q, k, v.bfloat16(), layer=0)
    assert torch.equal(out, sampled()[0])
