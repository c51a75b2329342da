"""The small tables that follow from a sparse call's lengths and protected spans.

They are cached in host memory and copied for each call, so that nothing of ours stays on the GPU.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..spec.constants import AUDIT_ROWS, EXACT_ROWS, KEY_TILE
from ..spec.operands import Tables, cdiv, pool_size
from ..spec.spans import Spans, total, touched_blocks
from ..spec.sparsity import SparsityConfig
from .methods import METHODS, clustered
from .orders import in_spans, staged


def tables_for(
    sparsity: SparsityConfig, q_len: int, kv_len: int, device: torch.device, exact_rows: bool = True
) -> Tables:
    joined, sizes, numbers = _on_host(sparsity, q_len, kv_len, exact_rows, pinned=device.type == "cuda")
    return Tables._make([*joined.to(device, non_blocking=True).split_with_sizes(sizes), *numbers])


@functools.lru_cache(maxsize=32)
def _on_host(
    sparsity: SparsityConfig, q_len: int, kv_len: int, exact_rows: bool, pinned: bool
) -> tuple[Tensor, list[int], list[int]]:
    (block_q, block_k), count = sparsity.unit, METHODS[sparsity.method].count(sparsity, kv_len)
    protected: Spans
    kept: Spans
    if sparsity.needs_plan:  # the protected queries are in front, padded to whole blocks
        queries, keys = sparsity.unprotected(q_len, kv_len)
        pool = pool_size(keys)
        protected, candidates = ((0, cdiv(q_len - queries, block_q)),), clustered.candidates(sparsity, kv_len)
        q_blocks, key_blocks = total(protected) + cdiv(queries, block_q), cdiv(kv_len + 1, KEY_TILE)
        kept, exact = ((candidates // KEY_TILE, key_blocks),), min(EXACT_ROWS, queries // 16) * exact_rows
    else:  # any block that holds a protected token counts
        q_blocks, key_blocks, pool, exact = cdiv(q_len, block_q), cdiv(kv_len, block_k), 0, 0
        protected = touched_blocks(sparsity.query_spans(q_len), block_q)
        kept = touched_blocks(sparsity.key_spans(kv_len), block_k)
        candidates, count = key_blocks, count + total(kept)
    if total(protected) == q_blocks:  # the audit needs rows, so these blocks count as sparse ones that keep every key
        protected, count = (), candidates
    blocks = q_blocks + EXACT_ROWS * bool(exact) // block_q
    is_dense = in_spans((*protected, (q_blocks, blocks)), blocks)
    tables = [
        is_dense.int().argsort(descending=True, stable=True),
        in_spans(kept, key_blocks),
        torch.arange(max(key_blocks, AUDIT_ROWS // block_q), device="cpu"),  # also the order of the audit's blocks
    ]
    tables = [F.pad(table.int(), (0, -len(table) % 4)) for table in tables]  # so that each starts aligned
    sparse_blocks = q_blocks - total(protected)
    numbers = [blocks * block_q, blocks - sparse_blocks, total(protected), sparse_blocks, exact]
    numbers += [candidates, min(count, candidates), pool]
    return staged(torch.cat(tables), pinned), [len(table) for table in tables], numbers
