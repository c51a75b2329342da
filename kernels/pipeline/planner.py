"""Orders a call's tokens for the clustered method. All of it runs on the device, and no head depends on another.

Each head takes one of three kinds of order: the given one, clusters, or the grid's cubes. A first plan tries them all
on part of the call. Later plans take the kind from the one before: a third of the heads would change theirs in a run,
but trying again gains under 0.3 dB, and the same time gains more if spent on blocks.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..device.ladder import resolve_auto
from ..spec.call import USUAL, Call, Execution
from ..spec.constants import LOG2_E, PLAN_ROWS, PROBES, SINKS
from ..spec.layout import for_heads
from ..spec.operands import Audit, cdiv
from ..spec.precision import Mode
from ..spec.sparsity import Plan, SparsityConfig
from . import chunking
from .backend import KernelSet, backend_for, on_device
from .inputs import HeadChunkInputs, inputs_by_chunk
from .methods import clustered
from .orders import Tokens, natural_plan, tokens_of
from .prepare import prepare
from .tables import block_tables

NATURAL, CLUSTERED, CUBES = range(3)  # the values of `Plan.kinds`
TRIAL_BLOCKS = 32  # an order is tried on so many query blocks; auditing half as many of their rows costs a clip 0.6 dB
MANY_KEYS = 8192  # from so many keys, a trial takes every second one; every fourth costs a clip up to 2 dB
LOCAL_MARGIN = 0.7  # another kind wins only below this share of the clusters' error: a narrow win makes a worse clip

Orders = tuple[Tensor, Tensor]  # of the queries and the keys that are not protected


def make_plan(call: Call, execution: Execution = USUAL) -> Plan:
    """`call.plan`, if there is one, is the plan that this one renews."""
    sparsity, q, k = call.sparsity, call.q, call.k
    assert sparsity is not None
    if not sparsity.needs_plan:
        return Plan(sparsity)
    queries, keys = tokens_of(sparsity, q.shape[2], k.shape[2], q.device)
    skippable = clustered.clustered_keys(sparsity, k.shape[2])
    if not (skippable and len(queries.natural)):
        return natural_plan(sparsity, q, k)

    call = resolve_auto(call if call.precision == "16-bit" else replace(call, precision="auto"))
    q_order, k_order = (x.new_empty(x.shape[:3], dtype=torch.int32) for x in (q, k))
    q_order[:, :, : len(queries.protected)], k_order[:, :, len(keys.natural) :] = queries.protected, keys.protected
    known = None if call.plan is None else call.plan.kinds
    if known is None:
        kinds = k.new_empty(k.shape[:2], dtype=torch.uint8)
    else:
        kinds = known.to(k.device, non_blocking=True).repeat(len(k) // len(known), 1)
    key_step = 2 if skippable >= MANY_KEYS else 1
    trial_lengths = (
        min(q.shape[2], TRIAL_BLOCKS * sparsity.block_size[0]),
        k.shape[2] - skippable + skippable // key_step,
    )
    backend = backend_for(call, execution)
    with on_device(q.device):
        for chunk, inputs in inputs_by_chunk(call, chunking.for_planning(call, execution, trial_lengths)):
            choices = _orders_of_each_kind(backend, inputs, sparsity, queries, keys)
            if known is None:
                parts = [_part_to_try(orders, sparsity, keys, skippable, key_step) for orders in choices]
                chunk.of_kv(kinds).copy_(_best_kind(backend, inputs, sparsity, call.mode, parts, len(keys.protected)))
            places = (
                chunk.of_q(q_order)[:, :, len(queries.protected) :],
                chunk.of_kv(k_order)[:, :, : len(keys.natural)],
            )
            for place, (chosen, *others) in zip(places, zip(*choices, strict=True), strict=True):
                kind = for_heads(chunk.of_kv(kinds), place.shape[1])[..., None]
                for other_kind, other in enumerate(others, 1):
                    chosen = torch.where(kind == other_kind, other, chosen)
                place.copy_(chosen)
    return Plan(sparsity, q_order, k_order, kinds)


def _orders_of_each_kind(
    backend: KernelSet, inputs: HeadChunkInputs, sparsity: SparsityConfig, queries: Tokens, keys: Tokens
) -> list[Orders]:
    """In the order of NATURAL, CLUSTERED and, if the grid is known, CUBES."""
    q, k, (block_q, block_k) = inputs.q, inputs.k, sparsity.block_size
    (batch, heads), kv_heads = q.shape[:2], k.shape[1]
    q_sample, k_sample = (x.index_select(2, t.sample).nan_to_num_(0, 0, 0) for x, t in ((q, queries), (k, keys)))
    if inputs.bias is not None:
        k_sample.masked_fill_(inputs.bias.index_select(2, keys.sample)[..., None] == -math.inf, 0)
    mixed_sample = q_sample
    if heads > kv_heads:  # the heads that share these keys take turns
        index = torch.arange(PLAN_ROWS, device=q.device)
        turns = index // (PLAN_ROWS // PROBES) % (heads // kv_heads)
        mixed_sample = q_sample.unflatten(1, (kv_heads, -1))[:, :, turns, index]

    skippable = clustered.clustered_keys(sparsity, k.shape[2])
    is_kept = _sinks_and_outliers(backend, inputs, k_sample, mixed_sample, keys, len(keys.natural) - skippable)

    def kept_last(q_tokens: Tensor, k_tokens: Tensor) -> Orders:
        return q_tokens.expand(batch, heads, -1), k_tokens[
            is_kept.index_select(2, k_tokens).argsort(dim=2, stable=True)
        ]

    natural = kept_last(queries.natural, keys.natural)
    samples, others = torch.cat([q_sample, k_sample], 1), torch.cat([for_heads(k_sample, heads), mixed_sample], 1)
    centres, bases = (x.split([heads, kv_heads], 1) for x in backend.pca_basis(samples, others))
    q_order = backend.bisect(backend.project(q, centres[0], bases[0]), natural[0], block_q)
    k_order = backend.bisect(backend.project(k, centres[1], bases[1]), natural[1][:, :, :skippable], block_k)
    choices = [natural, (q_order, torch.cat([k_order, natural[1][:, :, skippable:]], 2))]
    return [*choices, kept_last(queries.cubes, keys.cubes)] if len(queries.cubes) and len(keys.cubes) else choices


def _sinks_and_outliers(
    backend: KernelSet, inputs: HeadChunkInputs, k_sample: Tensor, q_sample: Tensor, keys: Tokens, count: int
) -> Tensor:
    """Marks `count` keys that a block's mean would lose: those that draw the most softmax, and the most unusual."""
    probes = q_sample[:, :, :: PLAN_ROWS // PROBES].float() * (inputs.scale * LOG2_E)
    mass, leverage = backend.mass_and_leverage(inputs.k, k_sample, probes)
    if inputs.bias is not None:
        mass, leverage = mass * inputs.bias.exp2(), leverage.masked_fill_(inputs.bias == -math.inf, 0)
    protected = keys.protected.long()
    sinks = mass.index_fill_(2, protected, -1).topk(SINKS, sorted=False).indices
    kept = leverage.index_fill_(2, protected, -1).scatter_(2, sinks, math.inf).topk(count, sorted=False).indices
    return torch.zeros_like(mass, dtype=torch.uint8).scatter_(2, kept, 1)


def _part_to_try(orders: Orders, sparsity: SparsityConfig, keys: Tokens, skippable: int, key_step: int) -> Orders:
    """Some whole blocks of queries, every few of the keys that may be skipped, and all the other keys."""
    (q_order, k_order), block = orders, sparsity.block_size[0]
    if blocks := q_order.shape[2] // block:
        q_order = q_order[:, :, : blocks * block].unflatten(2, (blocks, block))
        q_order = q_order[:, :, :: cdiv(blocks, TRIAL_BLOCKS)].flatten(2)
    protected = keys.protected.expand(*k_order.shape[:2], -1)
    return q_order.contiguous(), torch.cat(
        [k_order[:, :, :skippable:key_step], k_order[:, :, skippable:], protected], 2
    )


def _best_kind(
    backend: KernelSet,
    inputs: HeadChunkInputs,
    sparsity: SparsityConfig,
    mode: Mode,
    parts: list[Orders],
    protected: int,
) -> Tensor:
    """For each k/v head, by the error that the guard finds on each part, against dense attention to that part."""
    sparsity = replace(sparsity, protected=(), protected_keys=((0, protected),), grid=None)
    tables = block_tables(sparsity, parts[0][0].shape[2], parts[0][1].shape[2], inputs.q.device)
    inputs = inputs._replace(quantized=None)
    stats, errors = backend.channel_stats(inputs.q, inputs.k, inputs.v, inputs.bias, True), []

    def error_of(inputs: HeadChunkInputs) -> Tensor:
        prepared = prepare(backend, inputs, mode, sparsity.block_size, clustered.MOMENTS, stats)
        operands, moments = prepared.operands._replace(tables=tables), prepared.moments
        audit = Audit(
            *backend.attend_audit_rows(operands), moments.v_mean, moments.log_weight, stats.v_mean, stats.v_scale
        )
        return backend.guard(operands, *clustered.rank(backend, inputs, prepared, sparsity), audit, 0.0).error

    for q_order, k_order in parts:
        errors.append(error_of(inputs._replace(q_order=q_order, k_order=k_order)))
    errors[CLUSTERED] *= LOCAL_MARGIN
    # `Tensor.sum` picks its order of adding by the whole shape, which would tie heads together.
    first, *others = torch.stack(errors).square().unflatten(2, (inputs.k.shape[1], -1)).unbind(3)
    return sum(others, first).argmin(0)
