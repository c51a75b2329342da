"""How a query block's softmax is spread over a source's keys: one pass totals each row, a second each column."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import SHARE_ROWS
from ..spec.kernel_config import Rung
from ..spec.operands import Operands, blocks_in
from .addressing import head_start, load_rows, strides_of
from .kv import block_scale, column_bias, load_tile, place_in, products_of, source_arguments, tile_logits
from .launch import launch_on_ladder
from .softmax import UNSET


def shares(operands: Operands) -> Tensor:
    q, keys, (block_q, block_k) = operands.q, operands.keys, operands.block_size
    batch, heads, _, width = q.values.shape
    padded, rows = blocks_in(keys.k.length, block_k) * block_k, min(block_q, SHARE_ROWS)
    out = q.values.new_empty(batch, heads, blocks_in(q.length, block_q), padded, dtype=torch.float32)

    def arguments(rung: Rung, tma: bool) -> tuple[int, tuple]:
        return out.shape[:3].numel(), (
            q.values, strides_of(q.values), q.scale, operands.scale,
            *source_arguments(keys._replace(v=None), rung.tile_k, tma), out, heads, keys.k.values.shape[1], q.length,
            width, block_q, block_k, rows, rung.tile_k,
        )  # fmt: skip

    launch_on_ladder(_shares, operands, arguments, "shares")
    return out


@triton.jit(do_not_specialize=["bias_heads", "kv_len", "heads", "kv_heads", "q_len"])
def _shares(
    Q, q_strides, QScale, scale,
    K, V, k_strides, v_strides, KScale, Bias, bias_strides, bias_heads, kv_len,
    Out, heads, kv_heads, q_len,
    WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr, ROWS: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    q_blocks, padded = tl.cdiv(q_len, BLOCK_Q), tl.cdiv(kv_len, BLOCK_K) * BLOCK_K
    pair, q_block = tl.program_id(0) // q_blocks, tl.program_id(0) % q_blocks
    rows = q_block * BLOCK_Q + tl.arange(0, ROWS) * (BLOCK_Q // ROWS)
    q = load_rows(head_start(Q, q_strides, pair // heads, pair % heads), q_strides, rows, rows < q_len, WIDTH, WIDTH)
    q_factor = tl.full([ROWS], scale, tl.float32)
    if QScale is not None:
        q_factor *= tl.load(QScale + pair.to(tl.int64) * q_blocks * BLOCK_Q + rows)
    place = place_in(bias_strides, bias_heads, kv_len, pair, q_block, heads, kv_heads, BLOCK_K)
    source = K, V, k_strides, v_strides, KScale, Bias, place

    row_sum, reference = tl.zeros([ROWS], tl.float32), tl.full([ROWS], UNSET, tl.float32)
    for start in range(0, padded, TILE_K):
        logits, tile_max = tile_logits(q, q_factor, source, start, BLOCK_K, TILE_K, True)
        moved = tl.maximum(reference, tile_max)
        row_sum = row_sum * tl.exp2(reference - moved) + tl.sum(tl.exp2(logits - moved[:, None]), 1)
        reference = moved
    lse = tl.where((rows < q_len) & (row_sum > 0), reference + tl.log2(row_sum), float("inf"))

    # With the keys as rows, a key's sum stays within a few threads.
    for start in range(0, padded, TILE_K):
        k = load_tile(K, k_strides, source, start, TILE_K, WIDTH, False, True)
        factor = q_factor * block_scale(source, start, BLOCK_K)
        sums = tl.sum(tl.exp2(products_of(k, q) * factor[None, :] - lse[None, :]), 1)
        places = Out + tl.program_id(0).to(tl.int64) * padded + start + tl.arange(0, TILE_K)
        tl.store(places, tl.minimum(sums, 1e30) * tl.exp2(column_bias(source, start, TILE_K)))
