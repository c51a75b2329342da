"""Each pooled key's softmax mass in each query block. A first pass finds each row's LSE, and a second sums columns."""

import triton
import triton.language as tl
from torch import Tensor

from ...spec.constants import MASS_ROWS
from ...spec.kernel_config import KernelConfig
from ...spec.operands import Keys, Operands, cdiv
from ..addressing import finite, load_channels, scratch
from ..kv import block_scale, column_bias, formats, kv_arguments, kv_offsets, load_tile, tile_logits
from ..launch import Launch, launch_on_ladder
from ..products import product, row_sums
from ..queries import as_operand, load_queries, q_arguments, tokens_at
from ..softmax import UNSET

HEADROOM = tl.constexpr(15.0)  # masses are summed from float16, so they fill its range


def block_mass(operands: Operands, pooled: Keys, q_mean: Tensor) -> Tensor:
    (batch, heads, _, _), block = operands.q.values.shape, operands.block_size[0]
    blocks = cdiv(operands.q.length, block)
    out = scratch(operands.q.values, batch, heads, blocks, pooled.k.length)

    def arguments(config: KernelConfig, _: bool) -> Launch:
        return Launch.of(
            batch * heads * blocks, *q_arguments(operands.q), q_mean, operands.scale, *kv_arguments(pooled), out,
            heads, pooled.k.values.shape[1], **formats(operands), ROWS=MASS_ROWS, TILE_K=config.tile_k,
        )  # fmt: skip

    launch_on_ladder(_block_mass, operands, arguments, "block_mass")
    return out


@triton.jit(
    do_not_specialize=["slots", "bias_heads", "kv_len", "heads", "kv_heads"], do_not_specialize_on_alignment=["QOrder"]
)
def _block_mass(
    queries, QOrder, slots, QMean, scale, kv, bias_heads, kv_len, Out, heads, kv_heads,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    ROWS: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    batch_head, q_block = tl.program_id(0) // tl.cdiv(slots, BLOCK_Q), tl.program_id(0) % tl.cdiv(slots, BLOCK_Q)
    tokens = tokens_at(QOrder, batch_head, q_block * BLOCK_Q + tl.arange(0, ROWS) * (BLOCK_Q // ROWS), slots)
    x = finite(load_queries(queries, batch_head, heads, tokens, HEAD_DIM, WIDTH))  # [ROWS, WIDTH]
    sample_mean = tl.sum(x, 0) / tl.sum((tokens >= 0).to(tl.float32), 0)
    x += (load_channels(QMean, tl.program_id(0), HEAD_DIM, WIDTH) - sample_mean)[None, :]
    kv_index = batch_head // (heads // kv_heads)
    q, q_scale = as_operand(x, queries.SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, q_block, heads, kv_heads, BLOCK_K)

    row_sum, row_max = tl.zeros([ROWS], tl.float32), tl.full([ROWS], UNSET, tl.float32)
    for start in range(0, kv_len, TILE_K):
        logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, FP8_SUMS, MASKED=False)
        new_max = tl.maximum(row_max, tile_max)
        total = tl.max(row_sums(tl.exp2(logits - new_max[:, None]).to(tl.float16)), 1)
        row_sum, row_max = row_sum * tl.exp2(row_max - new_max) + total, new_max
    shift = tl.where((tokens >= 0) & (row_sum > 0), row_max + tl.log2(row_sum) - HEADROOM, float("inf"))

    for start in range(0, kv_len, TILE_K):  # with the keys as rows
        k = load_tile(kv.K, kv.k_strides, at, start, TILE_K, WIDTH, MASKED=False)  # [TILE_K, WIDTH]
        logits = product(k, q.T, FP8_SUMS) * (q_scale * block_scale(kv.KScale, at, start, BLOCK_K))[None, :]
        mass = tl.exp2(logits - shift[None, :] + column_bias(kv, at, start, TILE_K)[:, None])  # [TILE_K, ROWS]
        sums = tl.max(row_sums(mass.to(tl.float16)), 1) * 2.0**-HEADROOM
        tl.store(Out + tl.program_id(0).to(tl.int64) * kv_len + start + tl.arange(0, TILE_K), finite(sums))
