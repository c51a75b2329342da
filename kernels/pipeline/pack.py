"""The first step of a call: reads q, k and v once, and makes of them what the other steps need."""

from typing import NamedTuple

from ..spec.operands import ChannelStats, KeyMoments, Keys, Operands, Queries, QueryMoments
from ..spec.precision import V_MAX
from .backend import KernelSet
from .inputs import ChunkInputs
from .options import Options


class Packing(NamedTuple):
    operands: Operands
    stats: ChannelStats | None = None  # None where k and v are read as they are, and never scanned
    keys: KeyMoments = KeyMoments()
    queries: QueryMoments = QueryMoments()


def pack(backend: KernelSet, options: Options, inputs: ChunkInputs) -> Packing:
    spec, tables, sparsity = options.spec, inputs.tables, options.sparsity
    q = Queries(inputs.q, options.logit_scale, inputs.q_order, rotate=spec.rotate)
    k, v = inputs.given_k or inputs.unpacked_k, inputs.unpacked_v
    # A sparse call scans all of k and v, or an infinity in a skipped key would not reach the output.
    read_k, read_v = (
        x if dtype or sparsity else None for x, dtype in ((inputs.k, spec.k_dtype), (inputs.v, spec.v_dtype))
    )
    if read_k is None and read_v is None:
        assert k is not None and v is not None
        keys = Keys(k, v, inputs.bias)
        return Packing(
            Operands(inputs.given_q or q, keys, options.block_size, causal=options.causal, prefix=inputs.prefix)
        )

    stats = backend.channel_stats(inputs.q, inputs.k, inputs.v, inputs.bias, options.smooths or options.is_audited)
    stats = stats._replace(
        smooth_scale=stats.smooth_scale if options.smooths else None,
        k_range=stats.k_range if options.is_audited else None,
    )
    q, queries, start = q._replace(smooth_scale=stats.smooth_scale), QueryMoments(), None
    if options.is_audited or "k_mean" in spec.moments:
        queries = backend.query_moments(q, options.block_size[0], tables, stats, spec)
    if options.is_audited:
        start = backend.start_heads(q, queries, tables, inputs.history)
    keys, moments = backend.pack(read_k, read_v, inputs.bias, stats, spec, inputs.k_order, queries.sketch)

    v_scale = stats.v_step if spec.half_sums else stats.v_scale if spec.v_dtype in V_MAX else None
    operands = Operands(
        (inputs.given_q or q)._replace(order=start.order if start else None),
        keys._replace(k=keys.k or k, v=keys.v or v), options.block_size, stats.k_mean if options.smooths else None,
        None if not spec.centre_v else stats.v_coarse_mean if v_scale is None else stats.v_mean, v_scale, stats.v_amax,
        options.fp8_sums, spec.half_sums, options.causal, tables=tables, guard=start.guard if start else None,
    )  # fmt: skip
    return Packing(operands, stats, moments, queries)
