"""The main loop on a lookup table, against float64 under the same mask."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from numerics import DEVICE, DTYPES, GPU, MODES, TOLERANCE, error, exact, gaussian, qkv, token_mask

from winnow_attention import Sparsity, attention, block_sparse_attention
from winnow_attention.kernels.spec.sparsity import BLOCK_SIZES

each_precision = pytest.mark.parametrize("precision", MODES)


def random_table(q, k, block_size, seed):
    """A table in no order, a count for each row from none to all, and the blocks that they keep."""
    rows, key_blocks = (*q.shape[:2], -(-q.shape[2] // block_size[0])), -(-k.shape[2] // block_size[1])
    generator = torch.Generator().manual_seed(seed)
    lut = torch.rand(*rows, key_blocks, generator=generator).argsort(3)
    counts = torch.randint(key_blocks + 1, rows, generator=generator)
    counts[0, 0, 0] = key_blocks
    return lut.int().to(DEVICE), counts.int().to(DEVICE), (lut.argsort(3) < counts[..., None]).to(DEVICE)


def block_means(x, block):
    return torch.stack([part.mean(2) for part in x.double().split(block, 2)], 2)


def blocky(length, block, seed):
    """Each block has a direction of its own, so that no two blocks' scores are within rounding of each other."""
    directions = gaussian(1, 2, -(-length // block), 64, seed=seed).repeat_interleave(block, 2)[:, :, :length]
    return 0.7 * (directions + gaussian(1, 2, length, 64, seed=seed + 1))


@each_precision
@pytest.mark.parametrize("block_size", BLOCK_SIZES, ids=str)
def test_each_block_size_attends_exactly_its_table(kernels, precision, block_size):
    q, k, v = qkv(*((1001, 1503) if GPU else (140, 270)), heads=2, kv_heads=1, dim=128, dtype=DTYPES[-1])
    lut, counts, kept = random_table(q, k, block_size, seed=1)
    out = block_sparse_attention(q, k, v, lut, counts=counts, block_size=block_size, precision=precision)
    due = exact(q, k, v, mask=token_mask(kept, block_size, q.shape[2], k.shape[2]))
    assert error(out, due) < TOLERANCE[precision]


@settings(max_examples=10)
@given(q_len=st.integers(1, 300), kv_len=st.integers(1, 400), seed=st.integers(0, 99))
def test_any_table_at_any_length_matches_float64(kernels, q_len, kv_len, seed):
    q, k, v = qkv(q_len, kv_len, seed=seed)
    lut, counts, kept = random_table(q, k, (128, 64), seed)
    out = block_sparse_attention(q, k, v, lut, counts=counts, precision="int8")
    assert error(out, exact(q, k, v, mask=token_mask(kept, (128, 64), q_len, kv_len))) < TOLERANCE["int8"]


@each_precision
def test_sla_keeps_the_blocks_whose_means_agree_most(kernels, precision):
    q, k, v = blocky(300, 128, seed=0), blocky(650, 64, seed=2), gaussian(1, 2, 650, 64, seed=4)
    scores = block_means(q, 128) @ block_means(k, 64).mT
    kept = scores >= scores.topk(int(0.3 * 11)).values[..., -1:]
    out = attention(q, k, v, precision=precision, sparsity=Sparsity("sla", 0.3))
    assert error(out, exact(q, k, v, mask=token_mask(kept, (128, 64), 300, 650))) < TOLERANCE[precision]


def test_sla_keeps_one_block_at_the_least_and_never_a_hidden_one(kernels):
    q, k, v = qkv(130, 400)
    visible = (torch.arange(400, device=DEVICE) // 64 == 4)[None]
    out = attention(q, k, v, mask=visible, sparsity=Sparsity("sla", 0.001))
    assert error(out, exact(q, k, v, mask=visible)) < TOLERANCE["16-bit"]


@each_precision
def test_density_one_is_dense(kernels, precision):
    q, k, v = qkv(200, 330)
    out = attention(q, k, v, precision=precision, sparsity=Sparsity("sla", 1))
    assert error(out, exact(q, k, v)) < TOLERANCE[precision]


def test_dense_query_blocks_start_first_and_change_no_bit_of_the_others(kernels, jit, monkeypatch):
    attend, launched = jit.attend, []
    monkeypatch.setattr(jit, "attend", lambda operands, *rest: launched.append(operands) or attend(operands, *rest))
    q, k, v = qkv(270)
    out = attention(q, k, v, sparsity=Sparsity("sla", 0.3, protected=[(260, 270)]))
    assert launched[-1].tables.launch_order[:3].tolist() == [2, 0, 1]
    assert error(out[:, :, 256:], exact(q, k, v)[:, :, 256:]) < TOLERANCE["16-bit"]
    in_place = attention(q, k, v, sparsity=Sparsity("sla", 0.3, protected_keys=[(260, 270)]))
    assert launched[-1].tables.launch_order[:3].tolist() == [0, 1, 2]
    assert torch.equal(out[:, :, :256], in_place[:, :, :256])
