"""The main loop: one program attends one tile of queries, in every mode, dense or by a lookup table."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..spec.constants import CORRECTION_GROUP
from ..spec.kernel_config import Rung
from ..spec.operands import Operands, Walked, blocks_in
from .addressing import head_start, load_channels, load_rows, strides_of
from .kv import column_bias, is_transposed, load_tile, place_in, score_tile, source_arguments, tile_logits
from .launch import launch_on_ladder
from .softmax import UNSET, add_tile, add_tile_at_reference, empty_state, finish, is_sound

LN_2, GROUP = tl.constexpr(0.6931471805599453), tl.constexpr(CORRECTION_GROUP)


def attend(operands: Operands, out: Tensor, return_lse: bool) -> Walked:
    batch, heads, q_len, head_dim = out.shape
    q, keys, lookup, block_q = operands.q, operands.keys, operands.lookup, operands.block_size[0]
    lse, row_sum = (
        out.new_empty(batch, heads, q_len, dtype=torch.float32) if wanted else None
        for wanted in (return_lse, not operands.normalize)
    )
    fixed_reference = operands.normalize and keys.v.values.dtype in (torch.bfloat16, torch.float32)
    # Zero saves a first tile and a subtraction. It makes a dense walk slower on the GeForce proxy.
    zero_reference = fixed_reference and operands.centred and lookup is not None

    def arguments(rung: Rung, tma: bool) -> tuple[int, tuple]:
        rows = q_len if operands.turns is None else blocks_in(q_len, block_q) * block_q
        return batch * heads * blocks_in(rows, rung.tile_q), (
            q.values, strides_of(q.values), q.scale, operands.scale,
            *source_arguments(keys, rung.tile_k, tma), *source_arguments(operands.extra, rung.tile_k, tma),
            *(lookup or (None, None)), operands.turns, lookup.blocks.shape[3] if lookup else 0,
            operands.v_scale, operands.correction, operands.q_order, out, strides_of(out), lse, row_sum,
            heads, keys.k.values.shape[1], q_len,
            head_dim, q.values.shape[3], *operands.block_size, rung.tile_q, rung.tile_k,
            operands.causal, is_transposed(keys.v), fixed_reference, zero_reference, torch.finfo(out.dtype).max,
            _stages_without_table(rung) if lookup else rung.stages,
        )  # fmt: skip

    return Walked(lse, row_sum, launch_on_ladder(_attend, operands, arguments, "attend"))


def _stages_without_table(rung: Rung) -> int:
    """With no table to fetch, fewer stages fill the same buffers. On Hopper's wide tiles, a third is slower."""
    return min(rung.stages // 2 + 1, 2 if rung.tile_k >= 64 else 3)


@triton.jit(
    do_not_specialize=["bias_heads", "kv_len", "extra_heads", "extra_len", "lut_width", "heads", "kv_heads", "q_len"],
    do_not_specialize_on_alignment=["QOrder"],
)
def _attend(
    Q, q_strides, QScale, scale,
    K, V, k_strides, v_strides, KScale, Bias, bias_strides, bias_heads, kv_len,
    K2, V2, k2_strides, v2_strides, KScale2, Bias2, bias2_strides, extra_heads, extra_len,
    Lut, Counts, Turns, lut_width,
    VScale, Correction, QOrder, Out, out_strides, Lse, RowSum,
    heads, kv_heads, q_len,
    HEAD_DIM: tl.constexpr, WIDTH: tl.constexpr, BLOCK_Q: tl.constexpr, BLOCK_K: tl.constexpr,
    TILE_Q: tl.constexpr, TILE_K: tl.constexpr,
    CAUSAL: tl.constexpr, FP8_PV: tl.constexpr, FIXED_REFERENCE: tl.constexpr, ZERO_REFERENCE: tl.constexpr,
    LARGEST: tl.constexpr, EXTRA_STAGES: tl.constexpr,
):  # fmt: skip
    # A head's programs run together, so its keys stay in L2. Under CAUSAL, or with Turns, the longest go first.
    job, tiles = tl.program_id(0), tl.cdiv(q_len, TILE_Q)
    if Turns is not None:
        PARTS: tl.constexpr = BLOCK_Q // TILE_Q
        job, tiles = tl.load(Turns + job // PARTS).to(tl.int32) * PARTS + job % PARTS, tl.cdiv(q_len, BLOCK_Q) * PARTS
    pair, tile = job // tiles, job % tiles
    if CAUSAL:
        tile = tiles - 1 - tile
    batch, head = pair // heads, pair % heads
    q_block, q_blocks = tile * TILE_Q // BLOCK_Q, tl.cdiv(q_len, BLOCK_Q)
    block_index = pair.to(tl.int64) * q_blocks + q_block
    rows = tile * TILE_Q + tl.arange(0, TILE_Q)

    q = load_rows(head_start(Q, q_strides, batch, head), q_strides, rows, rows < q_len, WIDTH, WIDTH)
    q_factor = tl.full([TILE_Q], scale, tl.float32)
    if QScale is not None:
        q_factor *= tl.load(QScale + pair.to(tl.int64) * q_blocks * BLOCK_Q + rows)
    place = place_in(bias_strides, bias_heads, kv_len, pair, 0, heads, kv_heads, BLOCK_K)
    source = K, V, k_strides, v_strides, KScale, Bias, place

    # Tiles before `inner` need no mask. A table ascends, so only its last block can reach past the keys' end.
    if Lut is not None:
        Lut += block_index * lut_width
        count = tl.load(Counts + block_index)
        ragged = tl.load(Lut + count - 1, count > 0, other=-1) == kv_len // BLOCK_K
        inner, total = (count - ragged.to(tl.int32)) * (BLOCK_K // TILE_K), count * (BLOCK_K // TILE_K)
    elif CAUSAL:
        inner = tl.minimum(kv_len, tile * TILE_Q) // TILE_K
        total = tl.cdiv(tl.minimum(kv_len, (tile + 1) * TILE_Q), TILE_K)
    else:
        inner, total = kv_len // TILE_K, tl.cdiv(kv_len, TILE_K)

    state = empty_state(TILE_Q, WIDTH)
    if ZERO_REFERENCE:
        state = state[0], state[1], tl.zeros([TILE_Q], tl.float32)
    if inner > 0:  # a loop that might not run makes ptxas serialise Hopper's asynchronous products
        if FIXED_REFERENCE and not ZERO_REFERENCE:
            state = state[0], state[1], _first_reference(q, q_factor, source, Lut, BLOCK_K, TILE_K)
        state = _walk_quickly(state, q, q_factor, source, Lut, inner, BLOCK_K, TILE_K, FP8_PV, FIXED_REFERENCE, None)
    if K2 is not None:
        place = place_in(bias2_strides, extra_heads, extra_len, pair, q_block, heads, kv_heads, BLOCK_K)
        extra = K2, V2, k2_strides, v2_strides, KScale2, Bias2, place
        whole = extra_len // TILE_K
        if whole > 0:
            if FIXED_REFERENCE and Lut is None:
                if inner == 0:
                    state = state[0], state[1], _first_reference(q, q_factor, extra, None, BLOCK_K, TILE_K)
            state = _walk_quickly(
                state, q, q_factor, extra, None, whole, BLOCK_K, TILE_K, FP8_PV, FIXED_REFERENCE, EXTRA_STAGES
            )

    sound = is_sound(state)  # if not, begin again with care
    state = tl.where(sound, state[0], 0.0), tl.where(sound, state[1], 0.0), tl.where(sound, state[2], UNSET)
    first = tl.where(sound, inner, 0)
    state = _walk_with_care(state, q, q_factor, source, Lut, first, total, rows, BLOCK_K, TILE_K, FP8_PV, CAUSAL)
    if K2 is not None:
        first, total = tl.where(sound, whole, 0), tl.cdiv(extra_len, TILE_K)
        state = _walk_with_care(state, q, q_factor, extra, None, first, total, rows, BLOCK_K, TILE_K, FP8_PV, False)

    out, lse = finish(state)
    if RowSum is not None:
        out = state[0]
        tl.store(RowSum + pair.to(tl.int64) * q_len + rows, tl.where(state[1] == 0, 1.0, state[1]), rows < q_len)
    if VScale is not None:
        out *= load_channels(VScale, pair // (heads // kv_heads), HEAD_DIM, WIDTH)[None, :]
    if Correction is not None:
        correction = load_channels(Correction, pair * tl.cdiv(q_blocks, GROUP) + q_block // GROUP, HEAD_DIM, WIDTH)
        out += tl.where(count < tl.cdiv(kv_len, BLOCK_K), correction, 0.0)[None, :]
    real = rows < q_len
    if QOrder is not None:
        rows = tl.load(QOrder + pair.to(tl.int64) * q_len + rows, real, other=0)
    # Rounded weights can carry the largest values of a type just past it.
    out = tl.clamp(out, -LARGEST, LARGEST, tl.PropagateNan.ALL).to(Out.dtype.element_ty)
    channels = tl.arange(0, WIDTH)[None, :]
    places = head_start(Out, out_strides, batch, head) + rows.to(tl.int64)[:, None] * out_strides[2] + channels
    tl.store(places, out, real[:, None] & (channels < HEAD_DIM))
    if Lse is not None:
        tl.store(Lse + pair.to(tl.int64) * q_len + rows, lse * LN_2, real)


@triton.jit
def _tile_start(Lut, entry, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr):
    PARTS: tl.constexpr = BLOCK_K // TILE_K
    start = entry * TILE_K
    if Lut is not None:
        start = tl.load(Lut + entry // PARTS) * BLOCK_K + entry % PARTS * TILE_K
    return start


@triton.jit
def _first_reference(q, q_factor, source, Lut, BLOCK_K: tl.constexpr, TILE_K: tl.constexpr):
    """The first tile's maximum, as a reference for the whole row.

    It is never above the row's, so no weight that matters vanishes, and a sum overflows only where a later logit is
    some 80 nats higher.
    """
    reference = tile_logits(q, q_factor, source, _tile_start(Lut, 0, BLOCK_K, TILE_K), BLOCK_K, TILE_K, False)[1]
    return tl.where(reference == float("-inf"), 0.0, reference)  # a guess, where padding hides that tile


@triton.jit
def _walk_quickly(
    state, q, q_factor, source, Lut, stop,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, FIXED_REFERENCE: tl.constexpr,
    STAGES: tl.constexpr,
):  # fmt: skip
    """Whole tiles, with no mask. The caller checks the result with `is_sound`."""
    for entry in tl.range(0, stop, num_stages=STAGES):
        start = _tile_start(Lut, entry, BLOCK_K, TILE_K)
        logits, tile_max = tile_logits(q, q_factor, source, start, BLOCK_K, TILE_K, False)
        v = load_tile(source[1], source[3], source, start, TILE_K, q.shape[1], FP8_PV, False)
        if FIXED_REFERENCE:
            state = add_tile_at_reference(state, logits, v)
        else:
            state = add_tile(state, logits, tile_max, v, FP8_PV)
    return state


@triton.jit
def _walk_with_care(
    state, q, q_factor, source, Lut, first, stop, rows,
    BLOCK_K: tl.constexpr, TILE_K: tl.constexpr, FP8_PV: tl.constexpr, CAUSAL: tl.constexpr,
):  # fmt: skip
    """Any tiles, with masks and a running maximum. Few come this way, so it leaves the registers to the quick walk."""
    for entry in tl.range(first, stop, num_stages=1):
        start = _tile_start(Lut, entry, BLOCK_K, TILE_K)
        columns = start + tl.arange(0, TILE_K)
        products, factor = score_tile(q, q_factor, source, start, BLOCK_K, TILE_K, True)
        logits = products * factor[:, None]
        if source[5] is not None:
            logits += column_bias(source, start, TILE_K)[None, :]
        visible = (columns < source[6][2])[None, :]
        if CAUSAL:
            visible &= columns[None, :] <= rows[:, None]
        logits = tl.where(visible, logits, float("-inf"))
        v = load_tile(source[1], source[3], source, start, TILE_K, q.shape[1], FP8_PV, True)
        state = add_tile(state, logits, tl.max(logits, 1), v, FP8_PV)
    return state
