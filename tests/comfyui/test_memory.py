"""ComfyUI's memory estimate, and stand-ins for what newer ComfyUI adds: tensor containers and the memory compiler."""

import contextlib
import functools
import sys
import threading
import weakref
from types import SimpleNamespace

import pytest
import torch
from tiny_sampling import tiny_of
from torch._dynamo.testing import CompileCounterWithBackend
from workflow_parts import SLOT, compiled

from winnow_attention.demo.model import LAYERS
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.pipeline.chunking import scratch_bytes
from winnow_attention.sampling.record import Route

ONE_LAYER = {"method": "sla", "dense_layers": "1-7"}


class Container:
    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        tensor, self.tensor = self.tensor, None
        return tensor


@pytest.fixture
def users_backend(comfyui, monkeypatch):
    """Wan passes containers to a backend that frees q early. Lists whether each call's q was freed."""
    import comfy.ldm.modules.attention as attention
    import comfy.ldm.wan.model as wan

    stock, freed = attention.optimized_attention.__wrapped__, []

    @functools.wraps(stock)
    def backend(q, k, v, *args, **kwargs):
        override = None if "_inside_attn_wrapper" in kwargs else kwargs["transformer_options"].get(SLOT)
        if hasattr(override, "container_function"):
            return override.container_function(q, k, v, *args, **kwargs, _inside_attn_wrapper=True)
        if override is not None:
            return override(stock, q.take(), k.take(), v.take(), *args, **kwargs, _inside_attn_wrapper=True)
        return backend.container_function(q, k, v, *args, **kwargs)

    def free_early(q, k, v, *args, **kwargs):
        original, copy = weakref.ref(q.peek()), q.take().clone()
        freed.append(original() is None)
        return stock(copy, k.take(), v.take(), *args, **kwargs)

    def from_wan(q, k, v, *args, **kwargs):
        return backend(Container(q.clone()), Container(k), Container(v), *args, **kwargs)

    backend.container_function = free_early
    monkeypatch.setattr(attention, "optimized_attention", backend)
    monkeypatch.setattr(wan, "optimized_attention", from_wan)
    return freed


def test_calls_in_containers_are_sparse_or_reach_the_users_backend_which_can_free_them(toy, request):
    model = toy.patch(**ONE_LAYER)
    expected = toy.sample(model, steps=1)
    freed = request.getfixturevalue("users_backend")
    assert torch.equal(toy.sample(model, steps=1), expected)
    assert len(toy.record(model).on(Route.SPARSE)) == 1
    assert freed == [True] * (2 * LAYERS - 1)


def test_pieces_pass_containers_too_and_are_checked_outside_the_memory_compiler(
    toy, users_backend, small_pieces, monkeypatch
):
    from winnow_attention.patches.pieces import saver

    @contextlib.contextmanager
    def pause():
        events.append("pause")
        yield
        events.append("resume")

    expected, events, check = toy.sample(toy.model, steps=1), [], saver._gives_own_result
    monkeypatch.setattr(saver, "pause_malloc_graph", pause)
    monkeypatch.setattr(saver, "_gives_own_result", lambda *args: events.append("check") or check(*args))
    assert torch.allclose(toy.sample(toy.patch(sparsity=False, precision="auto"), steps=1), expected, atol=0.01)
    assert small_pieces == {"embedding", "self-attention", "cross-attention", "MLP"}
    assert events == ["pause", "check", "resume"] * len(small_pieces)


@pytest.mark.parametrize("takes_containers", [True, False])
def test_calls_in_containers_that_are_passed_through_reach_an_earlier_override(toy, users_backend, takes_containers):
    def override(backend, q, *args, **kwargs):
        given.append(type(q))
        return backend(q, *args, **kwargs)

    def container_function(*args, **kwargs):
        given.append(type(args[0]))
        return sys.modules["comfy.ldm.modules.attention"].optimized_attention(*args, **kwargs)

    given, model = [], toy.model.clone()
    if takes_containers:
        override.container_function = container_function
    model.model_options["transformer_options"][SLOT] = override
    toy.sample(toy.patch(model, **ONE_LAYER), steps=1)
    assert given == [Container if takes_containers else torch.Tensor] * (2 * LAYERS - 1)


@pytest.mark.exhaustive
def test_calls_in_containers_compile_to_one_graph(toy, users_backend):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend("eager")
    assert len(toy.run(compiled(toy.patch(**ONE_LAYER), counter, fullgraph=True)).on(Route.SPARSE)) == 2
    assert counter.frame_count == 1


def test_out_of_memory_under_the_memory_compiler_reaches_comfyui_without_a_retry(toy, monkeypatch, replace_work):
    def fail(call):
        tries.append(call.precision)
        raise torch.OutOfMemoryError

    tries, graphs = [], {threading.get_ident(): SimpleNamespace(_comfy_active=True)}
    monkeypatch.setattr("comfy.model_prefetch.MALLOC_GRAPHS", graphs, raising=False)
    replace_work(attend, "run", fail)
    with pytest.raises(torch.OutOfMemoryError):
        toy.sample(toy.patch(**ONE_LAYER), steps=1)
    assert len(tries) == 1


@pytest.fixture
def asked_for(comfyui, monkeypatch):
    """The bytes that ComfyUI has kept free for each pass."""
    import comfy.model_management

    amounts, load = [], comfy.model_management.load_models_gpu

    def watched(models, memory_required=0, **options):
        amounts.append(memory_required)
        return load(models, memory_required, **options)

    monkeypatch.setattr(comfy.model_management, "load_models_gpu", watched)
    return amounts


@pytest.mark.parametrize(("name", "tokens", "head_dim"), [("Wan Camera", 462, 64), ("MiniMax-H3, keyframe", 462, 128)])
def test_comfyui_leaves_room_for_the_workspace_and_the_plans_only_when_they_are_needed(
    tensor_options, asked_for, monkeypatch, name, tokens, head_dim
):
    monkeypatch.setattr("winnow_attention.kernels.pipeline.chunking.SMALL_WORKSPACE", 10**5)  # so that sizes show
    tiny = tiny_of(name, tensor_options["dtype"])
    for model in (tiny.model, tiny.patch(dense_steps="0"), tiny.patch(min_tokens=9999), tiny.model):
        tiny.sample(model)
    plain, sparse, too_short, plain_again = asked_for
    rows = 2 * tokens * 2  # two conditions, two heads
    assert sparse - plain == pytest.approx(scratch_bytes(2 * rows * head_dim) + 2 * 8 * rows)
    assert plain == too_short == plain_again
    assert "memory_required" not in vars(tiny.model.model)


@pytest.mark.parametrize(("name", "tokens"), [("Krea 2", 437), ("Cosmos Predict2", 462)])
def test_a_model_without_a_patch_size_is_counted_in_tokens_and_not_in_latent_pixels(
    tensor_options, asked_for, name, tokens
):
    tiny = tiny_of(name, tensor_options["dtype"])
    for model in (tiny.model, tiny.patch(min_tokens=2 * tokens), tiny.patch(min_tokens=tokens, dense_steps="0")):
        tiny.sample(model)
    plain, idle, sparse = asked_for
    assert plain == idle < sparse
