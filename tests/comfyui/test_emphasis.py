"""WinnowEmphasis alone, and on either side of WinnowAttention."""

import math

import pytest
import torch
from tiny_sampling import SAME, relative_error, tiny_of

from winnow_attention.patches.call import ComfyCall
from winnow_attention.sampling.record import Route


@pytest.fixture
def flux(comfyui, tensor_options):
    tiny = tiny_of("Flux", tensor_options["dtype"])
    tiny.sample(tiny.model)  # on a GPU, a first run may differ from later ones
    return tiny


def emphasised(model, **biases):
    from winnow_attention.nodes import WinnowEmphasis

    return WinnowEmphasis.execute(model, **{"text": 0.0, "audio": 0.0, "reference": 0.0} | biases)[0]


def record_of(model):
    from winnow_attention.patches.install import last_record

    return last_record(model)


def test_zero_changes_no_bit(flux, winnow_log):
    assert torch.equal(flux.sample(emphasised(flux.model)), flux.sample(flux.model))
    assert not winnow_log()
    sparse = flux.patch(density=0.3)
    assert torch.equal(flux.sample(emphasised(sparse)), flux.sample(sparse))


def test_the_order_of_the_nodes_changes_no_bit_and_two_add_up(flux):
    before = flux.patch(emphasised(flux.model, text=2.0), density=0.3)
    after = emphasised(flux.patch(density=0.3), text=2.0)
    around = emphasised(flux.patch(emphasised(flux.model, text=0.5), density=0.3), text=1.5)
    expected = flux.sample(before)
    assert torch.equal(flux.sample(after), expected) and torch.equal(flux.sample(around), expected)
    assert relative_error(flux.sample(flux.patch(density=0.3)), expected) > SAME
    assert all(entry.path is Route.SPARSE and entry.emphasised for entry in record_of(after).entries)


def test_alone_it_runs_on_the_kernels_in_16_bit_and_does_not_warn(flux, caplog, pass_details):
    caplog.set_level("INFO", logger="winnow")
    model = emphasised(flux.model, reference=-1.0)
    flux.sample(model)
    expected = (Route.DENSE, "16-bit", True) if torch.cuda.is_available() else (Route.PASSED_THROUGH, None, False)
    assert {(entry.path, entry.precision, entry.triton) for entry in record_of(model).entries} == {expected}
    (line,) = (record for record in caplog.records if record.name == "winnow")
    assert line.levelname == "INFO" and "Emphasis acted on reference in 3 calls" in pass_details()


def test_a_model_without_such_tokens_is_unchanged_and_says_so(toy, unpatched_clip, winnow_log):
    assert torch.equal(toy.sample(emphasised(toy.model, text=3.0, audio=1.0)), unpatched_clip)
    (line,) = winnow_log()
    assert "changed nothing for text and audio" in line


def test_it_still_acts_when_the_kernels_fail(flux, monkeypatch):
    def fail(call):
        raise RuntimeError("it broke")

    model = emphasised(flux.patch(density=1.0), text=2.0)
    expected = flux.sample(model)
    monkeypatch.setattr("winnow_attention.kernels.pipeline.attend.run", fail)
    assert relative_error(flux.sample(model), expected) < SAME
    assert {entry.path for entry in record_of(model).entries} == {Route.PASSED_THROUGH}


@pytest.mark.parametrize("mask_shape", [(9, 9), (2, 1, 9), (2, 9, 9), (2, 1, 1, 9)], ids=str)
@pytest.mark.parametrize("boolean", [False, True])
def test_the_bias_joins_any_mask(comfyui, mask_shape, boolean):
    from comfy.ldm.modules.attention import attention_pytorch

    generator = torch.Generator().manual_seed(0)
    x, bias, mask = (torch.randn(shape, generator=generator) for shape in ((2, 9, 32), (9,), mask_shape))
    additive = torch.where(mask > -1, 0.0, -math.inf) if boolean else mask
    args, keywords = ComfyCall(x, x, x, 2, mask > -1 if boolean else mask, scale=0.3).biased(bias)
    due = attention_pytorch(x, x, x, 2, additive + bias, scale=0.3)
    torch.testing.assert_close(attention_pytorch(*args, **keywords), due)


@pytest.mark.parametrize("value", [4.5, math.nan, "1"])
def test_a_linked_value_out_of_range_is_refused_by_name(toy, value):
    with pytest.raises(ValueError, match=r"audio is .* from -4 to 4"):
        emphasised(toy.model, audio=value)


def test_it_acts_on_every_step_with_the_hosts_kv_cache(comfyui, tensor_options):
    from comfy_extras.nodes_flux import FluxKVCache

    tiny = tiny_of("Flux2", tensor_options["dtype"])
    alone = emphasised(FluxKVCache.execute(tiny.model)[0], reference=2.0)
    sparse = tiny.patch(alone, density=1.0)
    assert relative_error(tiny.sample(sparse, steps=2), tiny.sample(alone, steps=2)) < SAME
    entries = record_of(sparse).entries
    assert entries[-1].tokens < entries[0].tokens
    assert all(entry.path is Route.SPARSE and entry.emphasised for entry in entries)


def test_it_acts_in_a_block_that_a_patch_runs_itself(flux):
    def own_block(inputs, extra):
        names = ("img", "txt", "vec", "pe", "attn_mask", "transformer_options")
        block = flux.model.model.diffusion_model.double_blocks[0]
        return dict(zip(("img", "txt"), block(**{name: inputs.get(name) for name in names}), strict=True))

    plain = emphasised(flux.model, text=3.0)
    patched = flux.patch(plain, density=1.0)
    patched.set_model_patch_replace(own_block, "dit", "double_block", 0)
    assert relative_error(flux.sample(patched), flux.sample(plain)) < SAME
