"""One pass of the query blocks' means over all keys. It marks the keys that score above a threshold, and sums the rest.

The threshold is a quantile of a sample, so the number of keys varies a little from block to block.
"""

import torch
import triton
import triton.language as tl

from ...spec.constants import AUDIT_LISTS, DENSE_PARTS, KEY_TILE, LOG2_E, POOL_GROUP, SKIPPED_VARIANCE, WIDEN
from ...spec.kernel_config import KernelConfig
from ...spec.operands import Marks, Operands, QueryMoments, cdiv, padded_width
from ..addressing import finite, is_finite, scratch
from ..form import form_of
from ..key_lists import workspace_size
from ..key_loops import sums_rounded_weights
from ..kv import columns_of, key_bias, key_scales, kv_head, kv_source, load_tile, load_values, score_tile
from ..launch import Launch, launch, launch_on_ladder
from ..products import product, row_sums
from ..softmax import Softmax, add_tile, empty_state, normalized, weight_sums

SAMPLE, GROUP, SPREADS = tl.constexpr(KEY_TILE), tl.constexpr(POOL_GROUP), tl.constexpr(WIDEN)
LIFT_SCALE = tl.constexpr(SKIPPED_VARIANCE / (2 * LOG2_E))
LOWEST, HIGHEST = tl.constexpr(-(2**31)), tl.constexpr(2**31 - 1)


def mark_keys(operands: Operands, queries: QueryMoments, this_round: int) -> Marks:
    """`kept` is int32 (batch, heads, sparse blocks, candidates / 32), a bit for each key."""
    tables, tail, x = operands.tables, operands.tail, operands.q.values
    (batch, heads, _, head_dim), blocks, groups = x.shape, tables.sparse_blocks, tables.pools // POOL_GROUP
    width, lists = padded_width(head_dim), max(blocks + tables.dense_blocks * DENSE_PARTS, AUDIT_LISTS)
    marks = operands.marks or Marks(
        scratch(x, batch, heads, blocks, max(1, tables.candidates // 32), dtype=torch.int32),
        scratch(x, batch, heads, blocks, dtype=torch.int32),
        scratch(x, batch, heads, blocks, tables.pools),
        scratch(x, batch, heads, blocks, groups, width, dtype=torch.bfloat16),
        scratch(x, batch, heads, blocks, groups),
        scratch(x, batch, heads, blocks),
        scratch(x, batch, heads, lists, workspace_size(tables.candidates), dtype=torch.int32),
    )
    kv = kv_source(operands.keys)
    shared = (
        queries._replace(risk=None, sketch=None), kv, operands.keys.spread, operands.guard,
        marks.cut, heads, kv.K.shape[1], blocks, tables.candidates, this_round,
    )  # fmt: skip
    rows = 32 if width <= 128 else 16
    form = form_of(operands, TILE_Q=rows)
    launch(_threshold, batch * heads * cdiv(blocks, rows), *shared, form, num_stages=3 if width <= 128 else 1)

    def arguments(config: KernelConfig, _: bool) -> Launch:
        form = form_of(operands, TILE_Q=config.tile_q, TILE_K=config.tile_k, SUM_ROUNDED=sums_rounded_weights(operands))
        return Launch.of(
            batch * heads * groups * cdiv(blocks, config.tile_q), *shared, kv_source(tail.pooled), tail.variance,
            marks._replace(counts=None, cut=None, workspace=None), tables.pool, groups, form,
        )  # fmt: skip

    launch_on_ladder(_mark, operands, arguments, "mark")
    return marks


@triton.jit
def _skips_round(guard, batch_head, candidates, this_round):
    return (tl.load(guard.next_round + batch_head) != this_round) | (tl.load(guard.keeps + batch_head) >= candidates)


@triton.jit
def _load_probes(queries, index, form):
    """Each block's mean and its scale, its first half's offset from that and its scale, and its widened deviation."""
    Rows = queries.probes + 2 * index[:, None] * form.WIDTH + tl.arange(0, form.WIDTH)[None, :]
    Scales = queries.probe_scale + 2 * index
    return (
        tl.load(Rows),
        tl.load(Scales),
        tl.load(Rows + form.WIDTH),
        tl.load(Scales + 1),
        tl.load(queries.deviation + index) * SPREADS,
    )


@triton.jit
def _logits_and_scores(probes, cut, kv, Spread, at, keys, COUNT: tl.constexpr, form):
    """The mean's logits and the keys' scores, each less the cut. `reference.mark_keys` defines a score."""
    mean, mean_scale, half, half_scale, deviation = probes
    k = load_tile(kv.K, kv.k_strides, at, keys, COUNT, form).T
    scale = 1.0 if kv.KScale is None else key_scales(kv, at, keys, COUNT)[None, :]
    logits = product(mean, k, form.FP8_SUMS) * scale * mean_scale[:, None] - cut[:, None]
    if kv.Bias is not None:
        logits += key_bias(kv, at, keys, COUNT)[None, :]
    scores = logits + tl.abs(product(half, k, form.FP8_SUMS) * scale) * half_scale[:, None]
    return logits, scores + deviation[:, None] * tl.load(Spread + at.bias_start + columns_of(keys, COUNT))[None, :]


@triton.jit(do_not_specialize=["heads", "kv_heads", "blocks", "candidates", "this_round"])
def _threshold(queries, kv, Spread, guard, Cut, heads, kv_heads, blocks, candidates, this_round, form):
    """Each block's cut, as a quantile of a sample.

    The sample has so many tiles that about one key in each column is above the cut. So each column's three highest
    scores hold nearly all of those.
    """
    batch_head, tile = tl.program_id(0) // tl.cdiv(blocks, form.TILE_Q), tl.program_id(0) % tl.cdiv(blocks, form.TILE_Q)
    if _skips_round(guard, batch_head, candidates, this_round):
        return
    index = batch_head.to(tl.int64) * blocks + tl.minimum(tile * form.TILE_Q + tl.arange(0, form.TILE_Q), blocks - 1)
    probes, at = _load_probes(queries, index, form), kv_head(kv, candidates, batch_head, heads, kv_heads)
    count = tl.load(guard.keeps + batch_head)
    tiles = tl.minimum(tl.maximum(tl.cdiv(candidates, count), 3), candidates // SAMPLE)
    best = tl.full([form.TILE_Q, SAMPLE], float("-inf"), tl.float32)
    second, third, columns = best, best, tl.arange(0, SAMPLE)
    places, stretch = columns + columns * 37 % 64 / 64, candidates / (tiles * SAMPLE)  # `spread_rows`, in floats
    for turn in range(tiles):
        keys = tl.minimum(((places + turn * SAMPLE) * stretch).to(tl.int32), candidates - 1)
        _, scores = _logits_and_scores(probes, tl.zeros([form.TILE_Q], tl.float32), kv, Spread, at, keys, SAMPLE, form)
        best, scores = tl.maximum(best, scores), tl.minimum(best, scores)
        second, third = tl.maximum(second, scores), tl.maximum(third, tl.minimum(second, scores))

    # Radix select, on the top 24 bits, finds the highest score that more than `rank` of them reach.
    rank = (count.to(tl.int64) * tiles * SAMPLE // candidates).to(tl.int32)
    cut = tl.full([form.TILE_Q], LOWEST, tl.int32)
    for bit in range(31, 7, -1):
        trial = cut ^ (tl.full([], 1, tl.int32) << bit)
        bound = _as_float(trial)[:, None]
        reached = (best >= bound).to(tl.int32) + (second >= bound).to(tl.int32) + (third >= bound).to(tl.int32)
        cut = tl.where(tl.sum(reached, 1) > rank, trial, cut)
    cut = _as_float(cut | 0xFF)
    tl.store(Cut + index, tl.where(is_finite(cut), cut, -1e30))


@triton.jit
def _as_float(ordered):
    """From integers that are in the order of the floats that they stand for."""
    return (ordered ^ (ordered >> 31 & HIGHEST)).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["heads", "kv_heads", "blocks", "candidates", "this_round", "pool", "groups"])
def _mark(
    queries, kv, Spread, guard, Cut, heads, kv_heads, blocks, candidates, this_round,
    pooled, Variance, marks, pool, groups, form,
):  # fmt: skip
    """A program takes a tile of query blocks and a group of pools."""
    tiles = tl.cdiv(blocks, form.TILE_Q)
    tile, job = tl.program_id(0) % tiles, tl.program_id(0) // tiles
    batch_head, group = job // groups, job % groups
    if _skips_round(guard, batch_head, candidates, this_round):
        return
    rows = tl.minimum(tile * form.TILE_Q + tl.arange(0, form.TILE_Q), blocks - 1)
    index, pools = batch_head.to(tl.int64) * blocks + rows, group * GROUP + tl.arange(0, GROUP)
    probes, at = _load_probes(queries, index, form), kv_head(kv, candidates, batch_head, heads, kv_heads)
    cut = tl.load(Cut + index)
    Words = marks.kept + index[:, None] * (candidates // 32) + tl.arange(0, form.TILE_K // 32)[None, :]

    state, sums = empty_state(form.TILE_Q, form.WIDTH, form.PV_SUMS), tl.zeros([form.TILE_Q, GROUP], tl.float32)
    # A loop that might not run makes ptxas serialise Hopper's products. So an empty group redoes a tile, for no pool.
    stop = tl.minimum((group + 1) * GROUP * pool, candidates) // form.TILE_K
    first_turn = tl.minimum(group * GROUP * pool // form.TILE_K, stop - 1)
    tl.assume(stop > first_turn)
    for turn in range(first_turn, stop):
        start = turn * form.TILE_K
        logits, scores = _logits_and_scores(probes, cut, kv, Spread, at, start, form.TILE_K, form)
        kept = ~(scores <= 0)
        bits = tl.where(kept, (1 << tl.arange(0, form.TILE_K) % 32)[None, :], 0)
        tl.store(Words + start // 32, tl.sum(bits.reshape(form.TILE_Q, form.TILE_K // 32, 32), 2))
        logits, v = tl.where(kept, float("-inf"), logits), load_values(kv, at, start, form)
        if v.dtype == tl.float16:
            added = add_tile(Softmax(state.acc, tl.zeros_like(cut), state.row_max), logits, tl.max(logits, 1), v, form)
            sums *= tl.exp2(state.row_max - added.row_max)[:, None]
        else:  # bfloat16 has the range to take the cut as a fixed shift, which no skipped logit exceeds
            p = tl.exp2(logits)
            added = Softmax(tl.dot(p.to(v.dtype), v, state.acc), weight_sums(p, v.dtype, form), tl.zeros_like(cut))
        sums, state = tl.where((pools == start // pool)[None, :], sums + added.row_sum[:, None], sums), added
    shift = state.row_max + cut

    # The offset is the mean query's output over the skipped keys, less its output over their pools.
    pooled_at, total = kv_head(pooled, groups * GROUP, batch_head, heads, kv_heads), tl.sum(sums, 1)
    first = group * GROUP
    v = load_tile(pooled.V, pooled.v_strides, pooled_at, first, GROUP, form)
    shares = (sums / tl.where(total == 0, 1.0, total)[:, None]).to(v.dtype)
    by_pools = tl.dot(shares, v)
    by_pools = normalized(Softmax(by_pools, tl.max(row_sums(shares, tl.float32), 1), state.row_max))
    offset = normalized(Softmax(state.acc.to(tl.float32), total, state.row_max)) - by_pools
    tl.store(
        marks.offset + (index[:, None] * groups + group) * form.WIDTH + tl.arange(0, form.WIDTH)[None, :],
        finite(offset),
    )

    # Queries spread about their mean, which adds half the variance of their logits to the log of a pool's weight.
    deviation = tl.load(queries.deviation + index)
    variance = tl.load(Variance + pooled_at.index.to(tl.int64) * groups * GROUP + pools)
    lift = (deviation * deviation * LIFT_SCALE)[:, None] * variance[None, :]
    most = tl.log2(pool.to(tl.float32))
    lift = tl.where(lift < most, lift, most)  # huge inputs give NaN
    qk, scale = score_tile(probes[0], probes[1], pooled, pooled_at, first, GROUP, form)
    bias = tl.log2(sums) + shift[:, None] + lift - qk * scale[:, None]
    bias = tl.where((sums > 0) & (bias < float("inf")), bias, float("-inf"))
    tl.store(marks.tail_bias + index[:, None] * (groups * GROUP) + pools[None, :], bias)
    lse = tl.log2(tl.sum(sums * tl.exp2(lift), 1)) + shift
    tl.store(marks.offset_lse + index * groups + group, lse)
