"""Requests that share a patched transformer share nothing else: no plan, no step and no record."""

import contextlib
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import diffusers
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from manual_examples import ONE_GPU, SERVING, run_example
from numerics import DEVICE
from tiny_diffusers import (
    CACHES,
    LAYERS,
    SPARSE,
    TEXT,
    noise,
    pipeline,
    sample,
    sparse_calls,
    tensor,
    wan,
    wan_pipeline,
)

from winnow_attention import Route, patch_diffusers
from winnow_attention.sampling.plan_cache import PlanCache

SCHEDULERS = {
    "euler": lambda: diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0),
    "unipc": lambda: wan_pipeline().scheduler,
    "heun": lambda: diffusers.FlowMatchHeunDiscreteScheduler(shift=3.0),
}


class Cancelled(BaseException):
    pass


class Job(NamedTuple):
    scheduler: str = "euler"
    steps: int = 2
    seed: int = 0  # of the latent; requests with equal latents and other prompts are the easiest to confuse
    prompt: int = 0
    cancel_at: int | None = None  # the number of the attention module's call at which it is cancelled
    cache: str | None = None


class Turns:
    """Lets one thread run at a time, and passes to the one that `order` names next whenever that thread pauses."""

    def __init__(self, threads, order):
        self._running, self._order, self._turn = list(range(threads)), iter(order), 0
        self._changed, self._own = threading.Condition(), threading.local()

    @contextlib.contextmanager
    def thread(self, number):
        self._own.number = number
        self._wait()
        try:
            yield
        finally:
            self._running.remove(number)
            self._pass_on()

    def pause(self):
        self._pass_on()
        self._wait()

    def _pass_on(self):
        with self._changed:
            self._turn = self._running[next(self._order, 0) % len(self._running)] if self._running else None
            self._changed.notify_all()

    def _wait(self):
        with self._changed:
            assert self._changed.wait_for(lambda: self._turn == self._own.number, timeout=120)


class Server:
    """One patched transformer, and a pipeline with its own scheduler for each request."""

    def __init__(self, **inputs):
        self.model, self._thread, self.pause = wan().model, threading.local(), lambda: None
        self.patch = patch_diffusers(self.model, **SPARSE, **inputs)
        for block in self.model.blocks:
            block.attn1.register_forward_hook(self._after_attention)
            block.register_forward_pre_hook(lambda *arguments: self.pause())

    def _after_attention(self, *arguments):
        self._thread.calls += 1
        if self._thread.calls == self._thread.cancel_at:
            raise Cancelled

    def serve(self, job):
        """The latents, or None if it was cancelled, and all that its record holds."""
        self._thread.calls, self._thread.cancel_at = 0, job.cancel_at
        pipe, out = pipeline("WanPipeline", SCHEDULERS[job.scheduler](), transformer=self.model), None
        if job.cache:
            self.model.enable_cache(CACHES[job.cache](pipe))
        with contextlib.suppress(Cancelled):
            out = sample(pipe, job.steps, job.seed, prompt_embeds=noise(1, TEXT, 8, seed=job.prompt)).tolist()
        if job.cache:
            self.model.disable_cache()
        return out, self.patch.record


@pytest.fixture
def plans(monkeypatch):
    """The plans that are alive."""
    alive, keep = weakref.WeakSet(), PlanCache.keep
    monkeypatch.setattr(
        PlanCache, "keep", lambda cache, key, plan, *rest: (alive.add(plan), keep(cache, key, plan, *rest))
    )
    return alive


JOBS = st.builds(
    Job,
    st.sampled_from(list(SCHEDULERS)),
    st.integers(1, 3),
    st.integers(0, 1),
    st.integers(0, 9),
    st.none() | st.integers(1, 8),
    cache=st.none(),
)
CACHED_JOBS = st.builds(lambda job, cache: job._replace(cache=cache), JOBS, st.sampled_from(list(CACHES)))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@settings(max_examples=8, phases=[Phase.generate])
@given(
    st.lists(st.lists(JOBS, min_size=1, max_size=2), min_size=2, max_size=3),
    CACHED_JOBS,
    st.randoms(use_true_random=True),
)
def test_interleaved_requests_each_equal_their_run_alone_to_the_bit(queues, cached, random):
    """diffusers keeps a cache's state on the model, so the cached request runs between two rounds of threads."""
    alone = {job: Server().serve(job) for job in {cached, *(job for jobs in queues for job in jobs)}}
    server = Server()

    def interleave(queues):
        turns = Turns(len(queues), [random.randrange(6) for _ in range(60)])

        def work(number):
            with turns.thread(number):
                return [(job, server.serve(job)) for job in queues[number]]

        server.pause = turns.pause
        return [result for results in pool.map(work, range(len(queues))) for result in results]

    with ThreadPoolExecutor(3) as pool:
        results = interleave([jobs[:1] for jobs in queues]) + interleave([[cached]]) + interleave(queues)
    for job, (out, record) in results:
        assert (out, record) == alone[job], job
        assert record.steps == job.steps and record.on(Route.SPARSE) == record.entries != []


@pytest.mark.parametrize("scheduler", SCHEDULERS)
def test_a_step_is_what_the_user_asked_for_however_often_the_model_is_evaluated(scheduler):
    record = Server(dense_steps=[1, -1]).serve(Job(scheduler, steps=4))[1]
    evaluations = [2, 2, 2, 1] if scheduler == "heun" else [1] * 4
    due = [(step, step in (0, 2)) for step, count in enumerate(evaluations) for _ in range(count * 2 * LAYERS)]
    assert [(call.step, call.path is Route.SPARSE) for call in record.entries] == due and record.steps == 4


def test_a_second_pipeline_is_counted_by_its_own_scheduler():
    first = wan_pipeline()
    patch = patch_diffusers(first, **SPARSE, dense_steps=[-1])
    sample(first, 2, guidance_scale=1)
    sample(diffusers.WanPipeline.from_pipe(first, scheduler=SCHEDULERS["euler"]()), 4, guidance_scale=1)
    assert {call.step for call in sparse_calls(patch)} == {0, 1, 2} and patch.record.notes == []


def test_a_pipeline_called_from_anothers_callback_leaves_that_run_alone():
    outer = wan_pipeline()
    inner = pipeline("WanPipeline", transformer=outer.transformer)
    with patch_diffusers(outer, **SPARSE):
        alone = sample(outer)
        nested = sample(outer, callback_on_step_end=lambda *arguments: (sample(inner, 1, seed=1), {})[1])
    assert torch.equal(alone, nested)


@pytest.mark.parametrize("ending", ["returns", "raises in a callback", "raises in a forward", "is interrupted"])
def test_a_request_frees_its_plans_however_it_ends(ending, plans):
    pipe, held = wan_pipeline(), []
    patch = patch_diffusers(pipe, **SPARSE)

    def callback(*arguments):
        held.append(len(plans))
        pipe._interrupt = ending == "is interrupted"
        if ending == "raises in a forward":
            pipe.transformer.blocks[1].register_forward_pre_hook(lambda *arguments: 1 / 0)
        return 1 / 0 if ending == "raises in a callback" else {}

    gc.disable()
    try:
        with contextlib.suppress(ZeroDivisionError):
            sample(pipe, callback_on_step_end=callback)
        assert held[0] == LAYERS and not plans and patch.record.stopped == (ending != "returns")
    finally:
        gc.enable()


def test_loops_of_one_step_are_told_apart_by_request(plans):
    case, prompts = wan(), [{"encoder_hidden_states": noise(1, TEXT, 8, seed=seed)} for seed in (3, 4)]
    with patch_diffusers(case.model, **SPARSE):
        alone = case(**prompts[1])
    with patch_diffusers(case.model, **SPARSE) as patch:
        for prompt in prompts:
            with patch.request():
                out = case(**prompt)
            assert not plans and [call.planned for call in patch.record.entries] == [True] * LAYERS
    assert torch.equal(out, alone)


def test_a_loop_of_ones_own_is_counted_by_the_scheduler_that_it_names():
    case, scheduler = wan(), SCHEDULERS["heun"]()
    scheduler.set_timesteps(4, DEVICE)
    with patch_diffusers(case.model, **SPARSE, dense_steps=[-1]) as patch, patch.request(scheduler):
        latent = case.inputs["hidden_states"]
        for timestep in scheduler.timesteps[2:]:
            latent = scheduler.step(case(hidden_states=latent, timestep=timestep[None]), timestep, latent)[0]
    assert [(call.step, call.path is Route.SPARSE) for call in patch.record.entries[::LAYERS]] == [
        *[(0, True)] * 2,
        *[(1, True)] * 2,
        (2, False),
    ]


def test_a_loop_of_ones_own_is_not_counted_by_a_scheduler_that_has_finished():
    pipe = wan_pipeline()
    with pytest.warns(RuntimeWarning, match="could not count from the end"):
        with patch_diffusers(pipe, **SPARSE, dense_steps=[-1]) as patch:
            sample(pipe, guidance_scale=1)
            for timestep in (900.0, 600.0, 300.0):
                wan()._replace(model=pipe.transformer)(timestep=tensor([timestep]))
    assert {call.step for call in sparse_calls(patch)} == {0, 1, 2}


def test_a_loop_that_raised_inside_a_forward_leaves_no_plan_to_the_next():
    case = wan()
    with patch_diffusers(case.model, **SPARSE) as patch:
        with case.model.blocks[1].register_forward_hook(lambda *arguments: 1 / 0), pytest.raises(ZeroDivisionError):
            case()
        case()
    assert [call.planned for call in patch.record.entries] == [True] * LAYERS


def test_the_manuals_server_gives_each_request_its_own_steps_and_record():
    names = run_example(ONE_GPU + SERVING)
    sparse = [{call.step for call in record.on(Route.SPARSE)} for _, record in names["results"]]
    assert sparse == [set(range(3)), set(range(5))]
    assert names["patch"].record.steps in (4, 6)  # this thread has had no run of its own


def test_a_patch_on_the_first_of_two_transformers_sees_its_pipeline_finish():
    pipe = wan_pipeline(transformer_2=wan(seed=1).model, boundary_ratio=0.95)
    patch = patch_diffusers(pipe.transformer, **SPARSE)
    sample(pipe, steps=4, guidance_scale=1)
    assert {call.step for call in sparse_calls(patch)} == {0} and not patch.record.stopped


def test_a_modular_pipelines_call_is_a_request_too(plans):
    from diffusers.modular_pipelines.wan.denoise import WanDenoiseStep

    pipe, scheduler = WanDenoiseStep().init_pipeline(), SCHEDULERS["unipc"]()
    pipe.update_components(transformer=wan().model, scheduler=scheduler)
    pipe.set_progress_bar_config(disable=True)
    patch, prompt = patch_diffusers(pipe.transformer, **SPARSE, dense_steps=[-1]), noise(1, TEXT, 8)
    for steps in (2, 3):
        scheduler.set_timesteps(steps, DEVICE)
        inputs = {"prompt_embeds": prompt, "negative_prompt_embeds": -prompt, "dtype": prompt.dtype}
        pipe(**inputs, latents=noise(1, 4, 3, 16, 20), timesteps=scheduler.timesteps, num_inference_steps=steps)
        assert {call.step for call in sparse_calls(patch)} == set(range(steps - 1)) and not plans


@pytest.mark.exhaustive
@pytest.mark.parametrize("backend", ["native", "_native_math"])
@pytest.mark.parametrize("whole", [False, True], ids=["blocks", "whole"])
def test_threads_share_a_compiled_transformer_on_any_backend(whole, backend):
    torch.compiler.reset()
    model = wan().model
    patch = patch_diffusers(model, **SPARSE, dense_steps=[0])
    model.set_attention_backend(backend)
    (model.compile if whole else model.compile_repeated_blocks)(backend="aot_eager", fullgraph=True)

    def serve(seed):
        out = sample(pipeline("WanPipeline", transformer=model), 2 + seed, seed)
        return out.tolist(), patch.record

    alone = [serve(seed) for seed in range(3)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(serve, range(3))) == alone
    assert [len(record.on(Route.SPARSE)) for _, record in alone] == [2 * LAYERS * steps for steps in (1, 2, 3)]
