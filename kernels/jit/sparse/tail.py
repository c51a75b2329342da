"""The parts of the tail: each key block's mass for the mean queries, and the covariance of k and v."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import COVARIANCE_ROWS, LOG2_E
from ...spec.kernel_config import KernelConfig
from ...spec.operands import KeyMoments, Keys, Operands, cdiv, padded_width
from ..addressing import finite, head_start, load_rows, spread_rows, storage_type, strides_of
from ..kv import TRITON_TYPES, formats, kv_arguments, kv_offsets, score_tile, tile_logits
from ..launch import Launch, launch, launch_on_ladder
from ..products import row_sums
from ..queries import as_operand
from ..replay import scratch
from ..softmax import UNSET

GROUP = tl.constexpr(32)  # key blocks that one program weighs
PARTS, CHANNELS = tl.constexpr(4), tl.constexpr(32)


def tail_bias(
    operands: Operands, pooled: Keys, q_mean: Tensor, q_variance: Tensor, k_variance: Tensor
) -> tuple[Tensor, Tensor]:
    batch, heads, q_blocks, _ = q_mean.shape
    key_blocks, block = k_variance.shape[2], operands.block_size[1]
    bias = scratch(q_mean, batch, heads, q_blocks, pooled.k.length)
    lift = scratch(q_mean, batch, heads, key_blocks, q_blocks)

    def arguments(config: KernelConfig, _: bool) -> Launch:
        return Launch.of(
            batch * heads * cdiv(q_blocks, config.tile_q) * (pooled.k.length // GROUP.value),
            q_mean, q_variance, operands.q.smooth_scale, operands.scale, *kv_arguments(operands.keys),
            kv_arguments(pooled)[0], k_variance, operands.scale**2 / LOG2_E / 2, bias, lift,
            heads, k_variance.shape[1], q_blocks,
            **formats(operands), TILE_Q=config.tile_q, TILE_K=config.tile_k, MAX_LIFT=math.log2(block),
            HALF=half_type(q_mean),
        )  # fmt: skip

    launch_on_ladder(_tail_bias, operands, arguments, "tail_bias")
    return bias, lift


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
        HEAD_DIM=head_dim, WIDTH=width, SIDE=side, BLOCK=block, HALF=half_type(k), num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


def half_type(beside: Tensor) -> tl.dtype:
    """16 bits with float32's range."""
    return TRITON_TYPES[storage_type(torch.bfloat16, beside)]


@triton.jit(do_not_specialize=["bias_heads", "kv_len", "heads", "kv_heads", "q_blocks"])
def _tail_bias(
    QMean, QVariance, SmoothScale, scale, kv, bias_heads, kv_len, pooled, KVariance, lift_scale, Bias, Lift,
    heads, kv_heads, q_blocks,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, MAX_LIFT: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    key_blocks, tiles = tl.cdiv(kv_len, BLOCK_K), tl.cdiv(q_blocks, TILE_Q)
    padded = tl.cdiv(key_blocks, BLOCK_K) * BLOCK_K
    tile, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch_head, first = job // (padded // GROUP), job % (padded // GROUP) * GROUP
    kv_index = batch_head // (heads // kv_heads)
    rows, columns = tile * TILE_Q + tl.arange(0, TILE_Q), first + tl.arange(0, GROUP)
    q_start, by_row = batch_head.to(tl.int64) * q_blocks, (0, 0, HEAD_DIM, 1)

    x = load_rows(QMean + q_start * HEAD_DIM, by_row, rows, rows < q_blocks, HEAD_DIM, WIDTH)  # [TILE_Q, WIDTH]
    q, q_scale = as_operand(x, SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)
    mass = tl.full([TILE_Q, GROUP], float("-inf"), tl.float32)
    for block in range(first, tl.minimum(first + GROUP, kv_len // BLOCK_K)):
        lse = _block_lse(q, q_scale, kv, at, block, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
        mass = tl.where((columns == block)[None, :], lse[:, None], mass)
    if (kv_len % BLOCK_K > 0) & (kv_len // BLOCK_K // GROUP * GROUP == first):
        lse = _block_lse(q, q_scale, kv, at, key_blocks - 1, BLOCK_K, TILE_K, FP8_SUMS, MASKED=True)
        mass = tl.where((columns == key_blocks - 1)[None, :], lse[:, None], mass)

    # Queries spread about their mean, which adds half the variance of the logits to the log of a block's mass.
    lift, k_start = tl.zeros([TILE_Q, GROUP], tl.float32), kv_index.to(tl.int64) * key_blocks * HEAD_DIM
    for channel in tl.static_range(0, HEAD_DIM, CHANNELS):
        a = load_rows(QVariance + q_start * HEAD_DIM, by_row, rows, rows < q_blocks, HEAD_DIM, CHANNELS, channel)
        b = load_rows(KVariance + k_start, by_row, columns, columns < key_blocks, HEAD_DIM, CHANNELS, channel)
        lift = tl.dot((a * lift_scale).to(HALF), b.to(HALF).T, lift)
    lift = tl.where(lift < MAX_LIFT, lift, MAX_LIFT)  # huge inputs give NaN
    pooled_at = kv_offsets(None, None, padded, batch_head, 0, heads, kv_heads, BLOCK_K)
    qk, qk_scale = score_tile(q, q_scale, pooled, pooled_at, first, BLOCK_K, GROUP, FP8_SUMS, MASKED=False)

    in_bounds = (rows < q_blocks)[:, None]
    tl.store(
        Bias + (q_start + rows[:, None]) * padded + columns[None, :], mass + lift - qk * qk_scale[:, None], in_bounds
    )
    places = q_start * key_blocks + columns[None, :] * q_blocks + rows[:, None]
    tl.store(Lift + places, lift, in_bounds & (columns < key_blocks)[None, :])


@triton.jit
def _block_lse(
    q, q_scale, kv, at, block, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_SUMS: tl.constexpr, MASKED: tl.constexpr
):
    row_max, row_sum = tl.full(q_scale.shape, UNSET, tl.float32), tl.zeros_like(q_scale)
    for offset in tl.static_range(0, BLOCK_K, TILE_K):
        logits, tile_max = tile_logits(q, q_scale, kv, at, block * BLOCK_K + offset, BLOCK_K, TILE_K, FP8_SUMS, MASKED)
        # A fused multiply-add may put a huge logit far above its own rounded maximum.
        new_max = tl.maximum(row_max, tl.maximum(tile_max * (1 + 2**-22), tile_max * (1 - 2**-22)))
        total = tl.max(row_sums(tl.exp2(logits - new_max[:, None]).to(tl.float16)), 1)
        row_sum, row_max = total if offset == 0 else total + row_sum * tl.exp2(row_max - new_max), new_max
    return row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=["heads", "kv_len", "skippable", "count"], do_not_specialize_on_alignment=["Order"])
def _covariance(
    K, k_strides, V, v_strides, Order, Bias, KMean, VMean, Out, heads, kv_len, skippable, count,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, SIDE: tl.constexpr, BLOCK: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    ACROSS: tl.constexpr = WIDTH // SIDE
    k_channel, v_channel = tl.program_id(0) // ACROSS % ACROSS * SIDE, tl.program_id(0) % ACROSS * SIDE
    job = tl.program_id(0) // (ACROSS * ACROSS)
    batch_head, blocks = (job // PARTS).to(tl.int64), tl.cdiv(kv_len, BLOCK)
    K, V = (
        head_start(K, k_strides, batch_head // heads, batch_head % heads),
        head_start(V, v_strides, batch_head // heads, batch_head % heads),
    )
    KMean, VMean = KMean + batch_head * blocks * HEAD_DIM, VMean + batch_head * blocks * HEAD_DIM

    acc, channels = tl.zeros([SIDE, SIDE], tl.float32), tl.arange(0, SIDE)
    TILE: tl.constexpr = BLOCK if BLOCK < 64 else 64  # in Triton 3.4, min gives a tensor
    for index in range(job % PARTS, count * (BLOCK // TILE), PARTS):
        block = spread_rows(index // (BLOCK // TILE), count, skippable)
        slots = block * BLOCK + index % (BLOCK // TILE) * TILE + tl.arange(0, TILE)
        tokens, visible = tl.load(Order + batch_head * kv_len + slots), tl.full([TILE], 1, tl.int1)
        k = finite(load_rows(K, k_strides, tokens, visible, HEAD_DIM, SIDE, k_channel))  # [TILE, SIDE]
        v = finite(load_rows(V, v_strides, tokens, visible, HEAD_DIM, SIDE, v_channel))
        k -= tl.load(KMean + block * HEAD_DIM + k_channel + channels, k_channel + channels < HEAD_DIM, 0.0)[None, :]
        v -= tl.load(VMean + block * HEAD_DIM + v_channel + channels, v_channel + channels < HEAD_DIM, 0.0)[None, :]
        if Bias is not None:
            k = tl.where((tl.load(Bias + batch_head * blocks * BLOCK + slots) > float("-inf"))[:, None], k, 0.0)
        acc = tl.dot(k.to(HALF).T, v.to(HALF), acc)
    rows, columns = k_channel + tl.arange(0, SIDE), v_channel + tl.arange(0, SIDE)
    tl.store(
        Out + (job.to(tl.int64) * WIDTH + rows[:, None]) * WIDTH + columns[None, :], acc / tl.maximum(count * BLOCK, 1)
    )
