"""The small tables that follow from a sparse call's lengths and protected spans.

They are cached in host memory and copied for each call, so that nothing of ours stays on the GPU.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import AUDIT_ROWS
from ..spec.layout import spread_rows
from ..spec.operands import BlockTables, cdiv
from ..spec.spans import Spans, total, touched_blocks
from ..spec.sparsity import SparsityConfig
from .methods import METHODS
from .methods.clustered import clustered_keys
from .orders import in_spans, staged

CPU = torch.device("cpu")


def block_tables(sparsity: SparsityConfig, q_len: int, kv_len: int, device: torch.device) -> BlockTables:
    joined, sizes, counts = _on_host(sparsity, q_len, kv_len, pinned=device.type == "cuda")
    audit_slots, launch_order, dense_queries, kept_keys = joined.to(device, non_blocking=True).split_with_sizes(sizes)
    return BlockTables(audit_slots, launch_order, dense_queries, kept_keys, *counts)


@functools.lru_cache(maxsize=32)
def _on_host(sparsity: SparsityConfig, q_len: int, kv_len: int, pinned: bool) -> tuple[Tensor, list[int], list[int]]:
    (block_q, block_k), key_blocks = sparsity.block_size, cdiv(kv_len, sparsity.block_size[1])
    dense: Spans
    kept: Spans
    if sparsity.needs_plan:  # the protected queries are in front, padded to whole blocks
        protected = total(sparsity.query_spans(q_len))
        dense, slots = ((0, cdiv(protected, block_q)),), q_len + -protected % block_q
        kept, filled = ((clustered_keys(sparsity, kv_len) // block_k, key_blocks),), protected
    else:  # any block that holds a protected token counts
        dense, slots, filled = touched_blocks(sparsity.query_spans(q_len), block_q), q_len, q_len
        kept = touched_blocks(sparsity.key_spans(kv_len), block_k)
    dense_queries = in_spans(dense, cdiv(slots, block_q))
    sparse_slots = (~dense_queries).repeat_interleave(block_q)[:slots].nonzero()[:, 0]
    audited = sparse_slots if len(sparse_slots) else torch.arange(filled, device=CPU)
    tables = [
        audited[spread_rows(AUDIT_ROWS, len(audited), CPU)],
        dense_queries.int().argsort(descending=True, stable=True),
        dense_queries,
        in_spans(kept, key_blocks),
    ]
    tables = [F.pad(table.int(), (0, -len(table) % 4)) for table in tables]  # so that each starts aligned
    skippable = kept[-1][0] if kept and kept[-1][1] == key_blocks else key_blocks
    count = min(key_blocks, total(kept) + METHODS[sparsity.method].count(sparsity, kv_len))
    return staged(torch.cat(tables), pinned), [len(table) for table in tables], [total(dense), skippable, count]
