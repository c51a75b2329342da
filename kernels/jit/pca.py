"""Finds each head's main directions from a sample, and projects every token on them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import BASIS_FLOOR, BASIS_ROUNDS, PLAN_DIMS, PLAN_ROWS, TINY
from ..spec.operands import blocks_in, padded_width
from .addressing import head_start, load_rows, strides_of
from .launch import launcher
from .pack import storage_type

SAMPLE, DIMS, ROUNDS = tl.constexpr(PLAN_ROWS), tl.constexpr(PLAN_DIMS), tl.constexpr(BASIS_ROUNDS)
FLOOR, SMALLEST = tl.constexpr(BASIS_FLOOR), tl.constexpr(TINY)
STEPS = tl.constexpr(4)  # tiles that one program projects


def main_directions(sample: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    batch, heads, _, head_dim = sample.shape
    width = padded_width(head_dim)
    centres = sample.new_empty(batch, heads, width, dtype=torch.float32)
    bases = sample.new_empty(batch, heads, width, PLAN_DIMS, dtype=torch.float32)
    launcher(_basis, batch * heads)(
        sample.contiguous(),
        other.contiguous(),
        centres,
        bases,
        head_dim,
        width,
        _tile(width),
        num_warps=8,
        num_stages=2,
    )
    return centres, bases


def project(x: Tensor, centre: Tensor, basis: Tensor) -> Tensor:
    (batch, heads, length, head_dim), width = x.shape, centre.shape[2]
    out = x.new_empty(batch, heads, length, PLAN_DIMS, dtype=storage_type(torch.bfloat16, x))
    launcher(_project, batch * heads * blocks_in(length, _tile(width) * STEPS.value))(
        x, strides_of(x), centre.contiguous(), basis.contiguous(), out, heads, length, head_dim, width, _tile(width),
        num_stages=2,
    )  # fmt: skip
    return out


def _tile(width: int) -> int:
    """Rows at a time: at most 32 KB in float32, which fits any GPU's shared memory."""
    return min(64, 8192 // width)


@triton.jit
def _basis(Sample, Other, Centres, Bases, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    pair = tl.program_id(0).to(tl.int64)
    Sample, Other = Sample + pair * SAMPLE * HEAD_DIM, Other + pair * SAMPLE * HEAD_DIM
    centre, gain = _centre_and_gain(Sample, HEAD_DIM, WIDTH, TILE)
    other_centre, other_gain = _centre_and_gain(Other, HEAD_DIM, WIDTH, TILE)
    z = ((_sample_rows(Sample, tl.arange(0, DIMS) * (SAMPLE // DIMS), HEAD_DIM, WIDTH) - centre[None, :]) * gain).T
    for turn in range(ROUNDS):
        if turn > 0:
            z = _times_covariance(Sample, centre, gain, z, HEAD_DIM, TILE)
        z = _orthonormal(z, _times_covariance(Other, other_centre, other_gain, z, HEAD_DIM, TILE))
    channels = pair * WIDTH + tl.arange(0, WIDTH)
    tl.store(Centres + channels, centre)
    tl.store(Bases + channels[:, None] * DIMS + tl.arange(0, DIMS)[None, :], z * gain)


@triton.jit
def _sample_rows(Sample, rows, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr):
    return load_rows(Sample, (0, 0, HEAD_DIM, 1), rows, rows >= 0, HEAD_DIM, WIDTH).to(tl.float32)


@triton.jit
def _centre_and_gain(Sample, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr):
    total, peaks = tl.zeros([TILE, WIDTH], tl.float32), tl.zeros([TILE, WIDTH], tl.float32)
    for first in range(0, SAMPLE, TILE):
        x = _sample_rows(Sample, first + tl.arange(0, TILE), HEAD_DIM, WIDTH)
        total, peaks = total + x, tl.maximum(peaks, tl.abs(x))
    return tl.sum(total, 0) / SAMPLE, 1 / tl.maximum(tl.max(tl.max(peaks, 1), 0), SMALLEST)


@triton.jit
def _times_covariance(Sample, centre, gain, z, HEAD_DIM: tl.constexpr, TILE: tl.constexpr):
    product = tl.zeros(z.shape, tl.float32)
    for first in range(0, SAMPLE, TILE):
        x = (_sample_rows(Sample, first + tl.arange(0, TILE), HEAD_DIM, z.shape[0]) - centre[None, :]) * gain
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
    X, strides, Centres, Bases, Out, heads, length, HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr
):
    parts = tl.cdiv(length, TILE * STEPS)
    head, part, batch = tl.program_id(0) % heads, tl.program_id(0) // heads % parts, tl.program_id(0) // heads // parts
    pair, dims = (batch * heads + head).to(tl.int64), tl.arange(0, DIMS)[None, :]
    channels = pair * WIDTH + tl.arange(0, WIDTH)
    centre, basis = tl.load(Centres + channels), tl.load(Bases + channels[:, None] * DIMS + dims)
    for step in range(STEPS):
        rows = (part * STEPS + step) * TILE + tl.arange(0, TILE)
        x = load_rows(head_start(X, strides, batch, head), strides, rows, rows < length, HEAD_DIM, WIDTH)
        projected = tl.dot(x.to(tl.float32) - centre[None, :], basis)
        tl.store(Out + (pair * length + rows[:, None]) * DIMS + dims, projected, rows[:, None] < length)
