"""The entry point. `_run_chunk` is the whole path of a call: prepare, rank, audit, guard, attend, finish."""

import math
from dataclasses import replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..device.ladder import resolve_auto
from ..spec.call import USUAL, Call, Execution, Result, SparseStats
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Audit, BlockTables, Keys, Operands, Queries
from ..spec.precision import Mode
from ..spec.sparsity import SparsityConfig
from . import chunking
from .backend import KernelSet, backend_for, on_device
from .chunking import HeadChunk
from .inputs import HeadChunkInputs, in_key_order, inputs_by_chunk
from .methods import METHODS
from .orders import orders_for
from .planner import make_plan
from .prepare import Prepared, given_queries, in_place, prepare, prepare_sink
from .tables import block_tables


def run(call: Call, execution: Execution = USUAL) -> Result:
    """Runs a call that `device.support` has accepted."""
    call, sparsity = resolve_auto(call), call.sparsity
    if sparsity is not None and sparsity.needs_plan and (call.plan is None or call.plan.q_order is None):
        call = replace(call, plan=make_plan(call, execution))
    result, orders = _empty_result(call), orders_for(call)
    tables = None if sparsity is None else block_tables(sparsity, call.q.shape[2], call.k.shape[2], call.q.device)
    backend = backend_for(call, execution)
    block_size = call.block_size or (128, 64 if call.mode.pv == torch.int8 else 128)
    options = Options(call.mode, sparsity, block_size, call.causal, call.normalize, call.is_audited)
    with on_device(call.q.device):
        for chunk, inputs in inputs_by_chunk(call, chunking.for_attending(call, execution), orders):
            sink = call.sink and prepare_sink(inputs, call.sink, chunk, block_size)
            pattern = call.pattern and torch.where(chunk.of_q(call.pattern.kept), math.inf, 0.0).float().contiguous()
            config = backend.replayed(
                _run_chunk, backend, options, inputs, tables, sink, pattern, _part_of(result, chunk)
            )
    return result._replace(config=config)


class Options(NamedTuple):
    mode: Mode
    sparsity: SparsityConfig | None
    block_size: tuple[int, int]
    causal: bool
    normalize: bool
    is_audited: bool


def _run_chunk(
    backend: KernelSet,
    options: Options,
    inputs: HeadChunkInputs,
    tables: BlockTables | None,
    sink: Prepared | None,
    pattern: Tensor | None,
    result: Result,
) -> KernelConfig | None:
    """`result` is this chunk's part."""
    sparsity, block_size = options.sparsity, options.block_size
    if sink is not None:
        prepared = sink
    elif sparsity is None:
        prepared = prepare(backend, inputs, options.mode, block_size)
    else:
        moments = METHODS[sparsity.method].MOMENTS | ({"v_mean"} if options.is_audited else set())
        prepared = prepare(backend, inputs, options.mode, block_size, moments)
    operands = prepared.operands._replace(causal=options.causal, normalize=options.normalize, tables=tables)

    audit = guarded = None
    if sparsity is not None:
        scores, tail = METHODS[sparsity.method].rank(backend, inputs, prepared, sparsity)
        if options.is_audited:
            audit = _audit(backend, inputs, prepared, tables)
        if tail is None and not sparsity.limit:
            operands = operands._replace(lookup=backend.select(scores, tables))
        else:
            guarded = backend.guard(operands, scores, tail, audit, sparsity.limit)
            operands = operands._replace(
                lookup=guarded.lookup, extra_kv=tail and tail.keys, tail_terms=guarded.tail_terms
            )
    elif pattern is not None:
        operands = operands._replace(lookup=backend.select(pattern, None))

    if inputs.quantized is not None:
        operands = operands._replace(q=given_queries(operands.q, inputs.quantized[0]))
    aux = backend.attend(operands, result.out, result.lse is not None)
    if prepared.stats is not None:
        backend.finish(operands, prepared.stats.non_finite, audit, guarded, result.out, aux.lse, result.stats)
    if result.lse is not None and aux.lse is not None:
        result.lse.copy_(aux.lse if inputs.bias_offset is None else aux.lse + inputs.bias_offset)
    if result.row_sum is not None and aux.row_sum is not None:
        result.row_sum.copy_(aux.row_sum)
    return aux.config


def _audit(backend: KernelSet, inputs: HeadChunkInputs, prepared: Prepared, tables: BlockTables | None) -> Audit:
    """Attends the audit's rows on the 16-bit inputs, so that the error includes 8-bit rounding."""
    assert prepared.stats is not None
    operands, moments = prepared.operands, prepared.moments
    bias = None if inputs.bias is None else in_key_order(inputs.bias, inputs.k.shape[1], None, operands.block_size[1])
    keys = Keys(in_place(inputs.k), in_place(inputs.v), bias)
    exact = Operands(Queries(inputs.q, inputs.q_order), keys, operands.scale, operands.block_size, tables=tables)
    return Audit(
        *backend.attend_audit_rows(exact),
        moments.v_mean,
        moments.log_weight,
        prepared.stats.v_mean,
        prepared.stats.v_scale,
    )


def _part_of(result: Result, chunk: HeadChunk) -> Result:
    lse, row_sum = (x if x is None else chunk.of_q(x) for x in (result.lse, result.row_sum))
    stats = result.stats and SparseStats._make(x if x is None else chunk.of_q(x) for x in result.stats)
    return Result(chunk.of_q(result.out), lse, stats, row_sum)


def _empty_result(call: Call) -> Result:
    q, sparsity, stats = call.q, call.sparsity, None
    batch, heads, q_len, head_dim = q.shape
    if sparsity is not None:
        density, error, level, expected = q.new_empty(4, batch, heads, dtype=torch.float32)
        is_guarded = sparsity.needs_plan or sparsity.limit
        stats = SparseStats(density, error if call.is_audited else None, level, expected if is_guarded else None)
    out = q.new_empty(batch, q_len, heads, head_dim, dtype=call.v.dtype if call.normalize else torch.float32)
    lse = q.new_empty(batch, heads, q_len, dtype=torch.float32) if call.return_lse else None
    row_sum = None if call.normalize else q.new_empty(batch, heads, q_len, dtype=torch.float32)
    return Result(out.transpose(1, 2), lse, stats, row_sum)
