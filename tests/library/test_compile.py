"""The library under torch.compile: one graph, and the same bits as without."""

import pytest
import torch
import torch._inductor.config
from numerics import DEVICE, GPU, gaussian, qkv
from torch._dynamo.testing import CompileCounterWithBackend

from winnow_attention import (
    FusedSelfAttention,
    SamplingRun,
    Sparsity,
    attention,
    block_sparse_attention,
    merge_attention,
    quantize_fp8,
    scaled_dot_product_attention,
    sink_attention,
)


@pytest.fixture
def counter():
    """Inductor checks each op's strides against its fake's. On the CPU it would need a C++ compiler."""
    torch._dynamo.reset()
    with torch._inductor.config.patch(emulate_precision_casts=True):  # or fused sums would round less than eager ones
        yield CompileCounterWithBackend("inductor" if GPU else "aot_eager")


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
    "drop-in": lambda q, k, v: scaled_dot_product_attention(q[0], k[0], v[0], sparsity=Sparsity("sla"), strict=True),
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


def after_text(x, text):
    return torch.cat([text, x], 2)


SPARSITIES = {
    "protected": lambda text, x: Sparsity(error_limit=0, protected=[(0, text)]),
    "two spans": lambda text, x: Sparsity.preset(
        "high", protected=[(9, text), (0, 9)], protected_keys=[(text, text + 7)]
    ),
    "window": lambda text, x: Sparsity("window", protected=[(0, text)], grid=(3, 10, (x.shape[2] - text) // 30)),
    "planned": lambda text, x: Sparsity(error_limit=0, protected=[(0, text)]).plan(x, x, x),
}


@pytest.mark.parametrize("kind", SPARSITIES)
def test_two_graphs_serve_any_number_of_prompt_lengths(counter, kind):
    """The first graph is static, as PyTorch always makes it."""

    def joint(video, text):
        x = after_text(video, text)
        return attention(x, x, x, sparsity=SPARSITIES[kind](text.shape[2], x), strict=True)

    compiled, video = torch.compile(joint, fullgraph=True, backend=counter), gaussian(1, 1, 300, 64)
    for length in (10, 11, 64, 77, 130):
        text = gaussian(1, 1, length, 64)
        assert torch.equal(compiled(video, text), joint(video, text))
    assert counter.frame_count == 2


def test_a_compiled_call_still_refuses_a_span_that_runs_backwards(counter):
    compiled = torch.compile(lambda x: attention(x, x, x, sparsity=Sparsity(protected=[(9, 0)])), backend=counter)
    with pytest.raises(ValueError, match="protected is"):
        compiled(gaussian(1, 1, 300, 64))


class Block(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = torch.tensor(layer)

    def forward(self, run, video, text, layer=None):
        x, length = after_text(video, text), text.shape[2]
        out = run.attention(x, x, x, layer=self.layer if layer is None else layer, protected=[(0, length)])
        return video + out[:, :, length:]


def guided_step(blocks, run, step, video, texts, numbered):
    outs = []
    for text in texts:
        run.begin_forward(step, video, window=(0, 1))
        outs.append(video)
        for layer, block in enumerate(blocks):
            outs[-1] = block(run, outs[-1], text, layer if numbered else None)
    return 0.25 * (outs[0] + outs[1])


@torch.inference_mode()
@pytest.mark.parametrize(
    ("whole", "numbered", "graphs"),
    [(True, True, 1), (False, False, 1), (False, True, 2)],
    ids=["whole steps", "blocks that hold their layer", "blocks that are given their layer"],
)
def test_a_sampling_run_needs_no_graph_for_a_step_a_layer_a_prompt_or_a_run(counter, whole, numbered, graphs):
    def sampled(step_function, blocks, length, **inputs):
        video, texts = gaussian(1, 1, 300, 64), [gaussian(1, 1, length + extra, 64, seed=1) for extra in (0, 3)]
        with SamplingRun(3, len(blocks), min_tokens=0, error_limit=0, **inputs) as run:
            for step in range(3):
                video = step_function(blocks, run, step, video, texts, numbered)
        return video.tolist(), run.record

    plain, blocks = ([Block(layer) for layer in range(3)] for _ in range(2))
    options = {"fullgraph": True, "dynamic": True, "backend": counter}
    compiled = torch.compile(guided_step, **options) if whole else guided_step
    for block in [] if whole else blocks:
        block.compile(**options)
    for length, inputs in ((10, {"dense_steps": [1]}), (77, {"dense_layers": [-1]})):
        assert sampled(compiled, blocks, length, **inputs) == sampled(guided_step, plain, length, **inputs)
    assert counter.frame_count <= graphs


def test_gradients_flow_through_a_compiled_sampling_run(counter):
    x, run = gaussian(1, 1, 40, 64, dtype=torch.float32).requires_grad_(), SamplingRun(1, 1)
    run.begin_forward(0, x)
    with pytest.warns(RuntimeWarning, match="no gradients"):
        out = torch.compile(lambda x: run.attention(x, x, x, layer=0), fullgraph=True, backend=counter)(x)
    assert torch.autograd.grad(out.sum(), x)[0].any()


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
        (ops.plan, (None, None, "16-bit", *sparsity)),
        (ops.sink_attention, (k, v, None, return_lse, 9, False, None)),
        (ops.block_sparse_attention, (lut, None, [128, 64], None, "16-bit", None, None)),
    ):
        results = torch.library.opcheck(
            op.default, (q, k, v, *arguments), test_utils=("test_schema", "test_faketensor")
        )
        assert set(results.values()) == {"SUCCESS"}
