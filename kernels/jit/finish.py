"""What completes the output after the main loop: the dense blocks' rows, and the infinities that packing took out."""

import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import LOG2_E, NO_TOKEN
from ..spec.operands import Operands, Outputs, padded_width
from .addressing import head_start, load_channels, strides_of
from .launch import launch
from .queries import load_queries, q_source, tokens_at
from .softmax import joined_parts

TILE, NONE, LN_2 = tl.constexpr(32), tl.constexpr(NO_TOKEN), tl.constexpr(1 / LOG2_E)


def join_dense(operands: Operands, outputs: Outputs) -> None:
    (batch, heads, q_len, head_dim), (parts, rows, width) = outputs.out.shape, outputs.dense.shape[2:]
    order, tiles = operands.q.order, rows // TILE.value
    launch(
        _join_dense, batch * heads * tiles, outputs.dense, outputs.dense_lse, operands.tables.launch_order, order,
        outputs.out, strides_of(outputs.out), outputs.lse, heads, q_len, operands.q.slots, rows, tiles,
        HEAD_DIM=head_dim, WIDTH=width, BLOCK=operands.block_size[0], PARTS=parts,
    )  # fmt: skip


@triton.jit(do_not_specialize=["heads", "q_len", "slots", "rows", "tiles"])
def _join_dense(
    Dense, DenseLse, LaunchOrder, Order, Out, strides, Lse, heads, q_len, slots, rows, tiles,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PARTS: tl.constexpr,
):  # fmt: skip
    batch_head, own = tl.program_id(0) // tiles, tl.program_id(0) % tiles * TILE + tl.arange(0, TILE)
    out, lse = joined_parts(Dense, DenseLse, batch_head.to(tl.int64) * PARTS * rows + own, rows, PARTS, WIDTH)
    tokens = tokens_at(Order, batch_head, tl.load(LaunchOrder + own // BLOCK) * BLOCK + own % BLOCK, slots)
    Out, channels = head_start(Out, strides, batch_head // heads, batch_head % heads), tl.arange(0, WIDTH)[None, :]
    tl.store(
        Out + tokens.to(tl.int64)[:, None] * strides[2] + channels, out, (tokens >= 0)[:, None] & (channels < HEAD_DIM)
    )
    if Lse is not None:
        tl.store(Lse + batch_head.to(tl.int64) * q_len + tokens, lse * LN_2, tokens >= 0)


def restore_non_finite(operands: Operands, non_finite: Tensor, outputs: Outputs) -> None:
    batch, heads, q_len, head_dim = outputs.out.shape
    launch(
        _restore_non_finite, batch * heads, q_source(operands.q._replace(order=None, smooth_scale=None)), non_finite,
        outputs.out, strides_of(outputs.out), outputs.lse, heads, non_finite.shape[1], q_len,
        HEAD_DIM=head_dim, WIDTH=padded_width(head_dim), CAUSAL=operands.causal, num_warps=8, num_stages=1,
    )  # fmt: skip


@triton.jit(do_not_specialize=["heads", "kv_heads", "q_len"])
def _restore_non_finite(
    queries, NonFinite, Out, out_strides, Lse, heads, kv_heads, q_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    batch_head = tl.program_id(0)
    kv_index, channels = batch_head // (heads // kv_heads), tl.arange(0, WIDTH)[None, :]
    Out = head_start(Out, out_strides, batch_head // heads, batch_head % heads)
    bad_v = load_channels(NonFinite, 3 * kv_index, HEAD_DIM, WIDTH, NONE)  # [WIDTH]: the first such token
    high_k = load_channels(NonFinite, 3 * kv_index + 1, HEAD_DIM, WIDTH, NONE)
    low_k = load_channels(NonFinite, 3 * kv_index + 2, HEAD_DIM, WIDTH, NONE)
    if tl.min(tl.minimum(bad_v, tl.minimum(high_k, low_k)), 0) < NONE:
        for first in range(0, q_len, TILE):
            rows = first + tl.arange(0, TILE)
            seen = (rows if CAUSAL else tl.full([TILE], NONE - 1, tl.int32))[:, None]
            q = load_queries(queries, batch_head, heads, tl.where(rows < q_len, rows, -1), HEAD_DIM, WIDTH)
            q = q.to(tl.float32)  # an infinite key spoils the rows whose logit it does not send to -inf
            spoils = ((high_k[None, :] <= seen) & (q >= 0)) | ((low_k[None, :] <= seen) & (q <= 0))
            bad_row = (tl.max(spoils.to(tl.int32), 1) == 1) & (rows < q_len)
            bad = bad_row[:, None] | ((bad_v[None, :] <= seen) & (rows < q_len)[:, None])
            pointers = Out + rows.to(tl.int64)[:, None] * out_strides[2] + channels
            tl.store(pointers, float("nan"), bad & (channels < HEAD_DIM))
            if Lse is not None:
                tl.store(Lse + batch_head.to(tl.int64) * q_len + rows, float("nan"), bad_row)
