"""Orders a call's tokens for the clustered method. All of it runs on the device, and no head depends on another.

Keys are clustered, so that each pool of the tail holds similar ones. Queries take one of three kinds of order: the
given one, clusters, or the grid's cubes. A first plan tries each kind on part of the call, and a renewed plan keeps
the kind that it found. Last, each block of queries is split into its two most different halves.
"""

from dataclasses import replace

import torch
from torch import Tensor

from ..device.ladder import resolve_auto
from ..spec.call import USUAL, Call, Execution, empty_stats
from ..spec.constants import PLAN_ROWS, QUERY_BLOCK
from ..spec.layout import for_heads, spread_rows, take_rows
from ..spec.operands import Outputs, pool_size
from ..spec.sparsity import Plan
from . import chunking, steps
from .backend import KernelSet, backend_for, on_device
from .inputs import ChunkInputs, chunks_of, with_aligned_rows
from .methods import clustered
from .options import Options, options_of
from .orders import Tokens, natural_plan, tokens_of
from .tables import tables_for

NATURAL, CLUSTERED, CUBES = range(3)  # the values of `Plan.kinds`
TRIAL_BLOCKS = 16  # query blocks on which each kind is tried
TRIAL_KEYS = 4000  # a trial takes every second, third ... key, as long as so many are left
LOCAL_MARGIN = 0.95  # another kind wins only below this share of the clusters' error: a narrow win makes a worse clip


def make_plan(call: Call, execution: Execution = USUAL) -> Plan:
    """`call.plan`, if there is one, is the plan that this one renews."""
    sparsity, q, k = call.sparsity, call.q, call.k
    assert sparsity is not None
    if not sparsity.needs_plan:
        return Plan(sparsity)
    queries, keys = tokens_of(sparsity, q.shape[2], k.shape[2], q.device)
    candidates = clustered.candidates(sparsity, k.shape[2])
    if not (candidates and len(queries.natural)):
        return natural_plan(sparsity, q, k)

    q_order, k_order = (x.new_empty(x.shape[:3], dtype=torch.int32) for x in (q, k))
    q_order[:, :, : len(queries.protected)], k_order[:, :, len(keys.natural) :] = queries.protected, keys.protected
    known = None if call.plan is None else call.plan.kinds
    if known is None:
        kinds = q.new_empty(q.shape[:2], dtype=torch.uint8)
    else:
        kinds = known.to(q.device, non_blocking=True).repeat(len(q) // len(known), 1)
    # The trials run in the call's own precision, on the kernels that it needs anyway.
    tried = replace(sparsity, error_limit=0, protected=(), protected_keys=((0, len(keys.protected)),), grid=None)
    options = options_of(resolve_auto(call))._replace(sparsity=tried, checks_rounding=False)
    key_step, backend = max(1, candidates // TRIAL_KEYS), backend_for(call, execution)
    trial_lengths = TRIAL_BLOCKS * QUERY_BLOCK, k.shape[2] - candidates + candidates // key_step
    sorted_at_once, tried_at_once = chunking.for_planning(call, options, execution, trial_lengths)
    with on_device(q.device):
        for chunk, inputs, _ in chunks_of(call, sorted_at_once):
            q_features = _order_keys(backend, inputs, queries, keys, candidates, key_order := chunk.of_kv(k_order))
            natural, cubes = (tokens.expand(*inputs.q.shape[:2], -1) for tokens in (queries.natural, queries.cubes))
            clusters = backend.refine(q_features, backend.bisect(q_features, natural, QUERY_BLOCK))
            orders = [natural, clusters, *[cubes][: len(queries.cubes)]]
            orders_by_kind = torch.stack(orders, 2)
            if known is None:
                some_keys = torch.cat([key_order[:, :, :candidates:key_step], key_order[:, :, candidates:]], 2)
                for part in chunking.head_chunks(inputs.q, inputs.k, tried_at_once):
                    own = _part_of(inputs._replace(k_order=some_keys), part)
                    errors = _try(backend, options, own, part.of_q(q_features), part.of_q(orders_by_kind))
                    errors[:, :, CLUSTERED] *= LOCAL_MARGIN
                    part.of_q(chunk.of_q(kinds)).copy_(errors.argmin(2))
            kind = chunk.of_q(kinds).long().clamp_max(len(orders) - 1)
            chosen = orders_by_kind.take_along_dim(kind[..., None, None], 2)[:, :, 0]
            chunk.of_q(q_order)[:, :, len(queries.protected) :] = _in_halves(backend, q_features, chosen)
    return Plan(sparsity, q_order, k_order, kinds)


def _order_keys(
    backend: KernelSet, inputs: ChunkInputs, queries: Tokens, keys: Tokens, candidates: int, order: Tensor
) -> Tensor:
    """Writes the keys that are not protected into `order`: the clustered candidates, and then the outliers.

    Returns the queries' features: a few dimensions in which tokens are near if their logits are alike.
    """
    q, k = inputs.q, inputs.k
    heads, kv_heads = q.shape[1], k.shape[1]
    q_sample, k_sample = (x.index_select(2, t.sample).nan_to_num_(0, 0, 0) for x, t in ((q, queries), (k, keys)))
    hidden = None if inputs.bias is None else inputs.bias[:, :, : k.shape[2]].isneginf()
    if hidden is not None:
        k_sample.masked_fill_(hidden.index_select(2, keys.sample)[..., None], 0)
    mixed_sample = q_sample
    if heads > kv_heads:  # the heads that share these keys take turns
        index = torch.arange(PLAN_ROWS, device=q.device)
        mixed_sample = q_sample.unflatten(1, (kv_heads, -1))[:, :, index % (heads // kv_heads), index]
    samples, others = torch.cat([q_sample, k_sample], 1), torch.cat([for_heads(k_sample, heads), mixed_sample], 1)
    centres, bases = (x.split([heads, kv_heads], 1) for x in backend.pca_basis(samples, others))
    leverage = backend.leverage(k, k_sample)
    leverage = (leverage if hidden is None else leverage.masked_fill_(hidden, 0)).index_select(2, keys.natural)
    outliers = leverage.topk(len(keys.natural) - candidates, sorted=False).indices
    tokens = keys.natural[
        torch.zeros_like(leverage, dtype=torch.uint8).scatter_(2, outliers, 1).argsort(dim=2, stable=True)
    ]
    features, pool = backend.project(k, centres[1], bases[1]), pool_size(len(keys.natural))
    order[:, :, :candidates] = backend.bisect(features, tokens[:, :, :candidates], pool)
    order[:, :, candidates : len(keys.natural)] = tokens[:, :, candidates:]
    return backend.project(q, centres[0], bases[0])


def _part_of(inputs: ChunkInputs, part: chunking.HeadChunk) -> ChunkInputs:
    bias, k_order = (x if x is None else part.of_kv(x) for x in (inputs.bias, inputs.k_order))
    return ChunkInputs(part.of_q(inputs.q), part.of_kv(inputs.k), part.of_kv(inputs.v), bias, k_order=k_order)


def _in_halves(backend: KernelSet, features: Tensor, order: Tensor) -> Tensor:
    return backend.bisect(features, order, QUERY_BLOCK // 2, QUERY_BLOCK)


def _try(backend: KernelSet, options: Options, inputs: ChunkInputs, features: Tensor, orders: Tensor) -> Tensor:
    """The audited error (batch, heads, kinds) of some blocks of each order.

    The kinds run as heads that share their keys, as in GQA, so that k and v are packed once.
    """
    assert options.sparsity is not None and inputs.k_order is not None
    batch, heads, kinds, length = orders.shape
    if blocks := length // QUERY_BLOCK:
        orders = orders[..., : blocks * QUERY_BLOCK].unflatten(3, (blocks, QUERY_BLOCK))
        some = spread_rows(min(blocks, TRIAL_BLOCKS), blocks, orders.device)
        orders = _in_halves(backend, features, orders.index_select(3, some).flatten(2))
    q = take_rows(inputs.q, orders.flatten(2)).view(batch, heads * kinds, -1, inputs.q.shape[3])
    tables = tables_for(options.sparsity, q.shape[2], inputs.k_order.shape[2], q.device, exact_rows=False)
    order = torch.arange(q.shape[2], dtype=torch.int32, device=q.device).repeat(*q.shape[:2], 1)
    inputs, stats = inputs._replace(q=with_aligned_rows(q), q_order=order, tables=tables), empty_stats(q, True)
    backend.replayed(steps.run_chunk, backend, options, inputs, Outputs(torch.empty_like(q)), stats)
    assert stats.error is not None
    return stats.error.view(batch, heads, kinds).nan_to_num(torch.inf)
