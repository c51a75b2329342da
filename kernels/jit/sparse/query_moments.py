"""The moments of each sparse query block, and each query's risk."""

import torch
import triton
import triton.language as tl

from ...spec.constants import HALF_WEIGHT, MAX_RISK, ODD, SIGN_PRIME, TINY
from ...spec.operands import ChannelStats, PackSpec, Queries, QueryMoments, Tables, padded_width
from ..addressing import finite, is_finite, load_channels, scratch, store_channels
from ..form import query_form
from ..launch import launch
from ..queries import as_operand, load_queries, q_source, tokens_at

TIMES, HIGHEST, WEIGHT = tl.constexpr(ODD), tl.constexpr(MAX_RISK), tl.constexpr(HALF_WEIGHT)
PRIME, SMALLEST = tl.constexpr(SIGN_PRIME), tl.constexpr(TINY)


def query_moments(q: Queries, block: int, tables: Tables, stats: ChannelStats, spec: PackSpec) -> QueryMoments:
    batch, heads, _, head_dim = q.values.shape
    blocks, width = (batch, heads, tables.sparse_blocks), padded_width(head_dim)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        return scratch(q.values, *blocks, *shape, dtype=dtype)

    risk = None if stats.k_range is None else empty(block)
    if spec.gathered:
        probes, sketch = empty(2, width, dtype=spec.k_dtype), empty(head_dim, dtype=torch.bfloat16)
        moments = QueryMoments(None, risk, probes, empty(2), empty(), sketch)
    else:
        moments = QueryMoments(empty(head_dim), risk)
    launch(
        _query_moments, batch * heads * tables.sparse_blocks, q_source(q._replace(order=None)), q.order, q.slots,
        tables.launch_order, tables.dense_blocks, tables.sparse_blocks, stats.k_range, moments,
        heads, stats.v_mean.shape[1], query_form(q, spec.k_dtype or q.values.dtype, BLOCK_Q=block),
        num_warps=max(1, block * width // 4096),
    )  # fmt: skip
    return moments


@triton.jit(
    do_not_specialize=["slots", "dense_blocks", "blocks", "heads", "kv_heads"], do_not_specialize_on_alignment=["Order"]
)
def _query_moments(queries, Order, slots, LaunchOrder, dense_blocks, blocks, KRange, moments, heads, kv_heads, form):
    head, block = tl.program_id(0) % heads, tl.program_id(0) // heads % blocks
    batch_head = tl.program_id(0) // heads // blocks * heads + head
    index, kv_index = batch_head.to(tl.int64) * blocks + block, batch_head // (heads // kv_heads)
    rows = tl.arange(0, form.BLOCK_Q)
    tokens = tokens_at(Order, batch_head, tl.load(LaunchOrder + dense_blocks + block) * form.BLOCK_Q + rows, slots)
    x = load_queries(queries, batch_head, heads, tokens, form.HEAD_DIM, form.WIDTH).to(tl.float32)
    counts = (tokens >= 0) & is_finite(tl.sum(x, 1))
    x = tl.where(counts[:, None], x, 0.0)  # [BLOCK_Q, WIDTH]
    total = tl.maximum(tl.sum(counts.to(tl.float32), 0), 1.0)
    mean = tl.sum(x, 0) * (1 / total)
    if moments.mean is not None:
        store_channels(moments.mean, index, mean, form.HEAD_DIM)
    if moments.risk is not None:
        k_range = load_channels(KRange, kv_index, form.HEAD_DIM, form.WIDTH)
        x -= mean[None, :]
        risk = _risk(x, k_range, counts)
        if moments.probes is not None:
            usual = counts & (risk <= tl.sum(risk, 0) / total * TIMES)
            share = usual.to(tl.float32) / tl.maximum(tl.sum(usual.to(tl.float32), 0), 1.0)
            if tl.sum((usual != counts).to(tl.int32), 0) > 0:
                shift = tl.sum(x * share[:, None], 0)
                x, mean = x - shift[None, :], mean + shift
                risk = _risk(x, k_range, counts)
            in_half = (usual & (rows < form.BLOCK_Q // 2)).to(tl.float32)
            half = tl.sum(x * (in_half / tl.maximum(tl.sum(in_half, 0), 1.0))[:, None], 0)
            deviation = tl.sqrt(tl.minimum(tl.sum(tl.sum(x * share[:, None] * x, 1), 0) / form.HEAD_DIM, HIGHEST))
            tl.store(moments.deviation + index, deviation * queries.logit_scale)
            numbers = (block * form.BLOCK_Q + rows) % PRIME
            signed = tl.sum(x * ((numbers * numbers % PRIME % 2 * 2 - 1) * tl.sqrt(share))[:, None], 0)
            store_channels(moments.sketch, index, finite(signed / tl.maximum(deviation, SMALLEST)), form.HEAD_DIM)
            both = 2 * index + tl.arange(0, 2)
            probes, scale = as_operand(tl.join(mean, half * WEIGHT).T, queries, kv_index, form)
            tl.store(moments.probes + both[:, None] * form.WIDTH + tl.arange(0, form.WIDTH)[None, :], probes)
            tl.store(moments.probe_scale + both, scale)
        tl.store(moments.risk + index * form.BLOCK_Q + rows, risk)


@triton.jit
def _risk(apart, k_range, counts):
    weighted = apart * k_range[None, :]
    return tl.where(counts, tl.minimum(tl.sum(weighted * weighted, 1), HIGHEST), 0.0)
