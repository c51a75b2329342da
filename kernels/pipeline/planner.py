"""Orders a call's tokens for the clustered method. All of it runs on the device, and no head depends on another."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..spec.call import USUAL, Call, Execution
from ..spec.constants import LOG2_E, PLAN_ROWS
from ..spec.layout import for_heads, spread_rows, take_rows
from ..spec.operands import Keys, Operands, PackSpec, cdiv
from ..spec.precision import MODES
from ..spec.spans import clipped, total
from ..spec.sparsity import Plan, SparsityConfig
from . import chunking
from .backend import KernelSet, backend_for, on_device
from .methods.clustered import leading_blocks
from .prepare import HeadChunkInputs, in_key_order, inputs_by_chunk, prepare
from .ranking import moments_for, rank

PROBES, PROBE_BLOCK = 256, (64, 128)  # the queries that find the heavy keys
SINK_SPREAD = 1 / 16  # a sink draws this much of its mass, or more, from each of the four blocks of probes
TRIAL_BLOCKS, TRIAL_KEY_STEP = 64, 2  # an order is tried on so many query blocks, and one key in so many
MANY_KEYS = 8192  # fewer are all tried
NATURAL_MARGIN = (
    0.35  # the natural order needs this share of the error: one that wins a call narrowly gives a worse clip
)
PROTECTED, HEAVY, OTHER = range(3)


def make_plan(call: Call, execution: Execution = USUAL) -> Plan:
    sparsity = call.sparsity
    assert sparsity is not None
    if not sparsity.needs_plan:
        return Plan(sparsity)
    call = replace(call, plan=None)
    backend = backend_for(call, execution)
    q_order, k_order, q_natural, k_natural = (
        x.new_empty(x.shape[:3], dtype=torch.int32) for x in (call.q, call.k, call.q, call.k)
    )
    with on_device(call.q.device):
        # Ordering is many short launches on little memory, so it takes larger chunks than the trials.
        for chunk, inputs in inputs_by_chunk(call, chunking.for_ordering(call, execution)):
            places = chunk.of_q(q_order), chunk.of_kv(k_order), chunk.of_q(q_natural), chunk.of_kv(k_natural)
            for place, order in zip(places, _both_orders(backend, inputs, sparsity), strict=True):
                place.copy_(order)
        trial_len = min(call.q.shape[2], TRIAL_BLOCKS * sparsity.block_size[0])
        for chunk, inputs in inputs_by_chunk(call, chunking.for_trials(call, execution, trial_len)):
            clustered, natural = (
                (chunk.of_q(q_order), chunk.of_kv(k_order)),
                (chunk.of_q(q_natural), chunk.of_kv(k_natural)),
            )
            errors = [_squared_error(backend, inputs, sparsity, *orders) for orders in (natural, clustered)]
            better = (errors[0] < NATURAL_MARGIN**2 * errors[1])[..., None]
            for kept, other in zip(clustered, natural, strict=True):
                torch.where(for_heads(better, kept.shape[1]), other, kept, out=kept)
    return Plan(sparsity, q_order, k_order)


def _both_orders(
    backend: KernelSet, inputs: HeadChunkInputs, sparsity: SparsityConfig
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Queries and keys clustered, then both in their natural order but for the protected tokens and the sinks."""
    q, k, (block_q, block_k) = inputs.q, inputs.k, sparsity.block_size
    (_, heads, q_len, _), (_, kv_heads, kv_len, _) = q.shape, k.shape
    q_rows = spread_rows(PLAN_ROWS, q_len, q.device)
    q_sample = mixed_sample = q[:, :, q_rows]
    if heads > kv_heads:  # the heads that share these keys take turns
        index = torch.arange(PLAN_ROWS, device=q.device)
        mixed_sample = q_sample.unflatten(1, (kv_heads, -1))[:, :, index // 4 % (heads // kv_heads), index]

    first_q = cdiv(total(clipped(sparsity.protected, q_len)), block_q) * block_q
    first_k = leading_blocks(sparsity, kv_len) * block_k
    mass, least = _softmax_mass(backend, inputs, mixed_sample[:, :, :: PLAN_ROWS // PROBES])
    is_sink = least > SINK_SPREAD * mass
    for start, stop in sparsity.protected:
        mass[..., start:stop] = math.inf
    heaviest = mass.argsort(dim=2, descending=True, stable=True)[..., :first_k]
    kinds = torch.full_like(mass, OTHER, dtype=torch.uint8).scatter_(2, heaviest, HEAVY)
    # Only sinks leave the natural order. A local head's other heavy keys are just the probes' neighbours, and moving
    # them away from their own queries would cause most of its error.
    k_natural, heavy_first = _in_place(kinds.where(is_sink, OTHER), sparsity), _in_place(kinds, sparsity)
    if q_len == kv_len:  # queries follow the keys, so that a token and its own key share a block
        q_natural = for_heads(k_natural, heads)
    else:
        q_natural = _in_place(q.new_full(q.shape[:3], OTHER, dtype=torch.uint8), sparsity)
    if first_k >= kv_len:
        return q_natural, k_natural, q_natural, k_natural

    k_rows = heavy_first[:, :, first_k + spread_rows(PLAN_ROWS, kv_len - first_k, k.device)]
    k_sample = take_rows(k, k_rows)
    if inputs.bias is not None:
        k_sample.masked_fill_(take_rows(inputs.bias.expand(k.shape[:3])[..., None], k_rows) == -math.inf, 0)
    samples, others = torch.cat([q_sample, k_sample], 1), torch.cat([for_heads(k_sample, heads), mixed_sample], 1)
    centres, bases = (x.split([heads, kv_heads], 1) for x in backend.pca_basis(samples, others))
    q_order = backend.bisect(backend.project(q, centres[0], bases[0]), q_natural, first_q, block_q)
    k_order = backend.bisect(backend.project(k, centres[1], bases[1]), heavy_first, first_k, block_k)
    return q_order, k_order, q_natural, k_natural


def _softmax_mass(backend: KernelSet, inputs: HeadChunkInputs, probes: Tensor) -> tuple[Tensor, Tensor]:
    """Each key's softmax mass over all the probes, and its least mass in any one block of probes.

    A few keys that draw much (sinks) would vanish in a block's mean.
    """
    k, (block_q, block_k) = inputs.k, PROBE_BLOCK
    bias = None if inputs.bias is None else in_key_order(inputs.bias, k.shape[1], None, block_k)
    queries, keys = backend.pack(probes, PackSpec(block_q, k.dtype)), backend.pack(k, PackSpec(block_k, k.dtype))
    block_mass = backend.block_mass(Operands(queries, Keys(keys, keys, bias), inputs.scale * LOG2_E, PROBE_BLOCK))
    block_mass = block_mass[..., : k.shape[2]]
    return _sum_in_order(block_mass).nan_to_num_(0.0, 0.0), block_mass.amin(2)


def _in_place(kinds: Tensor, sparsity: SparsityConfig) -> Tensor:
    """The tokens by kind, and within a kind in their natural order."""
    for start, stop in sparsity.protected:
        kinds[..., start:stop] = PROTECTED
    return kinds.argsort(dim=2, stable=True).int()


def _squared_error(
    backend: KernelSet, inputs: HeadChunkInputs, sparsity: SparsityConfig, q_order: Tensor, k_order: Tensor
) -> Tensor:
    """Each k/v head's squared error under these orders, from an audit of part of its attention."""
    block = sparsity.block_size[0]
    first, whole = cdiv(total(clipped(sparsity.protected, q_order.shape[2])), block), q_order.shape[2] // block
    if first < whole:
        blocks = q_order[:, :, : whole * block].unflatten(2, (whole, block))
        q_order = blocks[:, :, first :: cdiv(whole - first, TRIAL_BLOCKS)].flatten(2)
    first = leading_blocks(sparsity, k_order.shape[2]) * sparsity.block_size[1]
    step = TRIAL_KEY_STEP if k_order.shape[2] >= MANY_KEYS else 1
    k_order = torch.cat([k_order[:, :, :first], k_order[:, :, first::step]], 2)
    inputs = inputs._replace(q_order=q_order.contiguous(), k_order=k_order)
    in_front = ((0, total(clipped(sparsity.protected, inputs.k.shape[2]))),)
    operands = prepare(backend, inputs, MODES["int8"], sparsity.block_size, moments_for(sparsity))
    operands, ranking = rank(backend, operands, replace(sparsity, protected=in_front))
    dense = operands._replace(extra_kv=None, q_order=None)
    error = backend.audit(dense, operands, ranking, 0.0).error
    return _sum_in_order(error.square().unflatten(1, (k_order.shape[1], -1)))


def _sum_in_order(x: Tensor) -> Tensor:
    """Sums over axis 2. `Tensor.sum` picks its order of adding by the whole shape, which would tie heads together."""
    first, *rest = x.unbind(2)
    return sum(rest, first)
