"""The audit's launches. All levels are scored on the device, so nothing waits for the CPU to choose one."""

import torch

from ..spec.constants import AUDIT_PARTS, CORRECTION_GROUP
from ..spec.operands import AuditResult, Operands, Ranking, audit_rows_per_block, cdiv, guard_counts, padded_width
from .audit_reduce import ROWS, finalize, reduce_errors
from .audit_rows import AuditWorkspace, attend_sample
from .launch import launcher
from .pack import storage_type


def audit(exact: Operands, operands: Operands, ranking: Ranking, limit: float) -> AuditResult:
    scores, head_dim, has_tail = ranking.scores, exact.q.values.shape[3], operands.extra_kv is not None
    batch, heads, q_blocks, key_blocks = scores.shape
    per_block = audit_rows_per_block(operands.q.length, operands.block_size[0])
    batch_heads, rows, width = batch * heads, q_blocks * per_block, padded_width(head_dim)
    tiles, groups = cdiv(rows, ROWS.value), cdiv(q_blocks, CORRECTION_GROUP)
    all_passes = 1 + (len(guard_counts(ranking.kept, key_blocks)) if limit else 1)
    workspace = AuditWorkspace(
        scores.new_empty(batch_heads, all_passes, AUDIT_PARTS, rows, width, dtype=storage_type(torch.bfloat16, scores)),
        scores.new_empty(batch_heads, all_passes, AUDIT_PARTS, rows),
        scores.new_empty(batch_heads, all_passes, tiles, 4),
    )
    attend_sample(exact, None, workspace, range(1), limit)
    # Most heads hold the limit at the first level, and leave the second round at once.
    for passes in filter(None, (range(1, 2), range(2, all_passes))):
        attend_sample(operands, ranking, workspace, passes, limit)
        launcher(reduce_errors, batch_heads * len(passes) * tiles)(
            *workspace, limit, passes.start, len(passes), all_passes, rows, WIDTH=width, HAS_TAIL=has_tail
        )
    audited = AuditResult(
        scores.new_empty(batch, heads, dtype=torch.int32),
        scores.new_empty(batch, heads),
        scores.new_empty(batch, heads),
        scores.new_empty(batch, heads, groups, head_dim) if has_tail else None,
    )
    launcher(finalize, batch_heads * groups)(
        *workspace, *audited, limit, all_passes, rows, CORRECTION_GROUP * per_block, HEAD_DIM=head_dim, WIDTH=width
    )
    return audited
