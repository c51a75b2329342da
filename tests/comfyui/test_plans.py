"""Which calls share a token order, for how long, and where it is kept."""

import gc
import weakref
from pathlib import Path

import pytest
import torch
from tiny_sampling import tiny_of
from workflow_parts import denoised

from winnow_attention.kernels.library.api import Sparsity
from winnow_attention.kernels.pipeline import attend, planner
from winnow_attention.kernels.spec.sparsity import Plan
from winnow_attention.sampling import plan_cache
from winnow_attention.sampling.record import Route

ONE_LAYER = {"dense_layers": "1-7"}


def planned(record):
    """Whether each sparse call made a plan, as a string of 1s and 0s."""
    return "".join(str(int(entry.planned)) for entry in record.on(Route.SPARSE))


def around_each_forward(model, wrapper):
    """`wrapper(forward, x, conditions)` decides how the model is evaluated, as tiling and guidance packs do."""

    def wrap(apply_model, arguments):
        return wrapper(lambda x, c: apply_model(x, arguments["timestep"], **c), arguments["input"], arguments["c"])

    model.set_model_unet_function_wrapper(wrap)
    return model


@pytest.fixture
def made(replace_work):
    """Weak references to the plans that are made."""
    references, make_plan = [], planner.make_plan

    def watched(call):
        plan = make_plan(call)
        references.append(weakref.ref(plan))
        return plan

    replace_work(planner, "make_plan", watched)
    return references


def test_a_plan_is_renewed_every_fourth_sparse_step(toy, made):
    record = toy.run(toy.patch(dense_steps="0, 3", **ONE_LAYER), steps=8)
    assert planned(record) == "100010"
    assert len(made) == 2


@pytest.fixture
def used(replace_work):
    """The sparse calls that reach the kernels."""
    calls, run = [], attend.run
    replace_work(attend, "run", lambda call: calls.append(call) or run(call))
    return calls


def test_each_layer_gets_its_own_plan_back(toy, used):
    toy.sample(toy.patch(dense_layers="3-7"))
    orders = [id(call.plan.q_order) for call in used]
    assert len(set(orders)) == 3 and orders[:3] == orders[3:]


@pytest.mark.parametrize("memory_is_short", [False, True])
def test_a_batch_under_guidance_uses_one_order_for_each_latent(toy, used, monkeypatch, memory_is_short):
    if memory_is_short:
        monkeypatch.setattr(type(toy.model), "get_free_memory", lambda *args: 0)
    patched, two_latents = toy.patch(**ONE_LAYER), toy.latent["samples"].repeat(2, 1, 1, 1, 1)
    denoised(patched, two_latents, toy.conditioning, steps=1, cfg=3.0)
    assert [len(call.q) for call in used] == ([2, 2] if memory_is_short else [4])
    assert planned(toy.record(patched)) == ("10" if memory_is_short else "1")
    order = used[0].plan.k_order
    assert all(call.plan.k_order is order for call in used)
    assert len(order) == 2 and not torch.equal(*order)


@pytest.mark.parametrize(("protect", "plans"), [("all", "10"), ("off", "11")])
def test_prompts_of_different_lengths_share_an_order_if_they_are_protected(tensor_options, used, protect, plans):
    from winnow_attention.patches.install import last_record

    tiny = tiny_of("SD3", tensor_options["dtype"])
    patched = tiny.patch(density=0.3, dense_layers="1-2", protect=protect)
    tiny.sample(patched, negative=71)
    assert planned(last_record(patched)) == plans
    assert used[0].q.shape[2] + 71 - 13 == used[1].q.shape[2] and used[0].sparsity.grid == (1, 19, 23)


def test_conditions_on_different_areas_get_their_own_orders_in_one_batch(toy, used):
    text = toy.conditioning[0][0]
    areas = [[text, {"area": (3, 16, 10, 0, 0, left), "strength": 1.0}] for left in (0, 12)]
    toy.sample(toy.patch(**ONE_LAYER), conditioning=areas, steps=1)
    assert [(len(call.q), len(call.plan.q_order)) for call in used] == [(2, 2)]


def test_a_renewed_plan_starts_from_the_one_before(toy, replace_work):
    given, make_plan = [], planner.make_plan
    replace_work(planner, "make_plan", lambda call: given.append(call.plan is not None) or make_plan(call))
    assert planned(toy.run(toy.patch(**ONE_LAYER), steps=3)) == "101"
    assert given == [False, True]


@pytest.mark.gpu
def test_the_pinned_memory_of_plans_is_returned_when_the_pass_ends(monkeypatch):
    def pinned_bytes():
        return torch.cuda.host_memory_stats().get("allocated_bytes.current", 0)

    monkeypatch.setattr(plan_cache, "DEVICE_BUDGET", 0)
    order, store = torch.zeros(1, 40, 75_600, dtype=torch.int32, device="cuda"), plan_cache.PlanCache()
    before = pinned_bytes()
    for layer in range(8):
        store.keep(layer, Plan(Sparsity(), order, order))
    assert pinned_bytes() > before + 8 * order.nbytes
    store.clear()
    assert pinned_bytes() <= before


def test_context_windows_are_told_apart_by_their_frames(toy):
    from comfy_extras.nodes_context_windows import ContextWindowsManualNode

    windows = {"context_length": 2, "context_overlap": 1, "context_schedule": "standard_static", "context_stride": 1}
    rest = {"closed_loop": False, "fuse_method": "pyramid", "dim": 2, "freenoise": False, "causal_window_fix": False}
    model = ContextWindowsManualNode.execute(toy.patch(**ONE_LAYER), **windows, **rest)[0]
    assert planned(toy.run(model)) == "1100"


def test_a_window_that_has_moved_is_another_latent():
    def key(step, frames):
        return store.begin_forward(step, 9, 1 - step / 9, torch.full((1, 4), step), frames).key

    store = plan_cache.PlanCache()
    assert key(0, (0, 1)) == key(1, (0, 1)) != key(2, (1, 2))


def test_tiles_of_one_condition_do_not_share(toy):
    def in_two_tiles(forward, x, c):
        return torch.cat([forward(tile, c) for tile in x.chunk(2, dim=3)], dim=3)

    assert planned(toy.run(around_each_forward(toy.patch(**ONE_LAYER), in_two_tiles))) == "1100"


def test_heuns_second_evaluation_of_a_sigma_is_no_second_tile(toy):
    assert planned(toy.run(toy.patch(**ONE_LAYER), steps=4, sampler="heun")) == "1001000"


@pytest.mark.parametrize("sigma", [14.0, 1.0, 0.03])
def test_tiles_of_one_flat_picture_are_told_apart_by_their_noise_and_a_corrected_tile_is_not(sigma):
    store, noise = plan_cache.PlanCache(), torch.randn(3, 1, 4000, generator=torch.Generator().manual_seed(0))
    latents = 2 + sigma * torch.stack([noise[0], noise[1], noise[0] + 0.2 * noise[2], noise[1] + 0.2 * noise[2]])
    keys = [store.begin_forward(0, 9, sigma, latent, None).key for latent in latents]
    assert keys[0] != keys[1] and keys[2:] == keys[:2]


def test_the_manual_gives_the_most_pinned_ram_that_plans_take():
    manual = Path(__file__).parents[2] / "docs/troubleshooting.md"
    assert f"{plan_cache.TOTAL_BUDGET // 2**30} GiB of pinned RAM" in manual.read_text()


def test_sla_makes_no_plans(toy, made):
    assert planned(toy.run(toy.patch(method="sla", **ONE_LAYER))) == "00"
    assert not made


def test_cancelling_drops_the_plans_and_the_next_run_makes_its_own(toy, made):
    from comfy.model_management import InterruptProcessingException

    def cancel(*progress):
        assert [plan() is not None for plan in made] == [True]
        raise InterruptProcessingException

    patched = toy.patch(**ONE_LAYER)
    with pytest.raises(InterruptProcessingException) as cancelled:  # its traceback holds the run
        toy.sample(patched, callback=cancel)
    gc.collect()
    assert cancelled.traceback and made[0]() is None
    assert planned(toy.run(patched)) == "10"


def test_where_plans_are_kept_changes_no_bit(toy, monkeypatch):
    inputs = {"quality": "custom", "density": 0.3, "error_limit": 0, "dense_layers": "3-7"}
    expected = toy.sample(toy.patch(**inputs))
    moved, to = [], Plan.to
    monkeypatch.setattr(Plan, "to", lambda plan, device, **how: moved.append(device) or to(plan, device, **how))
    monkeypatch.setattr(plan_cache, "DEVICE_BUDGET", 0)
    assert torch.equal(toy.sample(toy.patch(**inputs)), expected)
    assert moved.count("cpu") >= 3


def test_a_14b_model_at_720p_keeps_every_plan_within_the_vram_budget(monkeypatch):
    order = torch.empty(2, 40, 75_600, dtype=torch.int32, device="meta")  # both conditions in one batch
    plan, in_host_memory = Plan(Sparsity(), order, order), Plan(Sparsity(), order, order)
    monkeypatch.setattr(Plan, "to", lambda *_, **__: in_host_memory)  # a meta tensor has nothing to copy
    store = plan_cache.PlanCache()
    for step in range(9):
        store.begin_forward(step, 9, 1 - step / 9, torch.ones(1, 1), None)
        missing = [layer for layer in range(40) if not store.get(layer) or store.get(layer).expired]
        assert len(missing) == (0 if step % plan_cache.plan_lifetime(9) else 40)
        for layer in missing:
            store.keep(layer, plan)
        assert 200e6 < sum(plan.nbytes for layer in range(40) if store.get(layer).plan is plan) <= 512e6
    for layer in range(40, 400):
        store.keep(layer, plan)
    assert 4e9 < sum(plan.nbytes for layer in range(400) if store.get(layer)) <= plan_cache.TOTAL_BUDGET
