"""The parts of the tail that do not depend on which keys are skipped, and the correction that the main loop adds."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ...spec.constants import KEY_TILE, LEAST_SHARE, LOG2_E, POOL_GROUP, TINY
from ...spec.operands import ChannelStats, KeyMoments, Keys, Marks, Operands, Packed, QueryMoments, Tail, padded_width
from ..addressing import finite, head_start, load_channels, load_rows, scratch
from ..form import form_of
from ..kv import key_bias, key_scales, kv_head, kv_source
from ..launch import launch
from ..pack import mean_squared_products, store_keys
from ..products import ONES, product, rounded
from ..quantize import row_amax
from ..softmax import UNSET

POOLS, TILE, GROUP, PARTS = (tl.constexpr(n) for n in (16, KEY_TILE, POOL_GROUP, 24))
LN_2, SMALLEST, LEAST = tl.constexpr(1 / LOG2_E), tl.constexpr(TINY), tl.constexpr(LEAST_SHARE)


class TailSource(NamedTuple):
    """What the main loop reads of `Tail` and `Marks`, beside the pooled keys and their bias."""

    Offset: Any
    OffsetLse: Any
    Slope: Any
    SlopeScale: Any
    Intercept: Any
    Risk: Any


def tail_source(tail: Tail, marks: Marks) -> TailSource:
    return TailSource(marks.offset, marks.offset_lse, tail.slope.values, tail.slope.scale, tail.intercept, tail.risk)


def make_tail(operands: Operands, stats: ChannelStats, keys: KeyMoments, queries: QueryMoments) -> Tail:
    (k, v, *_), tables, x = operands.keys, operands.tables, operands.q.values
    (batch, heads, _, head_dim), kv_heads = x.shape, k.values.shape[1]
    width, form, pools = padded_width(head_dim), form_of(operands), tables.pools

    def rows(count: int, dtype: torch.dtype, scaled: bool) -> Packed:
        scale = scratch(x, batch, kv_heads, count) if scaled else None
        return Packed(scratch(x, batch, kv_heads, count, width, dtype=dtype), count, dtype, scale)

    pooled = Keys(rows(pools, k.dtype, k.scale is not None), rows(pools, v.dtype, False))
    tail = Tail(
        pooled, scratch(x, batch, kv_heads, pools), rows(width, k.dtype, True),
        scratch(x, batch, heads, tables.sparse_blocks, width), queries.risk,
    )  # fmt: skip
    launch(
        _pool, batch * kv_heads * pools // POOLS.value, keys, stats, operands.v_mean, operands.v_scale,
        kv_source(pooled), tail.variance, queries.sketch, heads // kv_heads * tables.sparse_blocks,
        keys.log_weight.shape[2], pools, tables.pool, tables.candidates, form,
    )  # fmt: skip
    side, parts = min(width, 128), scratch(x, batch, kv_heads, PARTS.value, width, width, dtype=torch.bfloat16)
    launch(
        _covariance, batch * kv_heads * PARTS.value * (width // side) ** 2, kv_source(operands.keys), kv_source(pooled),
        parts, kv_heads, tables.pool, tables.candidates, form, SIDE=side, num_warps=8,
        num_stages=3 if width <= 128 else 1,
    )  # fmt: skip
    launch(
        _slope, batch * heads * width // 32, parts, queries.probes, queries.probe_scale, tail.slope.values,
        tail.slope.scale, tail.intercept, heads // kv_heads, tables.sparse_blocks, form, num_stages=1,
    )  # fmt: skip
    return tail


@triton.jit(do_not_specialize=["q_blocks", "key_blocks", "pools", "pool", "candidates"])
def _pool(
    moments, stats, VMean, VScale, pooled, Variance, Sketches, q_blocks, key_blocks, pools, pool, candidates, form,
):  # fmt: skip
    """Joins the moments of each pool's blocks, and packs their means as the keys are packed."""
    index, by_row = tl.program_id(0).to(tl.int64), (0, 0, form.HEAD_DIM, 1)
    kv_index, own = index // (pools // POOLS), index % (pools // POOLS) * POOLS + tl.arange(0, POOLS)
    # A pool is one block or two, so these are the same block or both.
    first, exists = kv_index * key_blocks + own * (pool // TILE), own < candidates // pool
    last = first + pool // TILE - 1
    first_weight = tl.load(moments.log_weight + first, exists, other=float("-inf"))
    last_weight = tl.load(moments.log_weight + last, exists, other=float("-inf"))
    tokens = tl.where(tl.maximum(first_weight, last_weight) > float("-inf"), 0, -1)
    share = tl.where(tokens == 0, 1 / (1 + tl.exp2(first_weight - last_weight)), 0.0)  # the last block's

    a = load_rows(moments.k_mean, by_row, first, exists, form.HEAD_DIM, form.WIDTH)
    b = load_rows(moments.k_mean, by_row, last, exists, form.HEAD_DIM, form.WIDTH)
    between = mean_squared_products((b - a).to(Sketches.dtype.element_ty), Sketches, kv_index, q_blocks, form.HEAD_DIM)
    rows, variance = index * POOLS + tl.arange(0, POOLS), share * (1 - share) * between
    variance += (1 - share) * tl.load(moments.variance + first, exists, 0.0)
    tl.store(Variance + rows, variance + share * tl.load(moments.variance + last, exists, 0.0))

    rows, channels, share = rows[:, None], tl.arange(0, form.WIDTH)[None, :], share[:, None]
    k = (1 - share) * a + share * b
    store_keys(
        k, tokens, stats, kv_index, pooled.K, pooled.KScale, index, form.HEAD_DIM, form.Q_MAX, form.ROTATE, tokens, 0
    )

    v = (1 - share) * load_rows(moments.v_mean, by_row, first, exists, form.HEAD_DIM, form.WIDTH)
    v += share * load_rows(moments.v_mean, by_row, last, exists, form.HEAD_DIM, form.WIDTH)
    if VMean is not None:
        v -= load_channels(VMean, kv_index, form.HEAD_DIM, form.WIDTH)[None, :]
    if VScale is not None:
        v /= load_channels(VScale, kv_index, form.HEAD_DIM, form.WIDTH, other=1.0)[None, :]
    tl.store(pooled.V + rows * form.WIDTH + channels, tl.where((tokens == 0)[:, None], v, 0.0))


@triton.jit(do_not_specialize=["kv_heads", "pool", "candidates"])
def _covariance(kv, pooled, Out, kv_heads, pool, candidates, form, SIDE: tl.constexpr):
    """A part of the mean of (v - its pool's mean) (k - its pool's mean).

    Without a bias the keys' differences sum to zero, so v needs no centring.
    """
    ACROSS: tl.constexpr = form.WIDTH // SIDE
    HALF: tl.constexpr = kv.V.dtype.element_ty
    v_channels = tl.program_id(0) // ACROSS % ACROSS * SIDE + tl.arange(0, SIDE)
    k_channels = tl.program_id(0) % ACROSS * SIDE + tl.arange(0, SIDE)
    job = tl.program_id(0) // (ACROSS * ACROSS)
    at, part, pools = kv_head(kv, candidates, job // PARTS, kv_heads, kv_heads), job % PARTS, candidates // pool
    first, stop = part * pools // PARTS * pool, (part + 1) * pools // PARTS * pool
    K, V = (
        kv.K + at.index.to(tl.int64) * kv.stride * form.WIDTH,
        kv.V + at.index.to(tl.int64) * kv.stride * form.WIDTH,
    )
    Means = head_start(pooled.K, pooled.k_strides, at.batch, at.kv_head)
    VMeans = head_start(pooled.V, pooled.v_strides, at.batch, at.kv_head)
    size = 1.0
    if kv.KScale is not None:  # the differences are divided by the largest scale, so that float16 can hold them
        largest = tl.full([1024], SMALLEST, tl.float32)
        for start in range(first, stop, 1024):
            keys = tl.minimum(start + tl.arange(0, 1024), stop - 1)
            largest = tl.maximum(largest, key_scales(kv, at, keys, 1024))
        size = tl.max(largest, 0)
    elif HALF == tl.float16:
        size = 2.0

    acc, rows = tl.zeros([SIDE, SIDE], tl.float32), tl.arange(0, TILE)[:, None]
    for tile in range(first // TILE, stop // TILE):
        start = tile * TILE
        k = tl.load(K + start * form.WIDTH + rows * form.WIDTH + k_channels[None, :]).to(tl.float32)
        v = tl.load(V + start * form.WIDTH + rows * form.WIDTH + v_channels[None, :])
        mean = tl.load(Means + start // pool * form.WIDTH + k_channels).to(tl.float32)
        weight = tl.full([TILE], 1 / size, tl.float32)
        if kv.Bias is not None:
            weight = tl.where(key_bias(kv, at, start, TILE) > float("-inf"), weight, 0.0)
            v_mean = tl.load(VMeans + start // pool * form.WIDTH + v_channels).to(tl.float32)
            v = ((v.to(tl.float32) - v_mean[None, :]) / 2).to(HALF)  # halved, so that float16 can hold it
        if kv.KScale is not None:
            k *= key_scales(kv, at, start, TILE)[:, None]
            mean *= tl.load(pooled.KScale + at.index.to(tl.int64) * pooled.stride + start // pool)
        acc = tl.dot(v.T, ((k - mean[None, :]) * weight[:, None]).to(HALF), acc)
    places = (job.to(tl.int64) * form.WIDTH + v_channels[:, None]) * form.WIDTH + k_channels[None, :]
    tl.store(Out + places, acc * ((size if kv.Bias is None else 2 * size) / tl.maximum(candidates, 1)))


@triton.jit(do_not_specialize=["gqa_group", "blocks"])
def _slope(Parts, Probes, ProbeScale, Slope, SlopeScale, Intercept, gqa_group, blocks, form):
    """Sums the covariance for 32 channels of v, packs it like keys, and scores each block's mean against it."""
    batch_head = (tl.program_id(0) // (form.WIDTH // 32)).to(tl.int64)
    kv_index, channels = batch_head // gqa_group, tl.arange(0, form.WIDTH)[None, :]
    rows = tl.program_id(0) % (form.WIDTH // 32) * 32 + tl.arange(0, 32)
    total = tl.zeros([32, form.WIDTH], tl.float32)
    for part in tl.static_range(PARTS):
        total += tl.load(Parts + ((kv_index * PARTS + part) * form.WIDTH + rows[:, None]) * form.WIDTH + channels)
    total = finite(total)
    scale = row_amax(total) / (form.Q_MAX if form.Q_MAX is not None else 1.0)
    slope, scale = rounded(total / scale[:, None], form.QK_TYPE), scale * LN_2  # logits are in log2 units
    if batch_head % gqa_group == 0:
        tl.store(Slope + (kv_index * form.WIDTH + rows[:, None]) * form.WIDTH + channels, slope)
        tl.store(SlopeScale + kv_index * form.WIDTH + rows, scale)
    for first in range(0, blocks, 32):
        index = batch_head * blocks + tl.minimum(first + tl.arange(0, 32), blocks - 1)
        mean = tl.load(Probes + 2 * index[:, None] * form.WIDTH + channels)
        scored = product(mean, slope.T, form.FP8_SUMS) * tl.load(ProbeScale + 2 * index)[:, None] * scale[None, :]
        tl.store(Intercept + index[:, None] * form.WIDTH + rows[None, :], scored)


@triton.jit
def note_tail_share(tail, share, job, form):
    """See `Tail.risk`."""
    rows = job.tile * form.TILE_Q % form.BLOCK_Q + tl.arange(0, form.TILE_Q)
    Risk = tail.Risk + job.index * form.BLOCK_Q + rows
    risk = tl.load(Risk) * tl.exp2(tl.log2(tl.where(share > LEAST, share, LEAST)) / 3)
    tl.debug_barrier()  # several threads may hold a row
    tl.store(Risk, risk)


@triton.jit
def tail_correction(out, share, q, q_scale, tail, kv_index, block_index, pools, form):
    """out + share * (offset + (q - its block's mean) @ slope). A term that overflows is left out."""
    parts, channels = pools // GROUP, tl.arange(0, form.WIDTH)
    offset, total, highest = tl.zeros([form.WIDTH], tl.float32), 0.0, tl.full([], UNSET, tl.float32)
    for first in range(0, parts, 8):
        index = first + tl.arange(0, 8)
        lse = tl.load(tail.OffsetLse + block_index * parts + index, index < parts, other=float("-inf"))
        places = (block_index * parts + index[:, None]) * form.WIDTH + channels[None, :]
        offsets, new_highest = (
            tl.load(tail.Offset + places, (index < parts)[:, None], 0.0),
            tl.maximum(highest, tl.max(lse, 0)),
        )
        alpha, weights = tl.exp2(highest - new_highest), tl.exp2(lse - new_highest)
        offset, total = offset * alpha + tl.sum(offsets * weights[:, None], 0), total * alpha + tl.sum(weights, 0)
        highest = new_highest
    offset = offset / tl.maximum(total, SMALLEST) - tl.load(tail.Intercept + block_index * form.WIDTH + channels)

    rows = kv_index.to(tl.int64) * form.WIDTH + channels
    if form.WIDTH <= 128:
        within = product(q, tl.load(tail.Slope + rows[:, None] * form.WIDTH + channels[None, :]).T, form.FP8_SUMS)
    else:  # the whole matrix would not fit in shared memory
        within = tl.zeros([q.shape[0], form.WIDTH // 64, 64], tl.float32)
        for chunk in tl.range(0, form.WIDTH // 64, num_stages=1):
            some = kv_index.to(tl.int64) * form.WIDTH + chunk * 64 + tl.arange(0, 64)
            scored = product(q, tl.load(tail.Slope + some[:, None] * form.WIDTH + channels[None, :]).T, form.FP8_SUMS)
            within = tl.where((tl.arange(0, form.WIDTH // 64) == chunk)[None, :, None], scored[:, None, :], within)
        within = within.reshape(q.shape[0], form.WIDTH)
    # As in `row_sums`, a narrow last product makes Triton give each warp whole rows.
    zeros = tl.max(product(q, tl.zeros([form.WIDTH, ONES], tl.float32).to(q.dtype), "float32"), 1)
    within *= (q_scale + zeros)[:, None] * tl.load(tail.SlopeScale + rows)[None, :]
    return out + finite(share[:, None] * (within + offset[None, :]))
