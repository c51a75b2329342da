"""The covariance of k and v within their blocks, which is the slope of the tail's first-order term."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import COVARIANCE_ROWS
from ...spec.operands import KeyMoments, padded_width
from ..addressing import finite, head_start, load_rows, scratch, spread_rows, storage_type, strides_of
from ..launch import launch

PARTS = tl.constexpr(4)


def covariance(
    k: Tensor, v: Tensor, order: Tensor, bias: Tensor | None, moments: KeyMoments, length: int, block: int
) -> Tensor:
    batch, heads, _, head_dim = k.shape
    width = padded_width(head_dim)
    side = min(width, 128)
    out = scratch(k, batch, heads, PARTS.value, width, width, dtype=storage_type(torch.bfloat16, k))
    launch(
        _covariance, batch * heads * PARTS.value * (width // side) ** 2,
        k, strides_of(k), v, strides_of(v), order, bias, moments.k_mean, moments.v_mean, out,
        heads, order.shape[2], length // block, min(length, COVARIANCE_ROWS) // block,
        HEAD_DIM=head_dim, WIDTH=width, SIDE=side, BLOCK=block, num_warps=8, num_stages=1,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["heads", "kv_len", "skippable", "count"], do_not_specialize_on_alignment=["Order"])
def _covariance(
    K, k_strides, V, v_strides, Order, Bias, KMean, VMean, Out, heads, kv_len, skippable, count,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    HALF: tl.constexpr = Out.dtype.element_ty
    ACROSS: tl.constexpr = WIDTH // SIDE
    k_channel, v_channel = tl.program_id(0) // ACROSS % ACROSS * SIDE, tl.program_id(0) % ACROSS * SIDE
    job = tl.program_id(0) // (ACROSS * ACROSS)
    batch_head, blocks = (job // PARTS).to(tl.int64), tl.cdiv(kv_len, BLOCK)
    K, V = (
        head_start(K, k_strides, batch_head // heads, batch_head % heads),
        head_start(V, v_strides, batch_head // heads, batch_head % heads),
    )
    KMean, VMean = KMean + batch_head * blocks * HEAD_DIM, VMean + batch_head * blocks * HEAD_DIM

    acc = tl.zeros([SIDE, SIDE], tl.float32)
    TILE: tl.constexpr = BLOCK if BLOCK < 64 else 64  # in Triton 3.4, min gives a tensor
    Order += batch_head * kv_len
    # Triton does not fetch gathered rows ahead. So each turn loads the next tile, and the tokens of the one after.
    block, slots = _sampled_tile(job % PARTS, count, skippable, BLOCK, TILE)
    tokens = tl.load(Order + slots, slots < kv_len, other=0)
    k, k_mean = _rows_and_mean(K, k_strides, KMean, tokens, block, k_channel, HEAD_DIM, SIDE)
    v, v_mean = _rows_and_mean(V, v_strides, VMean, tokens, block, v_channel, HEAD_DIM, SIDE)
    block, slots = _sampled_tile(job % PARTS + PARTS, count, skippable, BLOCK, TILE)
    tokens = tl.load(Order + slots, slots < kv_len, other=0)
    for index in range(job % PARTS, count * (BLOCK // TILE), PARTS):
        k_apart, v_apart = (finite(k) - k_mean[None, :]).to(HALF), (finite(v) - v_mean[None, :]).to(HALF)
        k, k_mean = _rows_and_mean(K, k_strides, KMean, tokens, block, k_channel, HEAD_DIM, SIDE)
        v, v_mean = _rows_and_mean(V, v_strides, VMean, tokens, block, v_channel, HEAD_DIM, SIDE)
        block, slots = _sampled_tile(index + 2 * PARTS, count, skippable, BLOCK, TILE)
        tokens = tl.load(Order + slots, slots < kv_len, other=0)
        if Bias is not None:
            bias = tl.load(Bias + batch_head * blocks * BLOCK + _sampled_tile(index, count, skippable, BLOCK, TILE)[1])
            k_apart = tl.where((bias > float("-inf"))[:, None], k_apart, 0.0)
        acc = tl.dot(k_apart.T, v_apart, acc)
    rows, columns = k_channel + tl.arange(0, SIDE), v_channel + tl.arange(0, SIDE)
    tl.store(
        Out + (job.to(tl.int64) * WIDTH + rows[:, None]) * WIDTH + columns[None, :], acc / tl.maximum(count * BLOCK, 1)
    )


@triton.jit
def _sampled_tile(index, count, skippable, BLOCK: tl.constexpr, TILE: tl.constexpr):
    """The block and the slots of a tile of `count` sampled blocks. Past their end, it repeats the last of them."""
    count = tl.maximum(count, 1)
    block = spread_rows(tl.minimum(index // (BLOCK // TILE), count - 1), count, skippable)
    return block, block * BLOCK + index % (BLOCK // TILE) * TILE + tl.arange(0, TILE)


@triton.jit
def _rows_and_mean(X, strides, Mean, tokens, block, channel, HEAD_DIM: tl.constexpr, SIDE: tl.constexpr):
    channels = channel + tl.arange(0, SIDE)
    rows = load_rows(X, strides, tokens, tl.full(tokens.shape, 1, tl.int1), HEAD_DIM, SIDE, channel)
    return rows, tl.load(Mean + block * HEAD_DIM + channels, channels < HEAD_DIM, other=0.0)
