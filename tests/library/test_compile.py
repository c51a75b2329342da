"""The library under torch.compile: one graph, and the same bits as without."""

import pytest
import torch
from numerics import DEVICE, GPU, gaussian, qkv
from torch._dynamo.testing import CompileCounterWithBackend

from winnow_attention import (
    FusedSelfAttention,
    Sparsity,
    attention,
    block_sparse_attention,
    merge_attention,
    quantize_fp8,
    sink_attention,
)


@pytest.fixture
def counter():
    """Inductor checks each op's strides against its fake's. On the CPU it would need a C++ compiler."""
    torch._dynamo.reset()
    return CompileCounterWithBackend("inductor" if GPU else "aot_eager")


def with_the_lse(q, k, v):
    out, lse = attention(q, k, v, return_lse=True, strict=True)
    return out * lse[..., None]


def unnormalized(q, k, v):
    return sink_attention(q, k, v, prefix=(v, k), bias=0.5, causal=True, normalize=False)[0]


def quantized_and_planned(q, k, v):
    q, k = quantize_fp8(q), quantize_fp8(k, "head")
    return attention(q, k, v, sparsity=Sparsity(error_limit=0).plan(q, k, v), strict=True)


def with_stats(q, k, v):
    out, stats = attention(q, k, v, sparsity=Sparsity("sla", protected_keys=[(0, 9)]), return_stats=True, strict=True)
    return out * (stats.density + stats.error)[..., None, None]


CALLS = {
    "stats": with_stats,
    "quantized": quantized_and_planned,
    "a prefix": lambda q, k, v: sink_attention(q, k, v, prefix=(v, k), bias=q[0, :, 0, 0], window_length=99)[0],
    "unnormalized": unnormalized,
    "dense": lambda q, k, v: attention(q, k, v, precision="int8", strict=True),
    "with the lse": with_the_lse,
    "masked": lambda q, k, v: attention(q, k, v, mask=k[:1, :1, None, :, 0] > 0, scale=0.2, strict=True),
    "sparse": lambda q, k, v: attention(q, k, v, sparsity=Sparsity("sla", 0.4, protected=[(0, 9)]), strict=True),
    "window": lambda q, k, v: attention(q, k, v, sparsity=Sparsity("window", 0.4, 0, grid=(3, 10, 10)), strict=True),
    "planned": lambda q, k, v: attention(q, k, v, sparsity=Sparsity(error_limit=0).plan(q, k, v), strict=True),
    "in PyTorch": lambda q, k, v: attention(q.float(), k.float(), v.float(), sparsity=Sparsity()),
    "a table": lambda q, k, v: block_sparse_attention(q, k, v, q.new_ones(1, 2, 3, 1, dtype=torch.int32)),
}


@pytest.mark.parametrize("kind", CALLS)
def test_a_call_compiles_to_one_graph_that_matches_eager(counter, kind):
    compiled = torch.compile(CALLS[kind], fullgraph=True, backend=counter)
    for seed in range(2):
        inputs = qkv(300, dim=96 if kind == "dense" else 128, seed=seed)
        assert torch.equal(compiled(*inputs), CALLS[kind](*inputs))
    assert counter.frame_count == 1
    assert any("winnow" in str(node.target) for node in counter.graphs[0].graph.nodes)


def test_one_dynamic_graph_runs_the_kernels_at_any_length(kernels, counter):
    compiled = torch.compile(CALLS["dense"], fullgraph=True, dynamic=True, backend=counter)
    for length in (70, 131, 200):
        assert torch.equal(compiled(*qkv(length)), CALLS["dense"](*qkv(length)))
    assert counter.frame_count == 1 and len(kernels) == 6


def test_one_dynamic_graph_takes_any_window_length(counter):
    def sink(q, k, v, length):
        return sink_attention(q, k, v, prefix=(v, k), window_length=length)[0]

    compiled, inputs = torch.compile(sink, fullgraph=True, dynamic=True, backend=counter), qkv(100)
    for length in (40, 0, 1, 64, 500):
        assert torch.equal(compiled(*inputs, length), sink(*inputs, length))
    assert counter.frame_count == 1


@torch.no_grad()
def test_the_module_and_merging_compile_whole(counter):
    module, x = FusedSelfAttention(128, 2, precision="int8").to(DEVICE, torch.float16), gaussian(1, 70, 128)
    parts = gaussian(3, 1, 2, 70, 64), gaussian(3, 1, 2, 70, dtype=torch.float32)
    for function, arguments in ((module, (x,)), (merge_attention, parts)):
        compiled = torch.compile(function, fullgraph=True, backend=counter)
        torch.testing.assert_close(compiled(*arguments), function(*arguments), rtol=2e-3, atol=2e-3)
    assert any("winnow" in str(node.target) for node in counter.graphs[0].graph.nodes)


def test_gradients_flow_through_a_compiled_call():
    q, k, v = qkv(40, dtype=torch.float32)
    q.requires_grad_()
    compiled = torch.compile(attention, fullgraph=True, backend="aot_eager")
    gradients = [torch.autograd.grad((f(q, k, v) * gaussian(64)).sum(), q)[0] for f in (compiled, attention)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("return_lse", [False, True])
def test_the_fakes_have_the_real_shapes_types_and_strides(dtype, return_lse):
    q, k, v = qkv(150, 70, dim=128, dtype=dtype)
    sparsity, lut = (
        ("clustered", 0.5, 0.0, [128, 64], [], [], [], None, None),
        torch.zeros(1, 2, 2, 1, dtype=torch.int32, device=DEVICE),
    )
    ops = torch.ops.winnow
    for op, arguments in (
        (ops.attention, (None, None, None, False, None, "16-bit", return_lse, False, False, *sparsity)),
        (ops.attention, (None, None, None, False, None, "16-bit", return_lse, True, False, *sparsity)),
        (ops.plan, (None, None, *sparsity)),
        (ops.sink_attention, (k, v, None, return_lse, 9, False, None)),
        (ops.block_sparse_attention, (lut, None, [128, 64], None, "16-bit", None, None)),
    ):
        results = torch.library.opcheck(
            op.default, (q, k, v, *arguments), test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}
