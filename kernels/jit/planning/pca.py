"""PCA of each head by subspace iteration on a sample, and the projection of every token on that basis."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import BASIS_FLOOR, BASIS_ROUNDS, FEATURE_STEP, PLAN_DIMS, PLAN_ROWS, TINY
from ...spec.operands import cdiv, padded_width
from ..addressing import finite, head_start, load_rows, storage_type, strides_of
from ..form import TRITON_TYPES
from ..launch import launch
from ..products import rounded

SAMPLE, DIMS, ROUNDS = tl.constexpr(PLAN_ROWS), tl.constexpr(PLAN_DIMS), tl.constexpr(BASIS_ROUNDS)
FLOOR, SMALLEST = tl.constexpr(BASIS_FLOOR), tl.constexpr(TINY)
UNIT = tl.constexpr(FEATURE_STEP)
STEPS = tl.constexpr(4)  # tiles that one program projects


def pca_basis(sample: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, _, head_dim = sample.shape
    width = padded_width(head_dim)
    means = sample.new_empty(batch, heads, width, dtype=torch.float32)
    bases = sample.new_empty(batch, heads, width, PLAN_DIMS, dtype=torch.float32)
    launch(
        _basis, batch * heads, sample.contiguous(), other.contiguous(), means, bases,
        HEAD_DIM=head_dim, WIDTH=width, TILE=_tile(width), num_warps=8, num_stages=2 if width <= 128 else 1,
    )  # fmt: skip
    return means, bases


def project(x: Tensor, mean: Tensor, basis: Tensor) -> Tensor:
    (batch, heads, length, head_dim), width = x.shape, mean.shape[2]
    out = x.new_empty(batch, heads, length, PLAN_DIMS, dtype=torch.int8)
    launch(
        _project, batch * heads * cdiv(length, _tile(width) * STEPS.value),
        x, strides_of(x), mean.contiguous(), basis.contiguous(), out, heads, length,
        HEAD_DIM=head_dim, WIDTH=width, TILE=_tile(width), HALF=TRITON_TYPES[storage_type(torch.bfloat16, x)],
        num_stages=2,
    )  # fmt: skip
    return out


def _tile(width: int) -> int:
    """Rows at a time: at most 32 KB in float32, which fits any GPU's shared memory."""
    return min(64, 8192 // width)


@triton.jit
def _basis(Sample, Other, Means, Bases, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    batch_head = tl.program_id(0).to(tl.int64)
    Sample, Other = Sample + batch_head * SAMPLE * HEAD_DIM, Other + batch_head * SAMPLE * HEAD_DIM
    mean, scale = _mean_and_scale(Sample, HEAD_DIM, WIDTH, TILE)
    other_mean, other_scale = _mean_and_scale(Other, HEAD_DIM, WIDTH, TILE)
    z = ((_sample_rows(Sample, tl.arange(0, DIMS) * (SAMPLE // DIMS), HEAD_DIM, WIDTH) - mean[None, :]) * scale).T
    for turn in range(ROUNDS):
        if turn > 0:
            z = _times_covariance(Sample, mean, scale, z, HEAD_DIM, TILE)
        z = _orthonormal(z, _times_covariance(Other, other_mean, other_scale, z, HEAD_DIM, TILE))
    variance = tl.max(tl.sum(z * _times_covariance(Sample, mean, scale, z, HEAD_DIM, TILE), 0), 0)
    z *= tl.rsqrt(tl.maximum(variance, SMALLEST)) / UNIT
    channels = batch_head * WIDTH + tl.arange(0, WIDTH)
    tl.store(Means + channels, mean)
    tl.store(Bases + channels[:, None] * DIMS + tl.arange(0, DIMS)[None, :], z * scale)


@triton.jit
def _sample_rows(Sample, rows, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    return load_rows(Sample, (0, 0, HEAD_DIM, 1), rows, rows >= 0, HEAD_DIM, WIDTH).to(tl.float32)


@triton.jit
def _mean_and_scale(Sample, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    total, amax = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, SAMPLE, TILE):
        x = _sample_rows(Sample, first + tl.arange(0, TILE), HEAD_DIM, WIDTH)
        total, amax = total + x, tl.maximum(amax, tl.abs(x))
    return tl.sum(total, 0) / SAMPLE, 1 / tl.maximum(tl.max(tl.max(amax, 1), 0), SMALLEST)


@triton.jit
def _times_covariance(Sample, mean, scale, z, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    product = tl.zeros(z.shape, tl.float32)
    for first in range(0, SAMPLE, TILE):
        x = (_sample_rows(Sample, first + tl.arange(0, TILE), HEAD_DIM, z.shape[0]) - mean[None, :]) * scale
        product = tl.dot(x.T, tl.dot(x, z), product)
    return product / SAMPLE


@triton.jit
def _orthonormal(z, oz):
    columns = tl.arange(0, DIMS)
    floor = tl.maximum(tl.sum(z * oz, 0) * FLOOR, SMALLEST)
    for j in range(DIMS):
        z_j, oz_j = (
            tl.sum(tl.where(columns[None, :] == j, z, 0.0), 1),
            tl.sum(tl.where(columns[None, :] == j, oz, 0.0), 1),
        )
        products = tl.sum(z * oz_j[:, None], 0)
        overlap = tl.where(
            columns > j, products / tl.sum(tl.where(columns == j, tl.maximum(products, floor), 0.0), 0), 0.0
        )
        z, oz = z - z_j[:, None] * overlap[None, :], oz - oz_j[:, None] * overlap[None, :]
    return oz * tl.rsqrt(tl.maximum(tl.sum(z * oz, 0), floor))[None, :]


@triton.jit(do_not_specialize=["heads", "length"])
def _project(
    X, strides, Means, Bases, Out, heads, length,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    parts = tl.cdiv(length, TILE * STEPS)
    head, part, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % parts, tl.program_id(0) // heads // parts
    batch_head, dims = (batch * heads + head).to(tl.int64), tl.arange(0, DIMS)[None, :]
    channels = batch_head * WIDTH + tl.arange(0, WIDTH)
    mean, basis = tl.load(Means + channels), tl.load(Bases + channels[:, None] * DIMS + dims)
    for step in range(STEPS):
        rows = (part * STEPS + step) * TILE + tl.arange(0, TILE)
        x = load_rows(head_start(X, strides, batch, head), strides, rows, rows < length, HEAD_DIM, WIDTH)
        projected = tl.dot((finite(x) - mean[None, :]).to(HALF), basis.to(HALF))
        projected = rounded(tl.clamp(finite(projected), -127.0, 127.0), tl.int8)
        tl.store(Out + (batch_head * length + rows[:, None]) * DIMS + dims, projected, rows[:, None] < length)
