"""patch_diffusers through whole runs of diffusers' own pipelines: steps, plans, offloading and torch.compile."""

from statistics import median

import pytest
import torch
from accelerate import cpu_offload
from diffusers import FirstBlockCacheConfig
from numerics import DEVICE, GPU, error
from tiny_diffusers import (
    CLOSE,
    LAYERS,
    SPARSE,
    TEXT,
    flux_kontext,
    ltx,
    noise,
    pipeline,
    sample,
    sparse_calls,
    tensor,
    wan,
    wan_pipeline,
)

from winnow_attention import patch_diffusers
from winnow_attention.sampling.plan_cache import plan_lifetime


def steps_of(calls):
    return sorted({call.step for call in calls})


def fresh_sample(**options):
    pipe = wan_pipeline()
    with patch_diffusers(pipe, **SPARSE):
        return sample(pipe, **options)


@pytest.mark.parametrize("whole_pipeline", [True, False])
def test_a_steps_conditions_share_one_plan_until_it_expires(whole_pipeline):
    pipe = wan_pipeline()
    patch = patch_diffusers(pipe if whole_pipeline else pipe.transformer, **SPARSE)
    sample(pipe, steps=6)
    calls = [call for call in sparse_calls(patch) if call.layer == 0]
    due = [*range(0, 6, plan_lifetime(6))]
    assert patch.record.steps == 6 and [call.step for call in calls] == sorted([*range(6)] * 2)
    assert [call.step for call in calls[::2] if call.planned] == due and not any(call.planned for call in calls[1::2])


def test_different_latents_in_one_step_never_share_a_plan():
    case = wan()
    other = {"hidden_states": noise(1, 4, 3, 16, 20, seed=5)}
    steps = [{"timestep": tensor([timestep])} for timestep in (900.0, 800.0)]
    with patch_diffusers(case.model, **SPARSE):
        alone = [case(**other, **step) for step in steps]
    with patch_diffusers(case.model, **SPARSE):
        second = [(case(**step), case(**other, **step))[1] for step in steps]
    assert all(map(torch.equal, alone, second))


@pytest.mark.parametrize("steps", [1, 2])
def test_a_second_run_owes_nothing_to_the_first(steps):
    pipe = wan_pipeline()
    with patch_diffusers(pipe.transformer, **SPARSE) as patch:
        sample(pipe, 1, seed=1)
        assert torch.equal(sample(pipe, steps), fresh_sample(steps=steps))
    assert len(patch.record.entries) == 2 * steps * LAYERS


def test_a_loop_of_ones_own_starts_a_new_run_when_the_timestep_goes_back_up():
    case = wan()
    with patch_diffusers(case.model, **SPARSE) as patch:
        for timestep in (900.0, 500.0, 100.0, 900.0, 500.0):
            case(timestep=tensor([timestep]))
    assert patch.record.steps == 2 and sparse_calls(patch)[0].planned


def test_ctrl_c_inside_attention_leaves_nothing_behind():
    def interrupt(*arguments):
        raise KeyboardInterrupt

    pipe = wan_pipeline()
    patch_diffusers(pipe.transformer, **SPARSE)
    with pipe.transformer.blocks[1].attn1.to_q.register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
        sample(pipe, seed=1)
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.equal(sample(pipe), fresh_sample())


def test_a_run_that_a_callback_ended_leaves_no_plan_to_the_next():
    pipe = wan_pipeline()
    patch_diffusers(pipe, **SPARSE)
    with pytest.raises(ZeroDivisionError):
        sample(pipe, seed=1, callback_on_step_end=lambda *arguments: 1 / 0)
    assert torch.equal(sample(pipe), fresh_sample())


def test_a_report_during_a_run_does_not_change_it():
    pipe, reports = wan_pipeline(), []
    with patch_diffusers(pipe, **SPARSE) as patch:
        out = sample(pipe, callback_on_step_end=lambda *arguments: reports.append(patch.report()) or {})
    assert torch.equal(out, fresh_sample())
    assert "4 sparse calls" in reports[0] and "8 sparse calls" in patch.report() and "Audited error" in reports[0]
    assert patch.report().startswith("Wan, quality custom, 2 steps.") and "Compare" not in patch.report()


@pytest.mark.parametrize(
    ("inputs", "due"),
    [({"dense_steps": "0, -1"}, [1, 2, 3]), ({"start_percent": 0.4, "end_percent": 0.6}, [2, 3])],
)
def test_steps_and_percents_count_the_pipelines_steps(inputs, due):
    pipe = wan_pipeline()
    with patch_diffusers(pipe, **SPARSE, **inputs) as patch:
        sample(pipe, steps=5, guidance_scale=1)
    assert steps_of(sparse_calls(patch)) == due


def test_without_the_pipeline_percents_follow_the_timestep_and_the_user_is_told():
    case = wan()
    with pytest.warns(RuntimeWarning, match="followed the timestep"):
        with patch_diffusers(case.model, **SPARSE, start_percent=0.2) as patch:
            for timestep in (1000.0, 801.0, 800.0):
                case(timestep=tensor([timestep]))
    assert steps_of(sparse_calls(patch)) == [2]


def test_a_run_that_starts_part_way_counts_only_the_steps_that_are_left():
    pipe, case = wan_pipeline(), wan()
    pipe.scheduler.set_timesteps(5)
    with patch_diffusers(pipe, **SPARSE, dense_steps="-1") as patch:
        for timestep in pipe.scheduler.timesteps[2:]:
            case._replace(model=pipe.transformer)(timestep=timestep[None].to(DEVICE))
    assert patch.record.steps == 3 and steps_of(sparse_calls(patch)) == [0, 1]


def test_wan_2_2s_two_transformers_share_the_steps_but_no_plan():
    pipe = wan_pipeline(transformer_2=wan(seed=1).model, boundary_ratio=0.95)
    with patch_diffusers(pipe, **SPARSE, dense_steps="-1") as patch:
        sample(pipe, steps=4, guidance_scale=1)
    assert (pipe.scheduler.timesteps >= 950).tolist() == [True, False, False, False]
    assert steps_of(sparse_calls(patch)) == [0, 1, 2]
    assert all(call.planned for call in sparse_calls(patch) if call.step < 2)


def test_flux_steps_whose_timesteps_round_to_one_value_stay_apart():
    transformer = flux_kontext().model.to(torch.bfloat16)
    pipe = pipeline("FluxPipeline", transformer=transformer, text_encoder_2=None, tokenizer_2=None)
    prompt = {"prompt_embeds": noise(1, TEXT, 8).bfloat16(), "pooled_prompt_embeds": noise(1, 8).bfloat16()}
    with patch_diffusers(pipe, **SPARSE, dense_steps="1") as patch:
        pipe(**prompt, height=192, width=320, sigmas=[1.0, 0.999, 0.998], output_type="latent")
    assert len(set(pipe.scheduler.timesteps.bfloat16().tolist())) == 1
    assert steps_of(sparse_calls(patch)) == [0, 2] and sparse_calls(patch)[0].token_layout.grid == (1, 12, 20)


def test_ltx_runs_both_conditions_in_one_batch():
    pipe, mask = pipeline("LTXPipeline", transformer=ltx().model), tensor([[1] * TEXT])
    prompts = {"prompt_embeds": noise(1, TEXT, 8), "negative_prompt_embeds": noise(1, TEXT, 8, seed=1)}
    prompts |= {"prompt_attention_mask": mask, "negative_prompt_attention_mask": mask}
    with patch_diffusers(pipe, **SPARSE) as patch:
        pipe(**prompts, num_frames=17, height=256, width=320, num_inference_steps=2, output_type="latent")
    assert [(call.step, call.heads) for call in sparse_calls(patch)] == [(0, 4), (0, 4), (1, 4), (1, 4)]


EXTRAS = {
    "model offload": lambda pipe: pipe.enable_model_cpu_offload(device=DEVICE),
    "sequential offload": lambda pipe: cpu_offload(pipe.transformer, torch.device(DEVICE)),
    "block offload": lambda pipe: pipe.transformer.enable_group_offload(torch.device(DEVICE), num_blocks_per_group=1),
    "leaf offload": lambda pipe: pipe.transformer.enable_group_offload(torch.device(DEVICE), offload_type="leaf_level"),
    "block cache": lambda pipe: pipe.transformer.enable_cache(FirstBlockCacheConfig(threshold=0)),
    "fused projections": lambda pipe: pipe.transformer.fuse_qkv_projections(),
}


@pytest.fixture(scope="module")
def expected():
    with torch.no_grad():
        return fresh_sample(guidance_scale=1), sample(wan_pipeline(), guidance_scale=1)


@pytest.mark.parametrize("patch_first", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("extra", EXTRAS)
def test_offloading_caches_and_fusing_work_before_and_after_the_patch(extra, patch_first, expected):
    pipe, (sparse, dense) = wan_pipeline(), expected
    if not patch_first:
        EXTRAS[extra](pipe)
    with patch_diffusers(pipe, **SPARSE):
        if patch_first:
            EXTRAS[extra](pipe)
        assert error(sample(pipe, guidance_scale=1), sparse) < CLOSE < error(sparse, dense)
    assert error(sample(pipe, guidance_scale=1), dense) < CLOSE


def compile_blocks(pipe, **options):
    pipe.transformer.compile_repeated_blocks(**options)


def compile_whole(pipe, **options):
    pipe.transformer = torch.compile(pipe.transformer, **options)


@pytest.mark.parametrize(
    ("compile_model", "backend", "seeds"),
    [
        (compile_blocks, "eager", 1),
        # Inductor rounds differently, which breaks a near tie between keys the other way for about one seed in seven.
        pytest.param(compile_blocks, "inductor", 15, marks=pytest.mark.exhaustive),
        pytest.param(compile_whole, "aot_eager", 1, marks=pytest.mark.exhaustive),
    ],
)
@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_full_graph_serves_every_layer_step_and_patch(compile_model, backend, seeds):
    torch.compiler.reset()
    plain, pipe = wan_pipeline(), wan_pipeline()
    compile_model(pipe, backend=backend, fullgraph=True)
    for inputs in ({"dense_steps": "0"}, {"dense_layers": "0"}):
        with patch_diffusers(plain, **SPARSE, **inputs) as eager, patch_diffusers(pipe, **SPARSE, **inputs) as compiled:
            errors = [error(sample(pipe, seed=seed), sample(plain, seed=seed)) for seed in range(seeds)]
        assert median(errors) < (1e-3 if GPU else 1e-4)
        routes = [[(c.step, c.layer, c.path, c.planned) for c in patch.record.entries] for patch in (eager, compiled)]
        assert routes[0] == routes[1] and len(sparse_calls(compiled)) == 4


@pytest.mark.exhaustive
@pytest.mark.parametrize("compile_model", [compile_blocks, compile_whole])
def test_a_model_that_ran_compiled_notices_the_patch_and_its_removal(compile_model):
    torch.compiler.reset()
    pipe = wan_pipeline()
    compile_model(pipe, backend="aot_eager", fullgraph=True)
    dense = sample(pipe)
    with patch_diffusers(pipe, **SPARSE):
        assert error(sample(pipe), fresh_sample()) < CLOSE
    assert torch.equal(sample(pipe), dense)
