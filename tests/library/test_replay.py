"""A repeated call launches from a cached description: the same launches, at the new addresses."""

import functools
from types import SimpleNamespace

import pytest
import torch
from numerics import GPU, gaussian, qkv

from winnow_attention import Sparsity, attention
from winnow_attention.kernels.device import ladder
from winnow_attention.kernels.pipeline import attend
from winnow_attention.kernels.pipeline.orders import natural_plan
from winnow_attention.kernels.spec.call import make_call
from winnow_attention.kernels.spec.constants import LOG2_E, TRIES

triton = pytest.importorskip("triton")


@pytest.fixture
def launches(jit, monkeypatch):
    """Nothing runs. Each launch is noted as (whether Triton bound it, its kernel, its grid, its arguments)."""
    noted = []

    class Compiled:
        function, packed_metadata, metadata = 1, None, SimpleNamespace(shared=0)

        def __init__(self, kernel):
            self.kernel = kernel

        def run(self, programs, *rest):
            noted.append((False, self.kernel, programs, rest[8:]))

    def run(kernel, *arguments, grid, warmup, **options):
        if not warmup:
            constexprs = [options[name] for name in kernel.arg_names[len(arguments) :]]
            noted.append((True, kernel, grid[0], (*arguments, *constexprs)))
        return Compiled(kernel)

    bound_run = property(lambda kernel: functools.partial(run, kernel))  # Triton 3.4 sets `run` on each kernel
    monkeypatch.setattr(type(jit.select.__globals__["_select"]), "run", bound_run, raising=False)
    monkeypatch.setattr(
        triton.runtime, "driver", SimpleNamespace(active=SimpleNamespace(get_current_stream=lambda _: 0))
    )
    monkeypatch.setattr(jit.replay, "recordings", {})
    monkeypatch.setattr(ladder, "_config_cache", {})
    return noted


def numbered(value, addresses):
    """Each address becomes the order in which it was first seen."""
    if isinstance(value, tuple | list):
        return [numbered(item, addresses) for item in value]
    if hasattr(value, "block_shape"):
        return numbered([value.base, value.shape, value.strides, value.block_shape], addresses)
    if isinstance(value, torch.Tensor) or (type(value) is int and value > 2**20):
        return "address", addresses.setdefault(value if type(value) is int else value.data_ptr(), len(addresses))
    return value


KINDS = {  # of call: its sparsity, and the most launches that it may take
    "dense": (None, 4),
    "sla": (Sparsity("sla", protected=[(0, 9)]), 10),
    "guarded sla": (Sparsity("sla", error_limit=0.2), 20),
    "window": (Sparsity("window", grid=(3, 10, 30)), 20),
    "unguarded clustered": (Sparsity(error_limit=0), 17),
    "clustered": (Sparsity(protected=[(0, 9)]), 27),
}
MASKS = {
    "no mask": lambda k: None,
    "padding": lambda k: k[0, 0, :, 0] > -1,
    "a bias for each head": lambda k: k[:, :, None, :, 0],
}


@pytest.mark.skipif(GPU, reason="the next test runs the real launcher")
@pytest.mark.parametrize(
    "hardware", [ladder.GEFORCE, ladder.nvidia_hardware((9, 0), 200_000)], ids=["RTX 40", "Hopper"]
)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize(("dim", "precision"), [(128, "auto"), (96, "auto"), (64, "16-bit"), (256, "fp8")])
def test_a_second_call_makes_the_same_launches_without_tritons_binding(launches, hardware, kind, mask, dim, precision):
    (sparsity, most), made = KINDS[kind], []
    with ladder.override_hardware(hardware):
        for q, k, v in (qkv(900, dim=dim), qkv(900, dim=dim, seed=1)):
            plan = natural_plan(sparsity, q, k) if "clustered" in kind else sparsity
            attention(q, k, v, mask=MASKS[mask](k), precision=precision, sparsity=plan, strict=True)
            made.append(list(launches))
            launches.clear()
    first, second = made
    assert all(launch[0] for launch in first) and not any(launch[0] for launch in second) and len(second) <= most
    assert numbered([launch[1:] for launch in first], {}) == numbered([launch[1:] for launch in second], {})
    addresses = {}
    numbered([launch[1:] for launch in second], addresses)
    assert v.data_ptr() in addresses


@pytest.mark.skipif(GPU, reason="it counts launches that never run")
def test_a_call_with_a_history_is_replayed_too(launches):
    q, k, v = qkv(900)
    plan = natural_plan(Sparsity(), q, k)
    for reuse_rounding in (False, True):
        for seed in range(2):
            launches.clear()
            history = gaussian(1, 2, 3, seed=seed, dtype=torch.float32)
            attend.run(make_call(q, k, v, sparsity=plan, history=history, reuse_rounding=reuse_rounding))
        assert launches and not any(launch[0] for launch in launches)
        assert sum(history.data_ptr() in launch[3] for launch in launches) == 3 + TRIES  # the start, draw and audits


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "mask"),
    [
        ("dense", "no mask"),
        ("sla", "no mask"),
        ("window", "no mask"),
        ("clustered", "no mask"),
        ("clustered", "padding"),
    ],
)
def test_a_replayed_call_has_the_bits_of_a_fresh_one_whatever_came_before(kernels, jit, kind, mask):
    q, k, v = qkv(900 if kind == "window" else 3000, dim=128)
    options = {"mask": MASKS[mask](k), "precision": "auto", "sparsity": KINDS[kind][0]}
    calls = [(q, q, q), (q, k, v), (v, q, k), (k, k, v)]
    replayed = [attention(*inputs, **options) for inputs in calls * 2]
    assert jit.replay.recordings and not any(isinstance(x, str) for x in jit.replay.recordings.values())
    for inputs, out in zip(calls * 2, replayed, strict=True):
        jit.replay.recordings.clear()
        assert torch.equal(attention(*inputs, **options), out)


@pytest.mark.skipif(GPU, reason="it reads the arguments of launches that never run")
def test_a_scale_in_a_tensor_that_has_changed_is_not_replayed(launches):
    (q, k, v), scale = qkv(200), torch.tensor(0.25)
    for value in (0.25, 0.5):
        attention(q, k, v, scale=scale.fill_(value), strict=True)
        assert launches[-1][3][0][2] == value * LOG2_E  # of the queries, which are the first argument


def with_write(backend, x):
    x.zero_()


def with_copy(backend, x):
    backend.block_products(x.mT.contiguous(), x, None, 1.0, 1.0)


def with_read(backend, x):
    return float(x.sum())


def with_slice_of_an_argument(backend, x):
    backend.block_products(x[:, :, 1:], x, None, 1.0, 1.0)


def with_tensor_for_a_result(backend, x):
    return backend.block_products(x, x, None, 1.0, 1.0)


@pytest.mark.parametrize(
    "work", [with_write, with_copy, with_read, with_slice_of_an_argument, with_tensor_for_a_result]
)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_work_that_a_replay_would_change_is_never_replayed(launches, jit, work, mode):
    with mode():
        for _ in range(2):
            jit.replayed(work, jit, x := torch.ones(1, 1, 4, 4))
    assert [type(recording) for recording in jit.replay.recordings.values()] == [str]
    assert all(launch[0] for launch in launches) and bool(x.any()) == (work is not with_write)


def test_work_that_could_read_more_than_its_arguments_is_refused(jit):
    x = torch.ones(1)
    with pytest.raises(AssertionError, match="missing from the key"):
        jit.replayed(lambda backend, y: x, jit, x)


@pytest.mark.skipif(GPU, reason="it counts launches that never run")
def test_after_an_error_in_a_replay_the_kernels_are_launched_the_ordinary_way(launches, jit, monkeypatch):
    q, k, v = qkv(200)
    attention(q, k, v, strict=True)
    monkeypatch.setattr(triton.runtime.driver.active, "get_current_stream", None)
    for _ in range(2):
        attention(q, k, v, strict=True)
    assert [launch[0] for launch in launches] == [True] * 3
