"""Each key's softmax mass in each query block. A first pass finds each row's LSE, and a second sums each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import MASS_ROWS
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands, cdiv
from .addressing import head_start, load_rows, strides_of
from .kv import KVSource, column_bias, dot_rows, kv_arguments, kv_offsets, load_block_scale, load_tile, tile_logits
from .launch import Launch, launch_on_ladder
from .softmax import UNSET


def block_mass(operands: Operands) -> Tensor:
    q, keys, (block_q, block_k) = operands.q, operands.keys, operands.block_size
    batch, heads, _, width = q.values.shape
    padded, rows = cdiv(keys.k.length, block_k) * block_k, min(block_q, MASS_ROWS)
    out = q.values.new_empty(batch, heads, cdiv(q.length, block_q), padded, dtype=torch.float32)

    def arguments(config: KernelConfig, tma: bool) -> Launch:
        return Launch.of(
            out.shape[:3].numel(), q.values, strides_of(q.values), q.scale, operands.scale,
            *kv_arguments(keys._replace(v=None), config.tile_k, tma), out, heads, keys.k.values.shape[1], q.length,
            WIDTH=width, BLOCK_Q=block_q, BLOCK_K=block_k, ROWS=rows, TILE_K=config.tile_k,
        )  # fmt: skip

    launch_on_ladder(_block_mass, operands, arguments, "block_mass")
    return out


@triton.jit(do_not_specialize=["bias_heads", "kv_len", "heads", "kv_heads", "q_len"])
def _block_mass(
    Q, q_strides, QScale, scale, K, V, kv, bias_heads, kv_len, Out, heads, kv_heads, q_len,
    WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    kv = KVSource(K, V, kv[2], kv[3], kv[4], kv[5], kv[6], kv[7])
    q_blocks, padded = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_K) * BLOCK_K
    batch_head, q_block = tl.program_id(0) // q_blocks, tl.program_id(0) % q_blocks
    rows = q_block * BLOCK_Q + tl.arange(0, ROWS) * (BLOCK_Q // ROWS)
    q = load_rows(
        head_start(Q, q_strides, batch_head // heads, batch_head % heads), q_strides, rows, rows < q_len, WIDTH, WIDTH
    )
    q_scale = tl.full([ROWS], scale, tl.float32)
    if QScale is not None:
        q_scale *= tl.load(QScale + batch_head.to(tl.int64) * q_blocks * BLOCK_Q + rows)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, q_block, heads, kv_heads, BLOCK_K)

    row_sum, row_max = tl.zeros([ROWS], tl.float32), tl.full([ROWS], UNSET, tl.float32)
    for start in range(0, padded, TILE_K):
        logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, MASKED=True)  # [ROWS, TILE_K]
        new_max = tl.maximum(row_max, tile_max)
        row_sum = row_sum * tl.exp2(row_max - new_max) + tl.sum(tl.exp2(logits - new_max[:, None]), 1)
        row_max = new_max
    lse = tl.where((rows < q_len) & (row_sum > 0), row_max + tl.log2(row_sum), float("inf"))

    # With the keys as rows, a key's sum stays within a few threads.
    for start in range(0, padded, TILE_K):
        k = load_tile(kv.K, kv.k_strides, at, start, TILE_K, WIDTH, TRANSPOSED=False, MASKED=True)  # [TILE_K, WIDTH]
        qk_scale = q_scale * load_block_scale(kv, at, start, BLOCK_K)
        sums = tl.sum(tl.exp2(dot_rows(k, q) * qk_scale[None, :] - lse[None, :]), 1)
        pointers = Out + tl.program_id(0).to(tl.int64) * padded + start + tl.arange(0, TILE_K)
        tl.store(pointers, tl.minimum(sums, 1e30) * tl.exp2(column_bias(kv, at, start, TILE_K)))
