"""Runs a call that `support` has accepted: for each group of heads, pack, choose blocks, and walk them."""

import contextlib

import torch
from torch import Tensor

from .backend import Backend, backend_for
from .call import Call, Result
from .groups import Group, head_groups, scratch_budget
from .masks import KeyBias, key_bias
from .methods import sla
from .operands import Lookup, Operands, blocks_in, padded_width
from .prepare import Inputs, Moments, prepare

DENSE_BLOCK = (128, 128)


def run(call: Call) -> Result:
    q, k = call.q, call.k
    batch, heads, q_len, head_dim = q.shape
    result = Result(
        q.new_empty(batch, q_len, heads, head_dim).transpose(1, 2),
        q.new_empty(batch, heads, q_len, dtype=torch.float32) if call.return_lse else None,
        None if call.block_size is None else q.new_empty(batch, heads, dtype=torch.float32),
    )
    backend = backend_for(call)
    # Triton launches on the current device, whatever the tensors'.
    with torch.cuda.device(q.device) if q.is_cuda else contextlib.nullcontext(), torch.autocast("cpu", enabled=False):
        bias = None if call.mask is None else key_bias(call.mask, batch, k.shape[2], call.causal)
        fitting = scratch_budget(q) // _scratch_per_kv_head(call)
        for group in head_groups(q, k, fitting, unshared=bias is not None and bias.values.shape[1] > 1):
            _run_group(backend, call, bias, group, result)
    return result


def _run_group(backend: Backend, call: Call, bias: KeyBias | None, group: Group, result: Result) -> None:
    group_bias = None if bias is None else group.of_q(bias.values)
    inputs = Inputs(group.of_q(call.q), group.of_kv(call.k), group.of_kv(call.v), group_bias, call.softmax_scale)
    moments = Moments() if call.sparsity is None else sla.MOMENTS
    operands = prepare(backend, inputs, call.mode, call.block_size or DENSE_BLOCK, moments, for_lse=call.return_lse)
    lookup = _choose_blocks(backend, call, group, operands)
    lse = backend.attend(operands._replace(causal=call.causal, lookup=lookup), group.of_q(result.out), call.return_lse)
    if result.lse is not None:
        if operands.q.products is not None:
            lse += inputs.scale * operands.q.products[:, :, : lse.shape[2]]
        group.of_q(result.lse).copy_(lse if bias is None else lse + group.of_q(bias.offset))
    if result.density is not None and lookup is not None:
        all_blocks = lookup.counts.shape[2] * blocks_in(inputs.k.shape[2], operands.block_size[1])
        torch.div(lookup.counts.sum(2), all_blocks, out=group.of_q(result.density))


def _choose_blocks(backend: Backend, call: Call, group: Group, operands: Operands) -> Lookup | None:
    if call.pattern is not None:
        ranks, count, width = (~group.of_q(call.pattern.kept)).int(), 1, call.pattern.kept.shape[3]
    elif call.sparsity is not None:
        ranks = _ranks(sla.block_scores(backend, operands))
        count = width = sla.kept_count(call.sparsity.density, ranks.shape[3])
    else:
        return None
    return backend.select(ranks, ranks.new_full(ranks.shape[:3], count), width)


def _ranks(scores: Tensor) -> Tensor:
    """Each block's place in its row, from 0 for the highest score. Of equal scores the earlier block wins."""
    best_first = scores.argsort(dim=3, descending=True, stable=True)
    places = torch.arange(scores.shape[3], dtype=torch.int32, device=scores.device).expand_as(scores)
    return torch.empty_like(scores, dtype=torch.int32).scatter_(3, best_first, places)


def _scratch_per_kv_head(call: Call) -> int:
    """An upper estimate, in bytes."""
    (_, heads, q_len, head_dim), (_, kv_heads, kv_len, _) = call.q.shape, call.k.shape
    sharing, mode = heads // kv_heads, call.mode
    qk_bytes, v_bytes = (dtype.itemsize if dtype else 2 for dtype in (mode.qk, mode.pv))
    packed = padded_width(head_dim) * (qk_bytes * (sharing * q_len + kv_len) + v_bytes * kv_len)
    if call.block_size is None:
        return packed
    return packed + 24 * sharing * blocks_in(q_len, call.block_size[0]) * blocks_in(kv_len, call.block_size[1])
