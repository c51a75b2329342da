"""The tail's bias: each key block's mass for the mean queries."""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import LOG2_E
from ...spec.kernel_config import KernelConfig
from ...spec.operands import Keys, Operands, cdiv
from ..addressing import load_rows, scratch, storage_type
from ..kv import TRITON_TYPES, formats, kv_arguments, kv_offsets, score_tile, tile_logits
from ..launch import Launch, launch_on_ladder
from ..products import row_sums
from ..queries import as_operand
from ..softmax import UNSET

GROUP = tl.constexpr(32)  # key blocks that one program weighs
CHANNELS = tl.constexpr(32)


def tail_bias(
    operands: Operands, pooled: Keys, q_mean: Tensor, q_variance: Tensor, k_variance: Tensor, protected: int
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
            heads, k_variance.shape[1], q_blocks, protected,
            **formats(operands), TILE_Q=config.tile_q, TILE_K=config.tile_k, MAX_LIFT=math.log2(block),
            HALF=TRITON_TYPES[storage_type(torch.bfloat16, q_mean)],
        )  # fmt: skip

    launch_on_ladder(_tail_bias, operands, arguments, "tail_bias")
    return bias, lift


@triton.jit(do_not_specialize=["bias_heads", "kv_len", "heads", "kv_heads", "q_blocks", "protected"])
def _tail_bias(
    QMean, QVariance, SmoothScale, scale, kv, bias_heads, kv_len, pooled, KVariance, lift_scale, Bias, Lift,
    heads, kv_heads, q_blocks, protected,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, MAX_LIFT: tl.constexpr, HALF: tl.constexpr,
):  # fmt: skip
    key_blocks, tiles = tl.cdiv(kv_len, BLOCK_K), tl.cdiv(q_blocks, TILE_Q)
    padded = tl.cdiv(key_blocks, BLOCK_K) * BLOCK_K
    tile, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch_head, first = job // (padded // GROUP), job % (padded // GROUP) * GROUP
    kv_index = batch_head // (heads // kv_heads)
    stop = q_blocks - tile * TILE_Q  # backwards, so that a last tile of protected blocks can be skipped
    rows, columns = stop - TILE_Q + tl.arange(0, TILE_Q), first + tl.arange(0, GROUP)
    q_start, by_row = batch_head.to(tl.int64) * q_blocks, (0, 0, HEAD_DIM, 1)

    x = load_rows(QMean + q_start * HEAD_DIM, by_row, rows, rows >= 0, HEAD_DIM, WIDTH)  # [TILE_Q, WIDTH]
    q, q_scale = as_operand(x, SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)
    mass = tl.full([TILE_Q, GROUP], float("-inf"), tl.float32)
    for block in range(first, tl.minimum(first + GROUP * (stop > protected), kv_len // BLOCK_K)):
        lse = _block_lse(q, q_scale, kv, at, block, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
        mass = tl.where((columns == block)[None, :], lse[:, None], mass)
    if (kv_len % BLOCK_K > 0) & (kv_len // BLOCK_K // GROUP * GROUP == first):
        lse = _block_lse(q, q_scale, kv, at, key_blocks - 1, BLOCK_K, TILE_K, FP8_SUMS, MASKED=True)
        mass = tl.where((columns == key_blocks - 1)[None, :], lse[:, None], mass)

    # Queries spread about their mean, which adds half the variance of the logits to the log of a block's mass.
    lift, k_start = tl.zeros([TILE_Q, GROUP], tl.float32), kv_index.to(tl.int64) * key_blocks * HEAD_DIM
    for channel in tl.static_range(0, HEAD_DIM, CHANNELS):
        a = load_rows(QVariance + q_start * HEAD_DIM, by_row, rows, rows >= 0, HEAD_DIM, CHANNELS, channel)
        b = load_rows(KVariance + k_start, by_row, columns, columns < key_blocks, HEAD_DIM, CHANNELS, channel)
        lift = tl.dot((a * lift_scale).to(HALF), b.to(HALF).T, lift)
    lift = tl.where(lift < MAX_LIFT, lift, MAX_LIFT)  # huge inputs give NaN
    pooled_at = kv_offsets(None, None, padded, batch_head, 0, heads, kv_heads, BLOCK_K)
    qk, qk_scale = score_tile(q, q_scale, pooled, pooled_at, first, BLOCK_K, GROUP, FP8_SUMS, MASKED=False)

    bias = tl.where((rows >= protected)[:, None], mass + lift - qk * qk_scale[:, None], float("-inf"))
    in_bounds = (rows >= 0)[:, None]
    tl.store(Bias + (q_start + rows[:, None]) * padded + columns[None, :], bias, in_bounds)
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
