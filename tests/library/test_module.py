"""FusedSelfAttention beside nn.MultiheadAttention."""

import copy
import re

import pytest
import torch
from numerics import DEVICE, DTYPES, TOLERANCE, error, gaussian
from torch import nn
from torch.profiler import ProfilerActivity, profile
from torch.utils._python_dispatch import TorchDispatchMode

from winnow_attention import FusedSelfAttention, Sparsity


def torch_layer(dim=128, heads=2, dtype=torch.float16, **options):
    torch.manual_seed(0)
    layer = nn.MultiheadAttention(dim, heads, **{"batch_first": True, **options})
    for name, parameter in layer.named_parameters():
        if name.endswith("bias"):  # they start as zeros, which would hide a lost one
            nn.init.normal_(parameter, std=0.03)
    return layer.to(DEVICE, dtype).eval()


def through(layer, x, causal=False):
    mask = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1) if causal else None
    x = x if layer.batch_first else x.transpose(0, 1)
    out = layer(x, x, x, need_weights=False, attn_mask=mask, is_causal=causal)[0]
    return out if layer.batch_first else out.transpose(0, 1)


@torch.no_grad()
def check_against_float32(layer, x, **options):
    out = FusedSelfAttention.from_torch(layer, **options)(x)
    due = through(copy.deepcopy(layer).float().train(), x.float(), options.get("causal", False))
    assert out.dtype == x.dtype and error(out, due) < 1.5 * TOLERANCE[options.get("precision", "16-bit")]


@pytest.mark.parametrize("precision", TOLERANCE)
@pytest.mark.parametrize("causal", [False, True])
def test_the_module_equals_multihead_attention(kernels, precision, causal):
    check_against_float32(torch_layer(), gaussian(1, 131, 128), precision=precision, causal=causal)


@pytest.mark.parametrize("options", [{"bias": False}, {"batch_first": False}, {"dropout": 0.5}, {"heads": 8}], ids=str)
def test_from_torch_takes_the_layers_options_and_puts_the_batch_first(kernels, options):
    layer, x = torch_layer(**options), gaussian(2, 9, 128)
    with torch.inference_mode():
        assert error(FusedSelfAttention.from_torch(layer)(x), through(layer, x)) < TOLERANCE["16-bit"]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("precision", TOLERANCE)
def test_the_module_equals_multihead_attention_at_16384_tokens(kernels, precision, causal, dtype):
    layer, x = torch_layer(1024, 8, dtype), gaussian(1, 16_384, 1024, dtype=dtype)
    check_against_float32(layer, x, precision=precision, causal=causal)


@torch.no_grad()
def test_sparsity_applies(full_speed):
    layer, x = torch_layer(), gaussian(1, 600, 128)
    check_against_float32(layer, x, sparsity=Sparsity(density=1))
    assert error(FusedSelfAttention.from_torch(layer, sparsity=Sparsity("sla", 0.2))(x), through(layer, x)) > 0.1


class Operations(TorchDispatchMode):
    """Notes each operation that makes a tensor, rather than a view of one."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.seen += [] if func.is_view else [func.overloadpacket.__name__]
        return func(*args, **(kwargs or {}))


@torch.no_grad()
def test_only_views_pass_between_the_three_stages(jit, monkeypatch):
    module, x, operations = FusedSelfAttention.from_torch(torch_layer()), gaussian(2, 70, 128), Operations()
    attend = jit.attend

    def main_loop(*args):
        before = list(operations.seen)
        walked = attend(*args)
        operations.seen = [*before, "main loop"]  # the interpreter's own copies are none of ours
        return walked

    monkeypatch.setattr(jit, "attend", main_loop)
    with operations:
        module(x)
    poisoning = ("new_empty", "fill_")
    assert [name for name in operations.seen if name not in poisoning] == ["addmm", "main loop", "addmm"]


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@torch.no_grad()
def test_a_profile_shows_three_kernels_and_no_copy(causal):
    module, x = FusedSelfAttention.from_torch(torch_layer(1024, 8), causal=causal), gaussian(2, 16_384, 1024)
    module(x)
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        module(x)
        torch.cuda.synchronize()
    on_gpu = [event for event in profiler.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    names = [event.name for event in sorted(on_gpu, key=lambda event: event.time_range.start)]
    first, second, third = (name for name in names if not name.startswith("Memset"))  # cuBLAS clears a few flags
    assert second == "_attend" and all(re.search("gemm|nvjet|cutlass", name) for name in (first, third)), names


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_gradients_are_pytorchs_whatever_the_precision_and_sparsity(dtype):
    layer, x = torch_layer(dtype=dtype), gaussian(2, 40, 128, dtype=dtype)
    module = FusedSelfAttention.from_torch(layer, causal=True, precision="fp8", sparsity=Sparsity())
    module(x).square().sum().backward()
    through(layer, x, causal=True).square().sum().backward()
    for name, parameter in layer.named_parameters():
        assert error(module.get_parameter(name).grad, parameter.grad) < (0.005 if dtype == torch.float16 else 1e-4)


@torch.no_grad()
def test_dropout_drops_what_pytorchs_does_and_only_in_training():
    layer, x = torch_layer(dropout=0.5).train(), gaussian(2, 40, 128)
    module, outs = FusedSelfAttention.from_torch(layer), []
    for forward in (module, lambda x: through(layer, x)):
        torch.manual_seed(1)
        outs.append(forward(x))
    assert error(*outs) < TOLERANCE["16-bit"] and error(outs[0], module.eval()(x)) > 0.3


def test_the_module_shares_the_state_dict_but_not_the_memory():
    layer = torch_layer()
    module, fresh = FusedSelfAttention.from_torch(layer), FusedSelfAttention(128, 2).to(DEVICE, torch.float16)
    fresh.load_state_dict(layer.state_dict())
    nn.init.zeros_(layer.in_proj_weight)
    torch.testing.assert_close(module.state_dict(), fresh.state_dict(), rtol=0, atol=0)


class Custom(nn.MultiheadAttention):
    def forward(self, x):
        return x


NONSENSE = {
    "kdim or vdim": lambda: FusedSelfAttention.from_torch(torch_layer(vdim=64)),
    "add_bias_kv": lambda: FusedSelfAttention.from_torch(torch_layer(add_bias_kv=True)),
    "add_zero_attn": lambda: FusedSelfAttention.from_torch(torch_layer(add_zero_attn=True)),
    "a forward of its own": lambda: FusedSelfAttention.from_torch(Custom(8, 2)),
    "not Linear": lambda: FusedSelfAttention.from_torch(nn.Linear(8, 8)),
    "a multiple of heads": lambda: FusedSelfAttention(128, 3),
    "dropout is 2": lambda: FusedSelfAttention(128, 2, dropout=2),
    "precision cannot be": lambda: FusedSelfAttention(128, 2, precision="int4"),
    "It must be .batch, tokens, 128.": lambda: FusedSelfAttention(128, 2)(torch.zeros(5, 128)),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_a_layer_that_cannot_be_converted_is_refused_with_its_cause(message):
    with pytest.raises(ValueError, match=message):
        NONSENSE[message]()
