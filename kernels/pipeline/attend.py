"""Runs a call that `support` has accepted: for each group of heads, pack, choose blocks, and walk them."""

import math

import torch
from torch import Tensor

from ..spec.call import Call, Findings, Result
from ..spec.kernel_config import Rung
from ..spec.operands import Keys, Operands, Packed, Ranking, Recipe, Verdict, blocks_in
from ..spec.sparsity import Plan
from . import chunking
from .backend import Backend, backend_for, on_device
from .chunking import Group
from .planner import make_plan
from .prepare import Inputs, Moments, in_key_order, inputs_by_group, prepare, prepare_sink
from .ranking import protect_queries, rank

DENSE_BLOCK = (128, 128)


def run(call: Call) -> Result:
    q = call.q
    batch, heads, q_len, head_dim = q.shape
    plan = call.sparsity if isinstance(call.sparsity, Plan) else None
    if call.request is not None and call.request.needs_plan and (plan is None or plan.q_order is None):
        plan = make_plan(call)
    findings = None
    if call.request is not None:
        density, error, raised = q.new_zeros(3, batch, heads, dtype=torch.float32)
        findings = Findings(density, error if call.is_audited else None, raised)
    out = q.new_empty(batch, q_len, heads, head_dim, dtype=call.v.dtype if call.normalize else torch.float32)
    lse, row_sum = (
        q.new_empty(batch, heads, q_len, dtype=torch.float32) if wanted else None
        for wanted in (call.return_lse, not call.normalize)
    )
    result = Result(out.transpose(1, 2), lse, findings, row_sum)
    backend = backend_for(call)
    with on_device(q.device):
        for group, inputs in inputs_by_group(call, chunking.for_attending(call), plan):
            rung = _run_group(backend, call, group, inputs, result)
    return result._replace(rung=rung)


def _run_group(backend: Backend, call: Call, group: Group, inputs: Inputs, result: Result) -> Rung | None:
    if result.findings is not None:
        operands = _choose_blocks(backend, call, group, inputs, result.findings)
    elif call.sink is not None:
        operands = prepare_sink(backend, inputs, call.sink, group, DENSE_BLOCK)
    else:
        block_size = call.block_size or DENSE_BLOCK
        operands = prepare(backend, inputs, call.mode, block_size, Moments(), for_lse=call.return_lse)
        if call.pattern is not None:
            given = Ranking(torch.where(group.of_q(call.pattern.kept), math.inf, 0.0).float(), kept=0)
            operands = operands._replace(lookup=backend.select(given, None, None))
    operands = operands._replace(causal=call.causal, normalize=call.normalize)
    lse, row_sum, rung = backend.attend(operands, group.of_q(result.out), call.return_lse)
    if result.lse is not None:
        group.of_q(result.lse).copy_(_lse_of_given_keys(lse, inputs, operands))
    if result.row_sum is not None:
        group.of_q(result.row_sum).copy_(row_sum)
    return rung


def _choose_blocks(backend: Backend, call: Call, group: Group, inputs: Inputs, findings: Findings) -> Operands:
    sparsity = call.request
    assert sparsity is not None
    operands, ranking = rank(backend, inputs, call.mode, sparsity, for_lse=call.return_lse)
    protect_queries(ranking, sparsity, operands.q.length)
    verdict = None
    if findings.error is not None:
        verdict = audit(backend, inputs, operands, ranking, sparsity.limit)
        group.of_q(findings.error).copy_(verdict.error)
        group.of_q(findings.raised).copy_(verdict.level)
    lookup = backend.select(ranking, verdict, operands.extra and operands.extra.bias)
    all_blocks = lookup.counts.shape[2] * blocks_in(inputs.k.shape[2], sparsity.block_size[1])
    torch.div(lookup.counts.sum(2), all_blocks, out=group.of_q(findings.density))
    # Begun last, a protected query block would run on alone for ten times as long as the others take.
    turns = lookup.counts.flatten().argsort(descending=True, stable=True) if sparsity.protected else None
    return operands._replace(lookup=lookup, correction=verdict and verdict.correction, turns=turns)


def _lse_of_given_keys(lse: Tensor, inputs: Inputs, operands: Operands) -> Tensor:
    """Gives back what centring the keys and the bias took off."""
    if operands.q.products is not None:
        lost = inputs.scale * operands.q.products[:, :, : lse.shape[2]]
        lse = lse + lost if operands.q_order is None else lse.scatter_add(2, operands.q_order.long(), lost)
    return lse if inputs.bias_offset is None else lse + inputs.bias_offset


def audit(backend: Backend, inputs: Inputs, operands: Operands, ranking: Ranking, limit: float) -> Verdict:
    """The truth comes from the inputs themselves, so the error includes that of 8-bit products."""
    block = operands.block_size[1]
    bias = None if inputs.bias is None else in_key_order(inputs.bias, inputs.k.shape[1], None, block)
    k, v = (backend.pack(x, Recipe(block, x.dtype)) for x in (inputs.k, inputs.v))
    q = Packed(inputs.q, operands.q.length, inputs.q.dtype)
    exact = Operands(q, Keys(k, v, bias), operands.scale, operands.block_size, q_order=operands.q_order)
    return backend.audit(exact, operands, ranking, limit)
