"""One chunk of heads in four steps: pack, choose, attend, audit. Only kernels run here, so it can be replayed."""

import itertools
from collections.abc import Iterator

import torch

from ..spec.call import SparseStats
from ..spec.constants import AUDIT_PARTS, DENSE_PARTS, TRIES
from ..spec.kernel_config import KernelConfig
from ..spec.operands import Audit, Keys, Operands, Outputs, Queries, padded_width
from .backend import KernelSet
from .inputs import ChunkInputs
from .methods import METHODS
from .options import Options
from .pack import Packing, pack


def run_chunk(
    backend: KernelSet, options: Options, inputs: ChunkInputs, outputs: Outputs, stats: SparseStats | None
) -> KernelConfig | None:
    """Writes `outputs` and `stats`, which are the caller's. Returns the main loop's config, where Triton ran it."""
    packing = pack(backend, options, inputs)
    audit, dense_slots = None, inputs.tables.dense_blocks * options.block_size[0] if inputs.tables else 0
    if inputs.tables:  # even with no dense block, so that one compiled kernel serves all
        outputs = _with_dense(outputs, inputs, DENSE_PARTS, max(1, dense_slots))
    limit = options.sparsity.limit if options.sparsity else 0.0
    for this_round, operands in enumerate(choose(backend, options, inputs, packing)):
        config = backend.attend(operands, outputs, this_round)
        if options.is_audited and audit is None:
            audit = start_audit(backend, options, inputs, packing._replace(operands=operands), outputs)
        if stats is not None:
            backend.judge(operands, outputs, audit, limit, stats, this_round)
    if dense_slots:
        backend.join_dense(packing.operands, outputs)
    if packing.stats is not None:
        backend.restore_non_finite(packing.operands, packing.stats.non_finite, outputs)
    return config


def choose(backend: KernelSet, options: Options, inputs: ChunkInputs, packing: Packing) -> Iterator[Operands]:
    """The operands of each round. Keys are chosen as a round begins, so that the last round's audit counts."""
    operands, sparsity = packing.operands, options.sparsity
    if sparsity is None:
        yield operands if inputs.scores is None else operands._replace(lookup=backend.select(operands, inputs.scores))
        return
    choices = METHODS[sparsity.method].choices(backend, inputs, packing)
    for operands in itertools.islice(choices, TRIES if sparsity.limit else 1):
        yield operands
    if sparsity.limit:  # a head that is still over the limit is dense now, and has nothing to choose
        yield operands


def start_audit(backend: KernelSet, options: Options, inputs: ChunkInputs, packing: Packing, outputs: Outputs) -> Audit:
    """Draws rows once the first round has told their risks, and attends them over all keys.

    If the call checks its rounding, they are attended on the 16-bit inputs too.
    """
    operands, stats, keys, tables, exact = packing.operands, packing.stats, packing.keys, inputs.tables, Outputs(None)
    assert stats is not None and tables is not None
    tokens, weights = backend.draw_rows(operands.q, packing.queries, tables, inputs.history)
    rows = tables.audit_rows
    blocks, dense = rows // options.block_size[0], _with_dense(outputs, inputs, AUDIT_PARTS, rows)
    tables = tables._replace(launch_order=tables.all_keys, slots=rows, dense_blocks=blocks, sparse_blocks=0)
    backend.attend(operands._replace(q=operands.q._replace(order=tokens), tables=tables), dense)
    if options.checks_rounding:
        assert inputs.unpacked_k is not None and inputs.unpacked_v is not None
        q, exact = Queries(inputs.q, options.logit_scale, tokens), _with_dense(exact, inputs, AUDIT_PARTS, rows)
        backend.attend(Operands(q, Keys(inputs.unpacked_k, inputs.unpacked_v, inputs.bias), (128, 128)), exact)
    assert dense.dense is not None and dense.dense_lse is not None
    return Audit(
        tokens, weights, dense.dense, dense.dense_lse, exact.dense, exact.dense_lse, inputs.history, keys.v_mean,
        keys.log_weight, stats.v_scale,
    )  # fmt: skip


def _with_dense(outputs: Outputs, inputs: ChunkInputs, parts: int, slots: int) -> Outputs:
    batch, heads, _, head_dim = inputs.q.shape
    lse = inputs.q.new_empty(batch, heads, parts, slots, dtype=torch.float32)
    return outputs._replace(dense=lse.new_empty(*lse.shape, padded_width(head_dim)), dense_lse=lse)
