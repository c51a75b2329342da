"""The main loop: FlashAttention's forward pass, for every precision, over all keys, chosen blocks or chosen keys.

One program attends one tile of queries. `key_loops` has the loops themselves.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..device.ladder import hardware_of
from ..device.support import triton_is_before
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Operands, Outputs, cdiv
from .addressing import head_start, is_finite, load_channels, scratch, strides_of
from .form import form_of
from .key_lists import WINDOW, list_keys, start_listing
from .key_loops import any_tiles, pv_loop, sums_rounded_weights, whole_tiles, with_first_shift
from .kv import KVHead, KVSource, kv_arguments, kv_head
from .launch import Launch, launch_on_ladder
from .products import held_in_registers
from .queries import as_operand, load_queries, q_source, through_memory, tokens_at
from .softmax import Softmax, empty_state, folded, kept_if, log_sum, no_overflow, normalized, sums_from_zero
from .sparse.tail import note_tail_share, tail_correction, tail_source

LN_2 = tl.constexpr(0.6931471805599453)


class Choice(NamedTuple):
    """Which keys each query block attends: parts of `Tables`, `Guard`, `Lookup` and `Marks`. All None if dense."""

    LaunchOrder: Any
    AllKeys: Any
    GuardCount: Any
    NextRound: Any
    Lookup: Any
    Counts: Any
    Marks: Any
    Workspace: Any


class Destination(NamedTuple):
    """`Outputs`, and what must be undone of packing."""

    Out: Any
    strides: Any
    Lse: Any
    RowSum: Any
    Dense: Any
    DenseLse: Any
    KMean: Any
    VMean: Any
    VScale: Any
    VAmax: Any
    StagedScale: Any  # see `through_memory`


class Job(NamedTuple):
    """What one program does."""

    batch_head: Any
    tile: Any  # of the head's slots
    is_split: Any  # it is of a dense block, whose keys are split between programs
    part: Any
    parts: Any
    index: Any  # counting through the heads: its first row in `Outputs.dense` if it is split, else its sparse block


def attend(operands: Operands, outputs: Outputs, this_round: int = 0) -> KernelConfig:
    (batch, heads, q_len, head_dim), out = operands.q.values.shape, outputs.out
    tables, lookup, marks, tail = operands.tables, operands.lookup, operands.marks, operands.tail
    slots, block_q = operands.q.slots if tables is None else tables.slots, operands.block_size[0]
    parts, dense_slots = (1, 0) if outputs.dense is None else outputs.dense.shape[2:4]
    dense_blocks = dense_slots // block_q
    pv, warpgroups = pv_loop(operands, outputs), hardware_of(operands.q.values.device).warpgroups
    is_staged = warpgroups and operands.keys.k.values.itemsize == 1 and operands.q.scale is None and head_dim >= 16
    options = {
        "PV": pv,
        "SUM_ROUNDED": out is None or (marks is not None and sums_rounded_weights(operands)),
        "CAUSAL": operands.causal,
        # A shift of zero saves scoring the first tile twice. It slows a dense 16-bit P.V on Hopper's GeForce path.
        "ZERO_SHIFT": operands.k_mean is not None and (lookup is not None or pv == "int8"),
        "SPLITS": outputs.dense is not None,
        "OUT_MAX": None if out is None else torch.finfo(out.dtype).max,
    }
    choice = Choice(
        tables and tables.launch_order, lookup and tables and tables.all_keys, *(operands.guard or (None, None)),
        lookup and lookup.blocks, (lookup or marks) and (lookup or marks).counts,
        marks and marks.kept, marks and marks.workspace,
    )  # fmt: skip
    destination = Destination(
        out, None if out is None else strides_of(out), *outputs[1:], None if outputs.lse is None else operands.k_mean,
        operands.v_mean, operands.v_scale, tail and operands.v_amax,
        scratch(out, batch, heads, slots) if is_staged else None,
    )  # fmt: skip
    extra = tail.pooled._replace(bias=marks.tail_bias) if tail else operands.prefix

    def arguments(config: KernelConfig, tma: bool) -> Launch:
        # With no table to fetch, fewer stages fill the same buffers. With wide tiles a third is slower, or too big.
        stages = min(config.stages // 2 + 1, 2 if config.tile_k >= 64 else 3) if marks else config.stages
        is_capped = config.registers and not warpgroups and operands.keys.k.values.itemsize == 1
        in_registers = is_capped or (pv == "int8" and not (lookup and triton_is_before(3, 7)))  # there it would spill
        held_in = "shared memory" if is_staged else "registers" if in_registers else None
        by_config = {"EXTRA_STAGES": stages, "Q_HELD_IN": held_in}
        return Launch.of(
            batch * heads * cdiv(slots + (parts - 1) * dense_blocks * block_q, config.tile_q), q_source(operands.q),
            *kv_arguments(operands.keys, config.tile_k, tma), *kv_arguments(extra, config.tile_k, tma),
            choice, tail and tail_source(tail, marks), destination, heads, operands.keys.k.values.shape[1],
            q_len, slots, dense_blocks, parts, tables.candidates if tables else 0, this_round,
            form_of(operands, TILE_Q=config.tile_q, TILE_K=config.tile_k, **options, **by_config),
        )  # fmt: skip

    return launch_on_ladder(_attend, operands, arguments, "attend", variant=(outputs.row_sum is None, parts > 1))


@triton.jit(
    do_not_specialize=[
        "kv_len", "extra_len", "heads", "kv_heads", "q_len", "slots", "dense_blocks", "parts", "candidates",
        "this_round",
    ]
)  # fmt: skip
def _attend(
    queries, K, V, kv, kv_len, ExtraK, ExtraV, extra, extra_len, choice, tail, to,
    heads, kv_heads, q_len, slots, dense_blocks, parts, candidates, this_round, form,
):  # fmt: skip
    """For each query, with s = q.k * scale + bias in log2 units, over its block's keys and the extra ones:

        p = 2 ** s / sum(2 ** s),    out = sum(p * v) + share * (offset + (q - its block's mean) @ slope)

    The extra keys are a prefix, or the tail's pooled keys. `share` is the tail's part of sum(p), and is 0 without one.
    """
    job = _job(choice.LaunchOrder, dense_blocks, parts, slots, form)
    batch_head, keeps_all = job.batch_head, job.is_split
    if choice.NextRound is not None:
        if (this_round > 0) & (job.is_split | (tl.load(choice.NextRound + batch_head) != this_round)):
            return
        keeps_all |= tl.load(choice.GuardCount + batch_head) >= candidates
    if K is not None:
        kv = KVSource(K, V, None, None, kv.KScale, kv.VScale, kv.Bias, kv.stride, kv.BIAS_BY_HEAD)
    if ExtraK is not None:
        extra = KVSource(ExtraK, ExtraV, None, None, None, None, None, None, None)
    at = kv_head(kv, kv_len, batch_head, heads, kv_heads)
    given_slots = slots if queries.Order is not None else q_len
    q, q_scale, lse_offset = _load_tile_of_queries(queries, to, job, at.index, heads, q_len, given_slots, form)

    if choice.Marks is not None:
        pooled_at = KVHead(at.batch, at.kv_head, at.index, tl.where(keeps_all, 0, extra_len), job.index * extra.stride)
        listing = start_listing(choice.Marks, choice.Workspace, job, keeps_all, candidates, kv_len - 1, form)
        state, tail_lse = _attend_listed(q, q_scale, kv, at, listing, extra, pooled_at, form, form.PV)
        if form.PV == "fixed shift":
            if not no_overflow(state):
                state, tail_lse = _attend_listed(q, q_scale, kv, at, listing, extra, pooled_at, form, "running maximum")
        out, lse = state.acc.to(tl.float32) if form.PV_SUMS == tl.float16 else normalized(state), log_sum(state)
        if not keeps_all:
            tl.store(choice.Counts + job.index, listing.count)
            share = tl.where(state.row_sum > 0, tl.exp2(tail_lse - lse), 0.0)
            note_tail_share(tail, share, job, form)
            out = tail_correction(out, share, q, q_scale, tail, at.index, job.index, extra_len, form)
    else:
        # Triton 3.6 cannot compare a tuple that holds None with None.
        prefix_at = None if extra_len is None else kv_head(extra, extra_len, batch_head, heads, kv_heads)
        if choice.Lookup is None:
            state = _attend_blocks(q, q_scale, kv, at, None, None, extra, prefix_at, job, form)
        else:
            key_blocks = tl.cdiv(kv_len, form.BLOCK_K)
            first, stop = job.part * key_blocks // job.parts, (job.part + 1) * key_blocks // job.parts
            Table = choice.Lookup + job.index * key_blocks
            count = tl.load(choice.Counts + job.index, ~keeps_all, other=stop - first)
            if choice.AllKeys is not None:
                Table = tl.where(keeps_all, choice.AllKeys + first, Table)
            state = _attend_blocks(q, q_scale, kv, at, Table, count, None, None, job, form)
        out, lse = state.acc if to.RowSum is not None else normalized(state), log_sum(state)

    if to.VScale is not None:
        out *= load_channels(to.VScale, at.index, form.HEAD_DIM, form.WIDTH)[None, :]
    if to.VMean is not None:
        saw_keys = (state.row_sum != 0).to(tl.float32)
        out += load_channels(to.VMean, at.index, form.HEAD_DIM, form.WIDTH)[None, :] * saw_keys[:, None]
    if to.VAmax is not None:
        v_amax = tl.load(to.VAmax + at.index)
        out = tl.clamp(out, -v_amax, v_amax, tl.PropagateNan.ALL)
    elif to.Out is not None:  # rounding p can carry an output near its type's maximum just past it
        out = tl.where(is_finite(out), tl.clamp(out, -form.OUT_MAX, form.OUT_MAX), out)

    rows, channels = tl.arange(0, form.TILE_Q), tl.arange(0, form.WIDTH)[None, :]
    if to.Dense is not None:
        if job.is_split:
            tl.store(to.Dense + (job.index + rows[:, None]) * form.WIDTH + channels, out)
            tl.store(to.DenseLse + job.index + rows, lse + lse_offset)
            return
    if to.Out is not None:
        tokens = tokens_at(queries.Order, batch_head, job.tile * form.TILE_Q + rows, given_slots)
        Out = head_start(to.Out, to.strides, batch_head // heads, batch_head % heads)
        in_bounds, places = tokens >= 0, batch_head.to(tl.int64) * q_len + tokens
        pointers = Out + tokens.to(tl.int64)[:, None] * to.strides[2] + channels
        tl.store(pointers, out.to(Out.dtype.element_ty), in_bounds[:, None] & (channels < form.HEAD_DIM))
        if to.Lse is not None:
            tl.store(to.Lse + places, (lse + lse_offset) * LN_2, in_bounds)
        if to.RowSum is not None:
            tl.store(to.RowSum + places, tl.where(state.row_sum == 0, 1.0, state.row_sum), in_bounds)


@triton.jit
def _job(LaunchOrder, dense_blocks, parts, slots, form):
    """The longest programs go first. Then a head's run together, so that its keys stay in L2."""
    TILES: tl.constexpr = form.BLOCK_Q // form.TILE_Q
    program, tiles = tl.program_id(0), tl.cdiv(slots, form.TILE_Q)
    split_tiles = dense_blocks * TILES if form.SPLITS else 0
    others, split_jobs = tiles - split_tiles, split_tiles * parts
    all_split_jobs = tl.num_programs(0) // (others + split_jobs) * split_jobs
    is_split = program < all_split_jobs
    job, per_head = tl.where(is_split, program, program - all_split_jobs), tl.where(is_split, split_jobs, others)
    batch_head, part = job // per_head, tl.where(is_split, job % per_head // tl.maximum(split_tiles, 1), 0)
    tile = job % per_head + tl.where(is_split, -part * split_tiles, split_tiles)
    blocks = tl.cdiv(others, TILES)
    index = tl.where(
        is_split, job.to(tl.int64) * form.TILE_Q, batch_head.to(tl.int64) * blocks + job % per_head // TILES
    )
    if LaunchOrder is not None:
        tile = tl.load(LaunchOrder + tile // TILES) * TILES + tile % TILES
    elif form.CAUSAL:
        tile = tiles - 1 - tile
    return Job(batch_head, tile, is_split, part, tl.where(is_split, parts, 1), index)


@triton.jit
def _load_tile_of_queries(queries, to, job, kv_index, heads, q_len, slots, form):
    """q [TILE_Q, WIDTH] in the keys' type, its scale [TILE_Q], and what centring the keys takes off its logits."""
    batch_head, rows = job.batch_head, job.tile * form.TILE_Q + tl.arange(0, form.TILE_Q)
    tokens = tokens_at(queries.Order, batch_head, rows, slots)
    x = load_queries(queries, batch_head, heads, tokens, form.HEAD_DIM, form.WIDTH)
    q, q_scale = as_operand(x, queries, kv_index, form)
    if form.Q_HELD_IN == "shared memory":  # each query passes through the memory that its output will take
        Rows = head_start(to.Out, to.strides, batch_head // heads, batch_head % heads).to(tl.pointer_type(q.dtype))
        STEP: tl.constexpr = to.Out.dtype.element_ty.primitive_bitwidth // 8
        offsets = tokens.to(tl.int64) * to.strides[2] * STEP
        if to.Dense is not None:
            Rows = tl.where(job.is_split, to.Dense.to(tl.pointer_type(q.dtype)), Rows)
            offsets = tl.where(job.is_split, (job.index + tl.arange(0, form.TILE_Q)) * form.WIDTH * 4, offsets)
        Scales = to.StagedScale + batch_head.to(tl.int64) * slots + rows
        q, q_scale = through_memory(q, q_scale, Rows + offsets, Scales, tokens >= 0, STEP * form.HEAD_DIM)
    elif form.Q_HELD_IN == "registers":  # so that a third program fits a GeForce card's shared memory
        q, zeros = held_in_registers(q)
        q_scale += zeros
    if queries.Scale is not None:
        q_scale *= tl.load(queries.Scale + batch_head.to(tl.int64) * q_len + tokens, tokens >= 0, other=0.0)
    lse_offset = 0.0
    if to.KMean is not None:
        k_mean = load_channels(to.KMean, kv_index, form.HEAD_DIM, form.WIDTH)
        lse_offset = queries.logit_scale * tl.sum(x.to(tl.float32) * k_mean[None, :], 1)
    return q, q_scale, lse_offset


@triton.jit
def _attend_blocks(q, q_scale, kv, at, Table, count, prefix, prefix_at, job, form):
    """The softmax's state over `count` blocks of a table or over all keys, and over a prefix if there is one."""
    # Of the tiles from `first` to `total`, those before `whole` need no mask.
    first, tile = 0, job.tile
    if Table is not None:
        TILES: tl.constexpr = form.BLOCK_K // form.TILE_K
        whole, total = count * TILES, count * TILES
        if tl.load(Table + count - 1, count > 0, other=-1) == at.length // form.BLOCK_K:  # a table ascends
            whole -= TILES
    elif form.CAUSAL:
        whole = tl.minimum(at.length, tile * form.TILE_Q) // form.TILE_K
        total = tl.cdiv(tl.minimum(at.length, (tile + 1) * form.TILE_Q), form.TILE_K)
    else:
        whole, total = at.length // form.TILE_K, tl.cdiv(at.length, form.TILE_K)
        if form.SPLITS:
            first, whole = job.part * whole // job.parts, (job.part + 1) * whole // job.parts
            total = tl.where(job.part == job.parts - 1, total, whole)

    state = empty_state(form.TILE_Q, form.WIDTH, tl.float32)
    if form.ZERO_SHIFT:
        state = Softmax(state.acc, state.row_sum, tl.zeros([form.TILE_Q], tl.float32))
    if whole > first:  # a loop that might not run makes ptxas serialise Hopper's asynchronous products
        if form.PV != "running maximum" and not form.ZERO_SHIFT:
            state = with_first_shift(state, q, q_scale, kv, at, Table, first, form)
        state = whole_tiles(state, q, q_scale, kv, at, Table, first, whole, form, form.PV)
    if prefix_at is not None:
        prefix_whole = prefix_at.length // form.TILE_K
        if prefix_whole > 0:
            if form.PV != "running maximum":
                if whole == 0:
                    state = with_first_shift(state, q, q_scale, prefix, prefix_at, None, 0, form)
            state = whole_tiles(
                state, q, q_scale, prefix, prefix_at, None, 0, prefix_whole, form, form.PV, form.EXTRA_STAGES
            )

    # On overflow, empty the state and redo every tile with a running maximum.
    ok = no_overflow(state)
    state = kept_if(ok, state)
    if prefix_at is not None:
        start, stop = tl.where(ok, prefix_whole, 0), tl.cdiv(prefix_at.length, form.TILE_K)
        state = any_tiles(state, q, q_scale, prefix, prefix_at, None, start, stop, form)
    rows = tile * form.TILE_Q + tl.arange(0, form.TILE_Q)
    return any_tiles(
        state, q, q_scale, kv, at, Table, tl.where(ok, whole, first), total, form, rows if form.CAUSAL else None
    )


@triton.jit
def _attend_listed(q, q_scale, kv, at, listing, pooled, pooled_at, form, PV: tl.constexpr):
    """The softmax's state over the tail's pooled keys and then the listed keys, and the tail's own LSE."""
    state = empty_state(form.TILE_Q, form.WIDTH, form.PV_SUMS)
    if PV == "fixed shift":
        state = Softmax(state.acc, state.row_sum, tl.zeros([form.TILE_Q], tl.float32))
    for start in range(0, pooled_at.length, WINDOW):
        first, stop = start // form.TILE_K, tl.minimum(start + WINDOW, pooled_at.length) // form.TILE_K
        tl.assume(stop > first)
        window = sums_from_zero(state)
        window = whole_tiles(window, q, q_scale, pooled, pooled_at, None, first, stop, form, PV, form.EXTRA_STAGES)
        state = folded(state, window)
    tail_lse = log_sum(state)
    SHARE: tl.constexpr = WINDOW // (form.BLOCK_Q // form.TILE_Q)
    for start in range(0, listing.count, SHARE):
        stop = tl.minimum(start + SHARE, listing.count)
        list_keys(listing, start, stop, kv, at)
        tiles = tl.cdiv(stop - start, form.TILE_K)
        tl.assume(tiles > 0)
        state = folded(state, whole_tiles(sums_from_zero(state), q, q_scale, kv, at, listing.List, 0, tiles, form, PV))
    return state, tail_lse
