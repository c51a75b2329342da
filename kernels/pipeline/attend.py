"""The entry point: plans if it must, and runs a call's heads a few at a time. `steps` has what each chunk does."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..device.ladder import resolve_auto
from ..spec.call import USUAL, Call, Execution, Result, SparseStats, empty_stats
from ..spec.operands import Outputs
from . import chunking, steps
from .backend import backend_for, on_device
from .chunking import HeadChunk
from .inputs import ChunkInputs, chunks_of, with_unpacked
from .methods import window
from .options import options_of
from .orders import orders_for
from .planner import make_plan
from .tables import tables_for


def run(call: Call, execution: Execution = USUAL) -> Result:
    """Runs a call that `device.support` has accepted."""
    call, sparsity, q = resolve_auto(call), call.sparsity, call.q
    if sparsity is not None and sparsity.needs_plan and (call.plan is None or call.plan.q_order is None):
        call = replace(call, plan=make_plan(call, execution))
    result, options, backend = _empty_result(call), options_of(call), backend_for(call, execution)
    tables = tables_for(sparsity, q.shape[2], call.k.shape[2], q.device) if sparsity else None
    with on_device(q.device):
        for chunk, inputs, lse_offset in chunks_of(
            call, chunking.for_attending(call, options, execution), orders_for(call)
        ):
            history = None if call.history is None else chunk.of_q(call.history)
            inputs = with_unpacked(inputs._replace(tables=tables, history=history), call, options, chunk)
            inputs = inputs._replace(scores=_given_scores(call, chunk, inputs))
            stats = result.stats and SparseStats._make(x if x is None else chunk.of_q(x) for x in result.stats)
            # These two are made for the chunk, as a slice that starts at an odd address would compile a new kernel.
            lse, row_sum = (x if x is None else torch.empty_like(chunk.of_q(x)) for x in (result.lse, result.row_sum))
            outputs = Outputs(chunk.of_q(result.out), lse, row_sum)
            config = backend.replayed(steps.run_chunk, backend, options, inputs, outputs, stats)
            if result.lse is not None and lse is not None:
                chunk.of_q(result.lse).copy_(lse if lse_offset is None else lse + lse_offset)
            if result.row_sum is not None and row_sum is not None:
                chunk.of_q(result.row_sum).copy_(row_sum)
    return result._replace(config=config)


def _given_scores(call: Call, chunk: HeadChunk, inputs: ChunkInputs) -> Tensor | None:
    if call.pattern is not None:
        return torch.where(chunk.of_q(call.pattern.kept), math.inf, 0.0).float().contiguous()
    return window.scores(call.sparsity, inputs) if call.sparsity and call.sparsity.method == "window" else None


def _empty_result(call: Call) -> Result:
    q = call.q
    batch, heads, q_len, head_dim = q.shape
    out = q.new_empty(batch, q_len, heads, head_dim, dtype=call.v.dtype if call.normalize else torch.float32)
    lse = q.new_empty(batch, heads, q_len, dtype=torch.float32) if call.return_lse else None
    row_sum = None if call.normalize else q.new_empty(batch, heads, q_len, dtype=torch.float32)
    return Result(out.transpose(1, 2), lse, empty_stats(q, call.is_audited) if call.sparsity else None, row_sum)
