"""The pipeline's entry point. `_run_chunk` is the whole path of a call: prepare, rank, audit, select, attend."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..spec.call import USUAL, Call, Execution, Result, SparseStats
from ..spec.kernel_config import KernelConfig
from ..spec.operands import AuditResult, Keys, Operands, Packed, PackSpec, Ranking, cdiv
from . import chunking
from .backend import KernelSet, backend_for, on_device
from .chunking import HeadChunk
from .planner import make_plan
from .prepare import HeadChunkInputs, in_key_order, inputs_by_chunk, prepare, prepare_sink
from .ranking import moments_for, protect_queries, rank

DENSE_BLOCK = (128, 128)


def run(call: Call, execution: Execution = USUAL) -> Result:
    """Runs a call that `device.support` has accepted."""
    if call.sparsity is not None and call.sparsity.needs_plan and (call.plan is None or call.plan.q_order is None):
        call = replace(call, plan=make_plan(call, execution))
    result, backend = _empty_result(call), backend_for(call, execution)
    with on_device(call.q.device):
        for chunk, inputs in inputs_by_chunk(call, chunking.for_attending(call, execution)):
            config = _run_chunk(backend, call, chunk, inputs, result)
    return result._replace(config=config)


def _run_chunk(
    backend: KernelSet, call: Call, chunk: HeadChunk, inputs: HeadChunkInputs, result: Result
) -> KernelConfig | None:
    """Writes one chunk of heads into `result`."""
    sparsity, block_size = call.sparsity, call.block_size or DENSE_BLOCK
    if call.sink is not None:
        operands = prepare_sink(backend, inputs, call.sink, chunk, block_size)
    else:
        operands = prepare(backend, inputs, call.mode, block_size, moments_for(sparsity), for_lse=call.return_lse)

    if sparsity is not None:
        operands, ranking = rank(backend, operands, sparsity)
        protect_queries(ranking, sparsity, operands.q.length)
        audited = audit(backend, inputs, operands, ranking, sparsity.limit) if call.is_audited else None
        operands = select(backend, operands, ranking, audited, longest_first=bool(sparsity.protected))
        _write_stats(result, chunk, operands, audited)
    elif call.pattern is not None:
        given = Ranking(torch.where(chunk.of_q(call.pattern.kept), math.inf, 0.0).float(), kept=0)
        operands = select(backend, operands, given, None, longest_first=False)

    operands = operands._replace(causal=call.causal, normalize=call.normalize)
    aux = backend.attend(operands, chunk.of_q(result.out), call.return_lse)
    if result.lse is not None and aux.lse is not None:
        chunk.of_q(result.lse).copy_(_lse_of_given_keys(aux.lse, inputs, operands))
    if result.row_sum is not None and aux.row_sum is not None:
        chunk.of_q(result.row_sum).copy_(aux.row_sum)
    return aux.config


def audit(
    backend: KernelSet, inputs: HeadChunkInputs, operands: Operands, ranking: Ranking, limit: float
) -> AuditResult:
    """Compares a sample of rows with exact attention on the 16-bit inputs, so the error includes 8-bit rounding."""
    block = operands.block_size[1]
    bias = None if inputs.bias is None else in_key_order(inputs.bias, inputs.k.shape[1], None, block)
    k, v = (backend.pack(x, PackSpec(block, x.dtype)) for x in (inputs.k, inputs.v))
    q = Packed(inputs.q, operands.q.length, inputs.q.dtype)
    exact = Operands(q, Keys(k, v, bias), operands.scale, operands.block_size, q_order=operands.q_order)
    return backend.audit(exact, operands, ranking, limit)


def select(
    backend: KernelSet, operands: Operands, ranking: Ranking, audited: AuditResult | None, *, longest_first: bool
) -> Operands:
    """Adds the lookup table of the kept blocks."""
    lookup = backend.select_and_mask_tail(ranking, audited, operands.extra_kv and operands.extra_kv.bias)
    # A protected query block takes ten times as long as the others. If it started last, it would run on alone.
    tile_order = lookup.counts.flatten().argsort(descending=True, stable=True) if longest_first else None
    return operands._replace(lookup=lookup, correction=audited.correction if audited else None, tile_order=tile_order)


def _empty_result(call: Call) -> Result:
    q, stats = call.q, None
    batch, heads, q_len, head_dim = q.shape
    if call.sparsity is not None:
        density, error, guard_level = q.new_zeros(3, batch, heads, dtype=torch.float32)
        stats = SparseStats(density, error if call.is_audited else None, guard_level)
    out = q.new_empty(batch, q_len, heads, head_dim, dtype=call.v.dtype if call.normalize else torch.float32)
    lse, row_sum = (
        q.new_empty(batch, heads, q_len, dtype=torch.float32) if wanted else None
        for wanted in (call.return_lse, not call.normalize)
    )
    return Result(out.transpose(1, 2), lse, stats, row_sum)


def _write_stats(result: Result, chunk: HeadChunk, operands: Operands, audited: AuditResult | None) -> None:
    assert result.stats is not None and operands.lookup is not None
    counts, key_blocks = operands.lookup.counts, cdiv(operands.keys.k.length, operands.block_size[1])
    torch.div(counts.sum(2), counts.shape[2] * key_blocks, out=chunk.of_q(result.stats.density))
    if audited is not None and result.stats.error is not None:
        chunk.of_q(result.stats.error).copy_(audited.error)
        chunk.of_q(result.stats.guard_level).copy_(audited.guard_level)


def _lse_of_given_keys(lse: Tensor, inputs: HeadChunkInputs, operands: Operands) -> Tensor:
    """Adds back what was subtracted from each row's logits: its product with the mean key, and the bias's offset."""
    if operands.q.lse_correction is not None:
        lost = inputs.scale * operands.q.lse_correction[:, :, : lse.shape[2]]
        lse = lse + lost if operands.q_order is None else lse.scatter_add(2, operands.q_order.long(), lost)
    return lse if inputs.bias_offset is None else lse + inputs.bias_offset
