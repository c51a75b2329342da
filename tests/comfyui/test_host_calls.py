"""Calls as other model families make them, served by a run and judged by ComfyUI's own attention."""

import weakref
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from winnow_attention.kernels.pipeline import attend
from winnow_attention.sampling.record import Route
from winnow_attention.sampling.schedule import Schedule
from winnow_attention.sampling.settings import NodeInputs, Settings

pytestmark = pytest.mark.usefixtures("comfyui")

EVERY_BLOCK = {"precision": "16-bit", "quality": "custom", "density": 1.0, "min_tokens": 0, "start_percent": 0.0}
NO_BLOCKS = torch.nn.Identity()


def start_run(model=NO_BLOCKS, **inputs):
    from winnow_attention.patches.run import ComfyRun

    chosen = Settings.from_inputs(NodeInputs(**EVERY_BLOCK | inputs))
    schedule = Schedule(chosen, [1.0, 0.0], lambda percent: 1 - percent)
    return ComfyRun(chosen, schedule, model, previous=None)


@torch.inference_mode()
def in_forward(run, forward, model=NO_BLOCKS):
    """Call `forward(transformer_options)` as one evaluation of the run's model."""
    options = {"optimized_attention_override": run.attention}

    def executor(*args):
        return forward(args[5])

    executor.class_obj = SimpleNamespace(diffusion_model=model)
    return run.apply_model(executor, torch.ones(1, 1), torch.ones(1), transformer_options=options)


def both_ways(run, *args, **kwargs):
    from comfy.ldm.modules.attention import attention_pytorch

    out = in_forward(run, lambda options: attention_pytorch(*args, **kwargs, transformer_options=options))
    return out, attention_pytorch(*args, **kwargs)


def randn(*shape, seed=0):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(seed))


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    layout=st.sampled_from(["flat", "flat with a 4-D v", "heads first"]),
    batch=st.integers(1, 2),
    length=st.integers(2, 200),
    kv_heads=st.sampled_from([1, 2]),
    mask_dims=st.sampled_from([None, 2, 3, 4]),
    skip_output_reshape=st.booleans(),
    scale=st.sampled_from([None, 0.05]),
)
def test_every_layout_matches_comfyuis_attention(
    tensor_options, layout, batch, length, kv_heads, mask_dims, skip_output_reshape, scale
):
    if layout == "flat with a 4-D v":
        kv_heads = 2
    heads = (2, kv_heads, kv_heads)
    q, k, v = (randn(batch, length, count, 64, seed=seed).to(**tensor_options) for seed, count in enumerate(heads))
    if layout == "heads first":
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    else:
        q, k, v = q.flatten(2), k.flatten(2), v.flatten(2) if layout == "flat" else v
    mask_shape = {2: (1, length), 3: (batch, 1, length), 4: (batch, 1, 1, length)}.get(mask_dims)
    mask = mask_shape and randn(*mask_shape, seed=3).to(**tensor_options)
    keywords = {"skip_reshape": layout == "heads first", "skip_output_reshape": skip_output_reshape}
    keywords |= {"enable_gqa": kv_heads == 1, "a_keyword_of_the_future": None} | ({"scale": scale} if scale else {})

    run = start_run()
    out, expected = both_ways(run, q, k, v, 2, mask, **keywords)
    assert [(entry.path, entry.reason) for entry in run.finish().entries] == [(Route.SPARSE, None)]
    torch.testing.assert_close(out, expected, atol=5e-3, rtol=5e-3)


@pytest.mark.parametrize(
    ("keywords", "reason"), [({"attn_precision": torch.float32}, "float32"), ({"mask": randn(70, 70)}, "mask")]
)
def test_what_the_kernels_cannot_do_is_passed_through_unchanged(tensor_options, keywords, reason):
    x = randn(1, 70, 128).to(**tensor_options)
    keywords = {name: value.to(**tensor_options) if name == "mask" else value for name, value in keywords.items()}
    run = start_run()
    for _ in range(2):
        assert torch.equal(*both_ways(run, x, x, x, heads=2, **keywords))
    assert [
        entry.path is Route.PASSED_THROUGH and reason in (entry.detail or entry.reason)
        for entry in run.finish().entries
    ] == [
        True,
        True,
    ]


@pytest.mark.parametrize("kind", [RuntimeError, torch.OutOfMemoryError])
def test_a_failed_calls_scratch_is_freed_before_the_call_is_passed_through(tensor_options, monkeypatch, caplog, kind):
    caplog.set_level("DEBUG", logger="winnow")
    scratches, remembered = [], []

    def launch():
        scratch = torch.empty(8)
        scratches.append(weakref.ref(scratch))
        raise kind("the launch failed")

    def launch_twice(call, execution):
        try:
            launch()
        except kind as first:
            remembered.append(first)  # as a cache of failed launches would, which keeps it past every handler
            try:
                launch()
            except kind as second:
                remembered.append(second)
                raise

    def backend(*args, **kwargs):
        return [scratch() for scratch in scratches]

    monkeypatch.setattr(attend, "run", launch_twice)
    x, run = randn(1, 70, 128).to(**tensor_options), start_run()
    alive = in_forward(run, lambda options: run.attention(backend, x, x, x, 2, transformer_options=options))
    assert len(alive) >= 2 and all(scratch is None for scratch in alive)
    assert "in launch_twice" in caplog.text


def test_a_call_that_forbids_low_precision_is_never_quantised(tensor_options):
    x = randn(1, 70, 128).to(**tensor_options)
    run = start_run(precision="int8")
    both_ways(run, x, x, x, heads=2, low_precision_attention=False)
    both_ways(run, x, x[:, :9], x[:, :9], heads=2, low_precision_attention=False)
    paths = [(entry.path, entry.precision) for entry in run.finish().entries]
    assert paths == [(Route.SPARSE, "16-bit"), (Route.PASSED_THROUGH, None)]


def test_flux_double_and_single_blocks_are_one_stack(tensor_options):
    import comfy.ops
    from comfy.ldm.flux.model import Flux

    sizes = {"in_channels": 16, "out_channels": 16, "vec_in_dim": 8, "context_in_dim": 32, "hidden_size": 256}
    blocks = {"depth": 2, "depth_single_blocks": 3, "num_heads": 2, "mlp_ratio": 1.0, "qkv_bias": True}
    positions = {"axes_dim": [16, 56, 56], "theta": 10000, "patch_size": 2, "txt_ids_dims": []}
    operations = comfy.ops.disable_weight_init
    flux = Flux(**sizes, **blocks, **positions, **tensor_options, guidance_embed=False, operations=operations)
    for seed, parameter in enumerate(flux.parameters()):
        parameter.data.copy_(0.02 * randn(*parameter.shape, seed=seed))
    x, t, text, y = (randn(*shape).to(**tensor_options) for shape in [(1, 16, 16, 16), (1,), (1, 7, 32), (1, 8)])

    def forward(options):
        return flux(x, t, text, y=y, transformer_options=options)

    run = start_run(flux, dense_layers="0, -1")
    out = in_forward(run, forward, flux)
    assert [entry.layer for entry in run.finish().on(Route.SPARSE)] == [1, 2, 3]
    with torch.inference_mode():
        torch.testing.assert_close(out, forward({}), atol=5e-3, rtol=5e-3)
