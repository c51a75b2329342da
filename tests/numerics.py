"""Seeded inputs, attention in float64, and the error that each mode is allowed."""

import math

import torch

GPU = torch.cuda.is_available()
DEVICE = "cuda" if GPU else "cpu"
PRECISIONS = ("16-bit", "int8", "fp8")  # the node's
MODES = (*PRECISIONS, "int8-full")  # and what its auto is on a GeForce card
DTYPES = (torch.float16, torch.bfloat16) if GPU else (torch.float16,)  # the interpreter misreads bfloat16
TOLERANCE = {
    "16-bit": 0.005,
    "int8": 0.02,
    "int8-full": 0.025,
    "fp8": 0.07,
    "fp8-qk": 0.05,
}  # relative error on Gaussian input


def gaussian(*shape, seed=0, dtype=torch.float16, device=DEVICE):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed)).to(device, dtype)


def qkv(q_len, kv_len=None, *, batch=1, heads=2, kv_heads=None, dim=64, seed=0, **options):
    kv_shape = (batch, kv_heads or heads, q_len if kv_len is None else kv_len, dim)
    shapes = ((batch, heads, q_len, dim), kv_shape, kv_shape)
    return [gaussian(*shape, seed=3 * seed + i, **options) for i, shape in enumerate(shapes)]


def exact_logits(q, k, mask=None, causal=False, scale=None):
    k = k.repeat_interleave(q.shape[1] // k.shape[1], 1)
    logits = q.double() @ k.double().mT * (q.shape[3] ** -0.5 if scale is None else scale)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask.double()
    if causal:
        logits = logits.masked_fill(torch.ones_like(logits, dtype=torch.bool).triu(1), -math.inf)
    return logits


def exact(q, k, v, **options):
    """A row that sees no key gives zeros."""
    weights = exact_logits(q, k, **options).softmax(3).nan_to_num()
    return weights @ v.repeat_interleave(q.shape[1] // v.shape[1], 1).double()


def token_mask(kept, block_size, q_len, kv_len):
    """From (batch, heads, query blocks, key blocks) to tokens."""
    return kept.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3)[:, :, :q_len, :kv_len]


def error(out, truth):
    """NaN if `out` holds one, so that no comparison passes."""
    assert out.shape == truth.shape
    return float((out.double() - truth.double()).norm() / truth.double().norm().clamp_min(1e-300))
