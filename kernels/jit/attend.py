"""The main loop: FlashAttention's forward pass, for every precision, over all key blocks or over a lookup table.

One program attends one tile of queries: to its keys, then to the pooled tail or a prefix. `key_loops` has the loops
themselves.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..device.ladder import hardware_of
from ..spec.kernel_config import KernelConfig
from ..spec.operands import AttendAux, Operands, TailTerms, cdiv
from .addressing import head_start, is_finite, load_channels, scratch, strides_of
from .first_order import add_first_order
from .key_loops import any_tiles, pv_loop, whole_tiles, with_first_shift
from .kv import KVSource, formats, kv_arguments_for_tma, kv_offsets
from .launch import Launch, launch_on_ladder
from .products import held_in_registers
from .queries import as_operand, load_queries, q_arguments, through_memory, tokens_at
from .softmax import VANISHED, Softmax, empty_state, kept_if, log_sum, no_overflow, normalized

LN_2 = tl.constexpr(0.6931471805599453)
NO_TAIL = TailTerms(None, None, None, None, None)


def attend(operands: Operands, out: Tensor, return_lse: bool) -> AttendAux:
    batch, heads, q_len, head_dim = out.shape
    keys, lookup, tables, block_q = operands.keys, operands.lookup, operands.tables, operands.block_size[0]
    lse = scratch(out, batch, heads, q_len) if return_lse else None
    row_sum = None if operands.normalize else scratch(out, batch, heads, q_len)
    pv, warpgroups = pv_loop(operands), hardware_of(out.device).warpgroups
    # A shift of zero saves scoring the first tile twice. It slows a dense 16-bit P.V on Hopper's GeForce path.
    zero_shift = operands.k_mean is not None and (lookup is not None or pv == "int8")
    is_staged = warpgroups and formats(operands)["Q_MAX"] is not None and head_dim >= 16
    staged_scale = scratch(out, batch, heads, q_len) if is_staged else None
    slots = operands.q.length if tables is None else cdiv(operands.q.length, block_q) * block_q

    def arguments(config: KernelConfig, tma: bool) -> Launch:
        return Launch.of(
            batch * heads * cdiv(slots, config.tile_q),
            *q_arguments(operands.q), operands.scale, staged_scale,
            *kv_arguments_for_tma(keys, config.tile_k, tma),
            *kv_arguments_for_tma(operands.extra_kv, config.tile_k, tma),
            *(lookup or (None, None)),
            *((tables.launch_order, tables.dense_blocks, tables.skippable) if tables else (None,) * 3),
            operands.k_mean if return_lse else None, operands.v_mean, operands.v_scale, operands.tail_terms or NO_TAIL,
            out, strides_of(out), lse, row_sum, heads, keys.k.values.shape[1], q_len,
            **formats(operands), TILE_Q=config.tile_q, TILE_K=config.tile_k, CAUSAL=operands.causal,
            PV=pv, ZERO_SHIFT=zero_shift,
            OUT_MAX=torch.finfo(out.dtype).max,
            EXTRA_STAGES=_stages_without_table(config) if lookup else config.stages,
        )  # fmt: skip

    return AttendAux(lse, row_sum, launch_on_ladder(_attend, operands, arguments, "attend"))


def _stages_without_table(config: KernelConfig) -> int:
    """With no table to fetch, fewer stages fill the same buffers. With wide tiles a third is slower, or too big."""
    return min(config.stages // 2 + 1, 2 if config.tile_k >= 64 else 3)


@triton.jit(
    do_not_specialize=[
        "slots", "bias_heads", "kv_len", "extra_heads", "extra_len", "dense_blocks", "skippable",
        "heads", "kv_heads", "q_len",
    ],
    do_not_specialize_on_alignment=["QOrder"],
)  # fmt: skip
def _attend(
    queries, QOrder, slots, scale, StagedScale,
    K, V, kv, bias_heads, kv_len, ExtraK, ExtraV, extra_kv, extra_heads, extra_len,
    Lut, Counts, LaunchOrder, dense_blocks, skippable, KMean, VMean, VScale, tail,
    Out, out_strides, Lse, RowSum, heads, kv_heads, q_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    QK_TYPE: tl.constexpr, Q_MAX: tl.constexpr, ROTATE: tl.constexpr, FP8_SUMS: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, CAUSAL: tl.constexpr, PV: tl.constexpr, ZERO_SHIFT: tl.constexpr,
    OUT_MAX: tl.constexpr, EXTRA_STAGES: tl.constexpr,
):  # fmt: skip
    kv = KVSource(K, V, kv.k_strides, kv.v_strides, kv.KScale, kv.RowScale, kv.VScale, kv.Bias, kv.bias_strides)
    batch_head, tile = _place(LaunchOrder, dense_blocks, slots, BLOCK_Q, TILE_Q, CAUSAL)
    kv_index, q_block = batch_head // (heads // kv_heads), tile * TILE_Q // BLOCK_Q
    block_index = batch_head.to(tl.int64) * tl.cdiv(slots, BLOCK_Q) + q_block
    rows = tile * TILE_Q + tl.arange(0, TILE_Q)  # [TILE_Q]

    tokens = tokens_at(QOrder, batch_head, rows, slots)
    x = load_queries(queries, batch_head, heads, tokens, HEAD_DIM, WIDTH)  # [TILE_Q, WIDTH]
    q, q_scale = as_operand(x, queries.SmoothScale, kv_index, scale, HEAD_DIM, QK_TYPE, Q_MAX, ROTATE)
    Out = head_start(Out, out_strides, batch_head // heads, batch_head % heads)
    if StagedScale is not None:
        StagedScale += batch_head.to(tl.int64) * q_len
        q, q_scale = through_memory(q, q_scale, Out, out_strides[2], StagedScale, tokens, HEAD_DIM)
    elif PV == "int8":  # so that a third program fits a GeForce card's shared memory
        q, zeros = held_in_registers(q)
        q_scale += zeros
    given_scale = 1.0
    if queries.Scale is not None:
        given_scale = tl.load(queries.Scale + batch_head.to(tl.int64) * q_len + tokens, tokens >= 0, other=0.0)
        q_scale *= given_scale
    lse_offset = 0.0
    if KMean is not None:  # what centring the keys took off each logit
        lse_offset = scale * tl.sum(x.to(tl.float32) * load_channels(KMean, kv_index, HEAD_DIM, WIDTH)[None, :], 1)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)

    # Of `total` tiles of keys, the first `whole` need no mask. A table ascends, so only its last block can be partial.
    padding = 0
    if Lut is not None:
        Lut += block_index * tl.cdiv(kv_len, BLOCK_K)
        count = tl.load(Counts + block_index)
        whole, total = count * (BLOCK_K // TILE_K), count * (BLOCK_K // TILE_K)
        if ZERO_SHIFT and tail.slope is not None:
            # The last block is always kept, and its padding is zeros. Each such key adds 1 to a row's sum, which is
            # cheaper to take off than to mask. Centred keys give a sum of about their number or more.
            padding = tl.cdiv(kv_len, BLOCK_K) * BLOCK_K - kv_len if kv.Bias is None else 0
        elif tl.load(Lut + count - 1, count > 0, other=-1) == kv_len // BLOCK_K:
            whole -= BLOCK_K // TILE_K
    elif CAUSAL:
        whole = tl.minimum(kv_len, tile * TILE_Q) // TILE_K
        total = tl.cdiv(tl.minimum(kv_len, (tile + 1) * TILE_Q), TILE_K)
    else:
        whole, total = kv_len // TILE_K, tl.cdiv(kv_len, TILE_K)

    state = empty_state(TILE_Q, WIDTH)
    if ZERO_SHIFT:
        state = Softmax(state.acc, state.row_sum, tl.zeros([TILE_Q], tl.float32))
    if whole > 0:  # a loop that might not run makes ptxas serialise Hopper's asynchronous products
        if PV != "running maximum" and not ZERO_SHIFT:
            state = with_first_shift(state, q, q_scale, kv, at, Lut, 0, BLOCK_K, TILE_K, FP8_SUMS)
        state = whole_tiles(state, q, q_scale, kv, at, Lut, 0, whole, BLOCK_K, TILE_K, PV, FP8_SUMS, STAGES=None)
    state = Softmax(state.acc, tl.maximum(state.row_sum - padding, 0.0, tl.PropagateNan.ALL), state.row_max)
    before_extra = log_sum(state)
    if ExtraK is not None:
        extra = KVSource(
            ExtraK, ExtraV, extra_kv.k_strides, extra_kv.v_strides, extra_kv.KScale, None, extra_kv.VScale,
            extra_kv.Bias, extra_kv.bias_strides,
        )  # fmt: skip
        extra_at = kv_offsets(extra.bias_strides, extra_heads, extra_len, batch_head, q_block, heads, kv_heads, BLOCK_K)
        if Lut is not None:  # a block that skips nothing has no tail
            extra_len = tl.where(count < tl.cdiv(kv_len, BLOCK_K), tl.cdiv(skippable, TILE_K) * TILE_K, 0)
        extra_whole = extra_len // TILE_K
        if extra_whole > 0:
            if PV != "running maximum" and Lut is None:
                if whole == 0:
                    state = with_first_shift(state, q, q_scale, extra, extra_at, None, 0, BLOCK_K, TILE_K, FP8_SUMS)
            state = whole_tiles(
                state, q, q_scale, extra, extra_at, None, 0, extra_whole, BLOCK_K, TILE_K, PV, FP8_SUMS, EXTRA_STAGES
            )

    # On overflow, empty the state and redo every tile with a running maximum.
    ok = no_overflow(state, least=padding * 0.01 + VANISHED)
    state = kept_if(ok, state)
    if ExtraK is not None:
        first, stop = tl.where(ok, extra_whole, 0), tl.cdiv(extra_len, TILE_K)
        state = any_tiles(state, q, q_scale, extra, extra_at, None, first, stop, BLOCK_K, TILE_K, FP8_SUMS)
    before_extra, after_extra = tl.where(ok, before_extra, float("-inf")), log_sum(state)
    first = tl.where(ok, whole, 0)
    state = any_tiles(state, q, q_scale, kv, at, Lut, first, total, BLOCK_K, TILE_K, FP8_SUMS, rows if CAUSAL else None)

    out, lse = state.acc if RowSum is not None else normalized(state), log_sum(state)  # [TILE_Q, WIDTH], [TILE_Q]
    tokens = tokens_at(QOrder, batch_head, rows, slots)
    if VScale is not None:
        out *= load_channels(VScale, kv_index, HEAD_DIM, WIDTH)[None, :]
    if VMean is not None:
        out += load_channels(VMean, kv_index, HEAD_DIM, WIDTH)[None, :] * (state.row_sum != 0).to(tl.float32)[:, None]
    if tail.slope is None:
        out = _in_range(out, OUT_MAX)
    elif extra_len > 0:
        share = tl.where(state.row_sum > 0, tl.exp2(after_extra - lse) - tl.exp2(before_extra - lse), 0.0)
        out += share[:, None] * load_channels(tail.offset, block_index, HEAD_DIM, WIDTH)[None, :]
        out, nan_rows = add_first_order(
            out, share * tl.load(tail.gain + batch_head), queries, batch_head, heads, tokens, given_scale,
            tail.q_mean + block_index * HEAD_DIM, tail.slope, HEAD_DIM,
        )  # fmt: skip
        v_amax = tl.load(tail.v_amax + kv_index)
        out = tl.maximum(tl.where(out < v_amax, out, v_amax), -v_amax) + nan_rows[:, None]
    else:
        out = _in_range(out, OUT_MAX)

    channels = tl.arange(0, WIDTH)[None, :]
    in_bounds, places = tokens >= 0, batch_head.to(tl.int64) * q_len + tokens
    pointers = Out + tokens.to(tl.int64)[:, None] * out_strides[2] + channels
    tl.store(pointers, out.to(Out.dtype.element_ty), in_bounds[:, None] & (channels < HEAD_DIM))
    if Lse is not None:
        tl.store(Lse + places, (lse + lse_offset) * LN_2, in_bounds)
    if RowSum is not None:
        tl.store(RowSum + places, tl.where(state.row_sum == 0, 1.0, state.row_sum), in_bounds)


@triton.jit
def _in_range(out, OUT_MAX: tl.constexpr):
    """Rounding p can carry an output near its type's maximum just past it. A true infinity stays one."""
    return tl.where(is_finite(out), tl.clamp(out, -OUT_MAX, OUT_MAX), out)


@triton.jit
def _place(LaunchOrder, dense_blocks, slots, BLOCK_Q: tl.constexpr, TILE_Q: tl.constexpr, CAUSAL: tl.constexpr):
    """This program's head and tile. The longest go first. Then a head's run together, so its keys stay in L2."""
    if LaunchOrder is None:
        tiles = tl.cdiv(slots, TILE_Q)
        batch_head, tile = tl.program_id(0) // tiles, tl.program_id(0) % tiles
        if CAUSAL:
            tile = tiles - 1 - tile
    else:
        PARTS: tl.constexpr = BLOCK_Q // TILE_Q
        blocks, job = tl.cdiv(slots, BLOCK_Q), tl.program_id(0) // PARTS
        dense_jobs = tl.num_programs(0) // PARTS // blocks * dense_blocks
        is_dense = job < dense_jobs
        job, per_head = (
            tl.where(is_dense, job, job - dense_jobs),
            tl.where(is_dense, dense_blocks, blocks - dense_blocks),
        )
        batch_head, place = job // per_head, job % per_head + tl.where(is_dense, 0, dense_blocks)
        tile = tl.load(LaunchOrder + place) * PARTS + tl.program_id(0) % PARTS
    return batch_head, tile
