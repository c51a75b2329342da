"""The main loop: FlashAttention's forward pass, for every precision, over all key blocks or over a lookup table.

One program attends one tile of queries. `_inner_unmasked` takes the whole tiles of keys and does nearly all the work;
`_inner_masked` takes the last, partial ones and the causal diagonal. Where v's type has float32's range, the first
loop subtracts a fixed shift in place of a running maximum. If that overflows, the second loop redoes every tile.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import CORRECTION_GROUP
from ..spec.kernel_config import KernelConfig
from ..spec.operands import AttendAux, Operands, cdiv
from .addressing import head_start, load_channels, load_rows, strides_of
from .kv import KVSource, column_bias, is_transposed, kv_arguments, kv_offsets, load_tile, score_tile, tile_logits
from .launch import Launch, launch_on_ladder
from .softmax import UNSET, Softmax, add_tile, add_tile_with_fixed_shift, empty_state, finish, no_overflow

LN_2, GROUP = tl.constexpr(0.6931471805599453), tl.constexpr(CORRECTION_GROUP)


def attend(operands: Operands, out: Tensor, return_lse: bool) -> AttendAux:
    batch, heads, q_len, head_dim = out.shape
    q, keys, lookup, (block_q, block_k) = operands.q, operands.keys, operands.lookup, operands.block_size
    lse, row_sum = (
        out.new_empty(batch, heads, q_len, dtype=torch.float32) if wanted else None
        for wanted in (return_lse, not operands.normalize)
    )
    fixed_shift = operands.normalize and keys.v.values.dtype in (torch.bfloat16, torch.float32)
    # A shift of zero saves scoring the first tile twice, and a subtraction. It slows dense calls on the GeForce proxy.
    zero_shift = fixed_shift and operands.centred and lookup is not None
    rows = q_len if operands.tile_order is None else cdiv(q_len, block_q) * block_q

    def arguments(config: KernelConfig, tma: bool) -> Launch:
        return Launch.of(
            batch * heads * cdiv(rows, config.tile_q),
            q.values, strides_of(q.values), q.scale, operands.scale,
            *kv_arguments(keys, config.tile_k, tma), *kv_arguments(operands.extra_kv, config.tile_k, tma),
            *(lookup or (None, None)), operands.tile_order, lookup.blocks.shape[3] if lookup else 0,
            operands.v_scale, operands.correction, operands.q_order, out, strides_of(out), lse, row_sum,
            heads, keys.k.values.shape[1], q_len,
            HEAD_DIM=head_dim, WIDTH=q.values.shape[3], BLOCK_Q=block_q, BLOCK_K=block_k,
            TILE_Q=config.tile_q, TILE_K=config.tile_k, CAUSAL=operands.causal, FP8_PV=is_transposed(keys.v),
            FIXED_SHIFT=fixed_shift, ZERO_SHIFT=zero_shift, OUT_MAX=torch.finfo(out.dtype).max,
            EXTRA_STAGES=_stages_without_table(config) if lookup else config.stages,
        )  # fmt: skip

    return AttendAux(lse, row_sum, launch_on_ladder(_attend, operands, arguments, "attend"))


def _stages_without_table(config: KernelConfig) -> int:
    """With no table to fetch, fewer stages fill the same buffers. With Hopper's wide tiles, three stages are slower."""
    return min(config.stages // 2 + 1, 2 if config.tile_k >= 64 else 3)


@triton.jit(
    do_not_specialize=["bias_heads", "kv_len", "extra_heads", "extra_len", "lut_width", "heads", "kv_heads", "q_len"],
    do_not_specialize_on_alignment=["QOrder"],
)
def _attend(
    Q, q_strides, QScale, scale,
    K, V, kv, bias_heads, kv_len, ExtraK, ExtraV, extra_kv, extra_heads, extra_len,
    Lut, Counts, TileOrder, lut_width,
    VScale, Correction, QOrder, Out, out_strides, Lse, RowSum,
    heads, kv_heads, q_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr, CAUSAL: tl.constexpr, FP8_PV: tl.constexpr,
    FIXED_SHIFT: tl.constexpr, ZERO_SHIFT: tl.constexpr, OUT_MAX: tl.constexpr,
    EXTRA_STAGES: tl.constexpr,
):  # fmt: skip
    kv = KVSource(K, V, kv[2], kv[3], kv[4], kv[5], kv[6], kv[7])
    if ExtraK is not None:
        extra_kv = KVSource(
            ExtraK, ExtraV, extra_kv[2], extra_kv[3], extra_kv[4], extra_kv[5], extra_kv[6], extra_kv[7]
        )
    # A head's programs run together, so its keys stay in L2. With CAUSAL or TileOrder, the longest start first.
    job, tiles = tl.program_id(0), tl.cdiv(q_len, TILE_Q)
    if TileOrder is not None:
        PARTS: tl.constexpr = BLOCK_Q // TILE_Q
        job = tl.load(TileOrder + job // PARTS).to(tl.int32) * PARTS + job % PARTS
        tiles = tl.cdiv(q_len, BLOCK_Q) * PARTS
    batch_head, tile = job // tiles, job % tiles
    if CAUSAL:
        tile = tiles - 1 - tile
    batch, head = batch_head // heads, batch_head % heads
    q_block, q_blocks = tile * TILE_Q // BLOCK_Q, tl.cdiv(q_len, BLOCK_Q)
    block_index = batch_head.to(tl.int64) * q_blocks + q_block
    rows = tile * TILE_Q + tl.arange(0, TILE_Q)  # [TILE_Q]

    q = load_rows(head_start(Q, q_strides, batch, head), q_strides, rows, rows < q_len, WIDTH, WIDTH)  # [TILE_Q, WIDTH]
    q_scale = tl.full([TILE_Q], scale, tl.float32)
    if QScale is not None:
        q_scale *= tl.load(QScale + batch_head.to(tl.int64) * q_blocks * BLOCK_Q + rows)
    at = kv_offsets(kv.bias_strides, bias_heads, kv_len, batch_head, 0, heads, kv_heads, BLOCK_K)

    # Of `total` tiles of keys, the first `whole` need no mask. A table ascends, so only its last block can be partial.
    if Lut is not None:
        Lut += block_index * lut_width
        count = tl.load(Counts + block_index)
        partial = tl.load(Lut + count - 1, count > 0, other=-1) == kv_len // BLOCK_K
        whole, total = (count - partial.to(tl.int32)) * (BLOCK_K // TILE_K), count * (BLOCK_K // TILE_K)
    elif CAUSAL:
        whole = tl.minimum(kv_len, tile * TILE_Q) // TILE_K
        total = tl.cdiv(tl.minimum(kv_len, (tile + 1) * TILE_Q), TILE_K)
    else:
        whole, total = kv_len // TILE_K, tl.cdiv(kv_len, TILE_K)

    state = empty_state(TILE_Q, WIDTH)
    if ZERO_SHIFT:
        state = Softmax(state.acc, state.row_sum, tl.zeros([TILE_Q], tl.float32))
    if whole > 0:  # a loop that might not run makes ptxas serialise Hopper's asynchronous products
        if FIXED_SHIFT and not ZERO_SHIFT:
            state = _with_first_shift(state, q, q_scale, kv, at, Lut, BLOCK_K, TILE_K)
        state = _inner_unmasked(
            state, q, q_scale, kv, at, Lut, whole, BLOCK_K, TILE_K, FP8_PV, FIXED_SHIFT, STAGES=None
        )
    if ExtraK is not None:
        extra_at = kv_offsets(
            extra_kv.bias_strides, extra_heads, extra_len, batch_head, q_block, heads, kv_heads, BLOCK_K
        )
        extra_whole = extra_len // TILE_K
        if extra_whole > 0:
            if FIXED_SHIFT and Lut is None:
                if whole == 0:
                    state = _with_first_shift(state, q, q_scale, extra_kv, extra_at, None, BLOCK_K, TILE_K)
            state = _inner_unmasked(
                state, q, q_scale, extra_kv, extra_at, None, extra_whole, BLOCK_K, TILE_K, FP8_PV, FIXED_SHIFT,
                STAGES=EXTRA_STAGES,
            )  # fmt: skip

    # On overflow, empty the state and redo every tile with a running maximum.
    ok = no_overflow(state)
    state = Softmax(tl.where(ok, state.acc, 0.0), tl.where(ok, state.row_sum, 0.0), tl.where(ok, state.row_max, UNSET))
    first = tl.where(ok, whole, 0)
    state = _inner_masked(state, q, q_scale, kv, at, Lut, first, total, rows, BLOCK_K, TILE_K, FP8_PV, CAUSAL)
    if ExtraK is not None:
        first, total = tl.where(ok, extra_whole, 0), tl.cdiv(extra_len, TILE_K)
        state = _inner_masked(
            state, q, q_scale, extra_kv, extra_at, None, first, total, rows, BLOCK_K, TILE_K, FP8_PV, CAUSAL=False
        )

    out, lse = finish(state)  # [TILE_Q, WIDTH], [TILE_Q]
    if RowSum is not None:
        out = state.acc
        RowSum += batch_head.to(tl.int64) * q_len
        tl.store(RowSum + rows, tl.where(state.row_sum == 0, 1.0, state.row_sum), rows < q_len)
    if VScale is not None:
        out *= load_channels(VScale, batch_head // (heads // kv_heads), HEAD_DIM, WIDTH)[None, :]
    if Correction is not None:
        group = batch_head * tl.cdiv(q_blocks, GROUP) + q_block // GROUP
        correction = load_channels(Correction, group, HEAD_DIM, WIDTH)  # [WIDTH]
        out += tl.where(count < tl.cdiv(kv_len, BLOCK_K), correction, 0.0)[None, :]
    in_bounds = rows < q_len
    if QOrder is not None:
        rows = tl.load(QOrder + batch_head.to(tl.int64) * q_len + rows, in_bounds, other=0)
    # Rounding p can carry an output near its type's maximum just past it.
    out = tl.clamp(out, -OUT_MAX, OUT_MAX, tl.PropagateNan.ALL).to(Out.dtype.element_ty)
    channels = tl.arange(0, WIDTH)[None, :]
    pointers = head_start(Out, out_strides, batch, head) + rows.to(tl.int64)[:, None] * out_strides[2] + channels
    tl.store(pointers, out, in_bounds[:, None] & (channels < HEAD_DIM))
    if Lse is not None:
        tl.store(Lse + batch_head.to(tl.int64) * q_len + rows, lse * LN_2, in_bounds)


@triton.jit
def _inner_unmasked(
    state, q, q_scale, kv, at, Lut, stop,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, FIXED_SHIFT: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The hot loop, over whole tiles. The caller checks its result with `no_overflow`."""
    for index in tl.range(0, stop, num_stages=STAGES):
        start = _tile_start(Lut, index, BLOCK_K, TILE_K)
        logits, tile_max = tile_logits(q, q_scale, kv, at, start, BLOCK_K, TILE_K, MASKED=False)  # [TILE_Q, TILE_K]
        v = load_tile(kv.V, kv.v_strides, at, start, TILE_K, WIDTH=q.shape[1], TRANSPOSED=FP8_PV, MASKED=False)
        if FIXED_SHIFT:
            state = add_tile_with_fixed_shift(state, logits, v)
        else:
            state = add_tile(state, logits, tile_max, v, FP8_PV)
    return state


@triton.jit
def _inner_masked(
    state, q, q_scale, kv, at, Lut, first, stop, rows,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """The general loop, with masks and a running maximum. It has one stage, to leave registers to the hot loop."""
    for index in tl.range(first, stop, num_stages=1):
        start = _tile_start(Lut, index, BLOCK_K, TILE_K)
        columns = start + tl.arange(0, TILE_K)  # [TILE_K]
        qk, scale = score_tile(q, q_scale, kv, at, start, BLOCK_K, TILE_K, MASKED=True)
        logits = qk * scale[:, None]  # [TILE_Q, TILE_K]
        if kv.Bias is not None:
            logits += column_bias(kv, at, start, TILE_K)[None, :]
        visible = (columns < at.length)[None, :]
        if CAUSAL:
            visible &= columns[None, :] <= rows[:, None]
        logits = tl.where(visible, logits, float("-inf"))
        v = load_tile(kv.V, kv.v_strides, at, start, TILE_K, WIDTH=q.shape[1], TRANSPOSED=FP8_PV, MASKED=True)
        state = add_tile(state, logits, tl.max(logits, 1), v, FP8_PV)
    return state


@triton.jit
def _tile_start(Lut, index, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr):
    """The first token of the loop's `index`-th tile of keys."""
    PARTS: tl.constexpr = BLOCK_K // TILE_K
    start = index * TILE_K
    if Lut is not None:
        start = tl.load(Lut + index // PARTS) * BLOCK_K + index % PARTS * TILE_K
    return start


@triton.jit
def _with_first_shift(state, q, q_scale, kv, at, Lut, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr):
    """Takes the first tile's maximum as the fixed shift of the whole row, or zero if padding hides that tile.

    It is never above the row's maximum, so no p that matters underflows, and a sum overflows only where a later logit
    is some 80 nats higher.
    """
    _, shift = tile_logits(q, q_scale, kv, at, _tile_start(Lut, 0, BLOCK_K, TILE_K), BLOCK_K, TILE_K, MASKED=False)
    return Softmax(state.acc, state.row_sum, tl.where(shift == float("-inf"), 0.0, shift))
