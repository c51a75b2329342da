"""The audit's launches. All levels are scored on the device, so nothing waits for the CPU to choose one."""

import torch

from ..spec.constants import AUDIT_PARTS, CORRECTION_GROUP
from ..spec.operands import Operands, Ranking, Verdict, audit_rows_per_block, blocks_in, guard_counts, padded_width
from .audit_reduce import ROWS, conclude, measure
from .audit_rows import Sheets, attend_sample
from .launch import launcher
from .pack import storage_type


def audit(exact: Operands, operands: Operands, ranking: Ranking, limit: float) -> Verdict:
    scores, head_dim, has_tail = ranking.scores, exact.q.values.shape[3], operands.extra is not None
    batch, heads, q_blocks, key_blocks = scores.shape
    per_block = audit_rows_per_block(operands.q.length, operands.block_size[0])
    pairs, rows, width = batch * heads, q_blocks * per_block, padded_width(head_dim)
    tiles, groups = blocks_in(rows, ROWS.value), blocks_in(q_blocks, CORRECTION_GROUP)
    all_passes = 1 + (len(guard_counts(ranking.kept, key_blocks)) if limit else 1)
    sheets = Sheets(
        scores.new_empty(pairs, all_passes, AUDIT_PARTS, rows, width, dtype=storage_type(torch.bfloat16, scores)),
        scores.new_empty(pairs, all_passes, AUDIT_PARTS, rows),
        scores.new_empty(pairs, all_passes, tiles, 4),
    )
    attend_sample(exact, None, sheets, range(1), limit)
    # Most heads hold the limit at the first level, and leave the second round at once.
    for passes in filter(None, (range(1, 2), range(2, all_passes))):
        attend_sample(operands, ranking, sheets, passes, limit)
        launcher(measure, pairs * len(passes) * tiles)(
            *sheets, limit, passes.start, len(passes), all_passes, rows, width, has_tail
        )
    verdict = Verdict(
        scores.new_empty(batch, heads, dtype=torch.int32),
        scores.new_empty(batch, heads),
        scores.new_empty(batch, heads),
        scores.new_empty(batch, heads, groups, head_dim) if has_tail else None,
    )
    launcher(conclude, pairs * groups)(
        *sheets, *verdict, limit, all_passes, rows, CORRECTION_GROUP * per_block, head_dim, width
    )
    return verdict
