"""What the library does with calls that the kernels cannot take, and with nonsense."""

import pytest
import torch
from numerics import DEVICE, error, exact, exact_logits, gaussian, qkv, token_mask

import winnow_attention
from winnow_attention import Sparsity, attention, block_sparse_attention, unsupported_reason

REFUSED = {  # a word of the reason: inputs, options
    "float32": ({"dtype": torch.float32}, {}),
    "head dim 512": ({"dim": 512}, {}),
    "a row for each query": ({}, {"mask": gaussian(50, 70)}),
    "causal": ({}, {"causal": True}),
    "scale": ({}, {"scale": -0.1}),
}


@pytest.mark.parametrize("reason", REFUSED)
@pytest.mark.parametrize("return_lse", [False, True])
def test_a_refused_call_runs_dense_in_pytorch_or_raises_if_strict(reason, return_lse):
    inputs, options = REFUSED[reason]
    q, k, v = qkv(50, 70, heads=4, kv_heads=2, **inputs)
    asked = {"precision": "int8", "sparsity": Sparsity(density=0.01), "return_lse": return_lse, **options}
    result = attention(q, k, v, **asked)
    assert error(result[0] if return_lse else result, exact(q, k, v, **options)) < 0.002
    if return_lse:
        assert error(result[1], exact_logits(q, k, **options).logsumexp(3)) < 1e-3
    assert reason in unsupported_reason(q, k, v, **asked)
    with pytest.raises(ValueError, match=reason):
        attention(q, k, v, strict=True, **asked)


def test_a_call_that_the_kernels_take_has_no_reason():
    assert unsupported_reason(*qkv(50), mask=gaussian(1, 1, 1, 50), sparsity=Sparsity(), strict=True) is None


def test_gradients_flow():
    q, k, v = (x.requires_grad_() for x in qkv(20, dtype=torch.float32))
    ours, due = (torch.autograd.grad(f(q, k, v).square().sum(), q)[0] for f in (attention, exact))
    assert error(ours, due) < 1e-3


def test_autocast_does_not_round_the_logits_of_a_call_with_gradients():
    q, k, v = (4 * x.requires_grad_() for x in qkv(20, dtype=torch.bfloat16))
    with torch.autocast(DEVICE, torch.bfloat16):
        lse = attention(q, k, v, return_lse=True)[1]
    assert (lse - exact_logits(q, k).logsumexp(3)).abs().max() < 1e-3


def test_no_queries_give_nothing_and_no_keys_give_zeros():
    assert attention(*qkv(0, 5)).shape == (1, 2, 0, 64)
    assert torch.equal(attention(*qkv(5, 0)), torch.zeros_like(qkv(5)[0]))


def test_a_table_is_honoured_in_float32():
    q, k, v = qkv(200, dtype=torch.float32)
    lut = torch.tensor([[3, 0], [1, 1]], dtype=torch.int32, device=DEVICE).expand(1, 2, 2, 2)
    kept = torch.tensor([[1, 0, 0, 1], [0, 1, 0, 0]], dtype=torch.bool, device=DEVICE).expand(1, 2, 2, 4)
    due = exact(q, k, v, mask=token_mask(kept, (128, 64), 200, 200))
    assert error(block_sparse_attention(q, k, v, lut), due) < 1e-3


def table(*entries):
    return torch.tensor(entries, dtype=torch.int32).expand(1, 2, 1, -1)


NONSENSE = {
    "shapes disagree": lambda q, k, v: attention(q, k[..., :32], v),
    "must be tensors": lambda q, k, v: attention(q[0], k[0], v[0]),
    "multiple": lambda q, k, v: attention(q[:, :1], k, v),
    "one floating-point type": lambda q, k, v: attention(q.float(), k, v),
    "must broadcast": lambda q, k, v: attention(q, k, v, mask=gaussian(99)),
    "precision cannot be": lambda q, k, v: attention(q, k, v, precision="int4"),
    "sparsity cannot be": lambda q, k, v: attention(q, k, v, sparsity=0.1),
    "density is 0": lambda q, k, v: Sparsity(density=0),
    "density is 2": lambda q, k, v: Sparsity(density=2),
    "density is nan": lambda q, k, v: Sparsity(density=float("nan")),
    "method cannot be": lambda q, k, v: Sparsity(method="best"),
    "block_size cannot be": lambda q, k, v: Sparsity(block_size=(16, 16)),
    "from 0 to 1": lambda q, k, v: block_sparse_attention(q, k, v, table(0, 2)),
    "lut must be int32": lambda q, k, v: block_sparse_attention(q, k, v, table(0)[0]),
    "counts must lie": lambda q, k, v: block_sparse_attention(q, k, v, table(0), counts=table(2)[..., 0]),
}


@pytest.mark.parametrize("message", NONSENSE)
def test_nonsense_raises_with_its_cause(message):
    with pytest.raises(ValueError, match=message):
        NONSENSE[message](*qkv(100))


def test_every_type_of_ours_that_the_library_returns_is_exported():
    run = winnow_attention.SamplingRun(1, 1)
    run.begin_forward(0, gaussian(1, 1))
    run.attention(*qkv(8), layer=0)
    call, stats = run.record.entries[0], attention(*qkv(8), return_stats=True)[1]
    for value in (run.record, call, call.path, stats, Sparsity("sla").plan(*qkv(8))):
        assert getattr(winnow_attention, type(value).__name__) is type(value)


def test_every_public_name_loads_on_first_use():
    assert all(callable(getattr(winnow_attention, name)) for name in winnow_attention.__all__)
    assert set(winnow_attention.__all__) <= set(dir(winnow_attention))
    assert not hasattr(winnow_attention, "NODE_CLASS_MAPPINGS")  # ComfyUI would take it in place of the entry point
