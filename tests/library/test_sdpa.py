"""The drop-in for PyTorch's `scaled_dot_product_attention`, and the library under autocast."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, error, gaussian, qkv
from torch.nn.attention.bias import causal_lower_right

from winnow_attention import (
    Sparsity,
    attention,
    block_sparse_attention,
    scaled_dot_product_attention,
    sink_attention,
    unsupported_reason,
)


@settings(max_examples=60)
@given(
    leading=st.lists(st.integers(1, 3), max_size=3),
    groups=st.sampled_from([1, 2]),
    enable_gqa=st.booleans(),
    masking=st.sampled_from([None, "causal", "bool", "float", "rows"]),
    scale=st.sampled_from([None, 0.3]),
    dtype=st.sampled_from([torch.float16, torch.float32]),
    data=st.data(),
)
def test_any_call_gives_pytorchs_result_or_its_error(leading, groups, enable_gqa, masking, scale, dtype, data):
    q_leading = [*leading[:-1], leading[-1] * groups] if leading else []
    q, k, v = (
        gaussian(*axes, length, 32, seed=seed, dtype=dtype)
        for seed, (axes, length) in enumerate([(q_leading, 20), (leading, 30), (leading, 30)])
    )
    mask_axes = [data.draw(st.sampled_from([1, size])) for size in q_leading[data.draw(st.integers(0, 3)) :]]
    bias = gaussian(*mask_axes, 20 if masking == "rows" else 1, 30, dtype=dtype)
    mask = {"bool": bias > -1, "float": bias, "rows": bias}.get(masking)
    arguments = {"query": q, "key": k, "value": v, "attn_mask": mask, "is_causal": masking == "causal"}
    arguments |= {"scale": scale, "enable_gqa": enable_gqa}
    try:
        due = F.scaled_dot_product_attention(**arguments)
    except (IndexError, RuntimeError) as refusal:
        with pytest.raises(type(refusal)):
            scaled_dot_product_attention(**arguments)
    else:
        out = scaled_dot_product_attention(**arguments)
        assert error(out, due) < 0.005 and out.dtype == due.dtype and out.is_contiguous() >= due.is_contiguous()


def test_winnows_keywords_follow_pytorchs_and_reach_the_kernels(kernels):
    q, k, v = qkv(200, heads=2, kv_heads=1)
    options = {"scale": 0.2, "precision": "int8", "sparsity": Sparsity("sla", 0.5), "strict": True}
    out = scaled_dot_product_attention(q, k, v, None, 0.0, False, enable_gqa=True, **options)
    assert torch.equal(out, attention(q, k, v, **options))


@pytest.mark.parametrize(
    ("options", "reason"), [({"dropout_p": 0.5}, "dropout"), ({"attn_mask": causal_lower_right(20, 30)}, "CausalBias")]
)
def test_a_call_that_only_pytorch_can_run_goes_there_and_a_sparse_one_says_so(options, reason):
    def seeded(function, **more):
        torch.manual_seed(0)
        return function(*qkv(20, 30), **options, **more)

    with pytest.warns(RuntimeWarning, match=reason):
        out = seeded(scaled_dot_product_attention, sparsity=Sparsity())
    assert torch.equal(out, seeded(F.scaled_dot_product_attention))
    with pytest.raises(ValueError, match=reason):
        seeded(scaled_dot_product_attention, strict=True)


@pytest.mark.parametrize("options", [{}, {"dropout_p": 1e-9}])
def test_it_can_take_the_place_of_pytorchs_function(monkeypatch, options):
    inputs = qkv(20, dtype=torch.float32)
    due = F.scaled_dot_product_attention(*inputs)
    monkeypatch.setattr(F, "scaled_dot_product_attention", scaled_dot_product_attention)
    assert error(F.scaled_dot_product_attention(*inputs, **options), due) < 1e-3


CALLS = {
    "drop-in": lambda q, k, v: scaled_dot_product_attention(q, k, v, k[:, :, None, :, 0], strict=True),
    "attention": lambda q, k, v: attention(q, k, v, precision="int8", strict=True),
    "planned": lambda q, k, v: attention(q, k, v, sparsity=Sparsity(error_limit=0).plan(q, k, v), strict=True),
    "a table": lambda q, k, v: block_sparse_attention(q, k, v, q.new_ones(1, 2, 3, 1, dtype=torch.int32)),
    "a prefix": lambda q, k, v: sink_attention(q, k, v, prefix=(k, v))[0],
}


@pytest.mark.parametrize("kind", CALLS)
def test_autocast_casts_the_inputs_as_it_does_for_pytorch(kind):
    q, k, v = qkv(300, dtype=torch.float32)
    with torch.autocast(DEVICE, torch.bfloat16):
        assert unsupported_reason(q, k, v.bfloat16()) is None
        out = CALLS[kind](q, k, v.bfloat16())
    assert torch.equal(out, CALLS[kind](q.bfloat16(), k.bfloat16(), v.bfloat16())) and out.dtype == torch.bfloat16


def test_autocast_leaves_float64_alone_and_acts_in_a_compiled_graph():
    q, k, v = qkv(40, dtype=torch.float32)
    compiled = torch.compile(scaled_dot_product_attention, fullgraph=True, backend="aot_eager")
    with torch.autocast(DEVICE, torch.bfloat16):
        assert scaled_dot_product_attention(q.double(), k.double(), v.double()).dtype == torch.float64
        assert torch.equal(compiled(q, k, v.bfloat16()), scaled_dot_product_attention(q, k, v))
