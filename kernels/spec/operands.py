"""What the operations pass to one another. Logits and biases are in log2 units here, as the GPU's exp is exp2."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .constants import AUDIT_ROWS
from .kernel_config import KernelConfig


class SmoothingStats(NamedTuple):
    """SmoothQuant's statistics of each k/v head, from sampled rows. Both are float32 (batch, kv_heads, head_dim)."""

    k_mean: Tensor  # the mean visible key
    smooth_scale: Tensor  # sqrt(max |k - k_mean| / max |q|), up to a factor: it evens out q's and k's ranges


class PackSpec(NamedTuple):
    """How to pack a tensor x of (batch, heads, tokens, head_dim): as (x[order] - k_mean) * channel_scale.

    `k_mean` and `channel_scale` are (batch, kv_heads, head_dim), and apply to every head of that k/v head's group.
    """

    block: int
    dtype: torch.dtype
    order: Tensor | None = None  # int32 (batch, heads, any), contiguous
    k_mean: Tensor | None = None
    channel_scale: Tensor | None = None
    bias: Tensor | None = None  # (batch, heads, 1, padded tokens), in order: weights the moments; -inf zeroes a row
    scale_by: Literal["row", "block"] | None = None  # what shares a quantiser's scale
    moments: tuple[int, ...] = ()  # of each block: 1 is the mean, 2 the mean square
    lse_k_mean: Tensor | None = None  # (batch, kv_heads, head_dim): also take each row's product with this
    rotate: bool = False  # after the moments: times the orthonormal Hadamard matrix of the padded head dim


class Packed(NamedTuple):
    """A tensor as the main loop reads it. How `values` is laid out is the business of the backend that packed it."""

    values: Tensor
    length: int  # tokens, without padding
    dtype: torch.dtype  # as the PackSpec asked
    scale: Tensor | None = None  # (batch, heads, padded tokens or blocks): values * scale is what was packed
    mean: Tensor | None = None  # (batch, heads, blocks, head_dim)
    mean_sq: Tensor | None = None
    log_weight: Tensor | None = None  # (batch, heads, blocks): log2 of the block's visible rows, weighted by bias
    lse_correction: Tensor | None = None  # (batch, heads, padded tokens), the products with `PackSpec.lse_k_mean`
    rotated: bool = False
    scaled_by_row: bool = False  # for keys, this costs the main loop a multiplication for each logit


class Keys(NamedTuple):
    """One source of keys for a softmax."""

    k: Packed
    v: Packed
    bias: Tensor | None = None  # float32 (batch, heads or kv_heads, query blocks or 1, padded tokens)


class Lookup(NamedTuple):
    """For each query block, the key blocks to attend, ascending."""

    blocks: Tensor  # int32 (batch, heads, query blocks, width)
    counts: Tensor  # int32 (batch, heads, query blocks)


class Ranking(NamedTuple):
    """A query block keeps its `kept` highest key blocks, and any whose score is infinite.

    A block's number takes the place of its score's last bits, so that there are no ties: the earlier block wins.
    """

    scores: Tensor  # float32 (batch, heads, query blocks, key blocks); only its rows may be padded
    kept: int


class AuditResult(NamedTuple):
    """What the audit found for each head. The first three are (batch, heads)."""

    guard_level: Tensor  # int32: the place in `guard_counts` of the first count that holds the limit, else the last
    error: Tensor  # at that count, before the correction
    tail_shift: Tensor  # to add to the tail's logits
    correction: Tensor | None  # as in `Operands`; None without a tail


class Operands(NamedTuple):
    """Everything that the main loop reads."""

    q: Packed
    keys: Keys
    scale: float  # of the logits, times LOG2_E
    block_size: tuple[int, int]
    causal: bool = False  # hides keys of the first source only
    v_scale: Tensor | None = None  # (batch, kv_heads, head_dim): undoes the `channel_scale` of both sources' v
    lookup: Lookup | None = None  # None attends every block
    extra_kv: Keys | None = None  # the pooled tail or a prefix: in the same softmax, and attended whole
    q_order: Tensor | None = None  # row i is written to row q_order[i]
    correction: Tensor | None = None  # (batch, heads, groups, head_dim), added to the query blocks that skip keys
    tile_order: Tensor | None = None  # the flattened rows of `lookup`, longest first; it changes no result
    centred: bool = False  # the mean key was subtracted, so a row's logits lie around zero
    normalize: bool = True  # False leaves the output undivided by `AttendAux.row_sum`


class AttendAux(NamedTuple):
    """What the main loop gives beside its output. Both tensors are float32 (batch, heads, q_len)."""

    lse: Tensor | None  # natural log, of the keys as packed
    row_sum: Tensor | None  # of exp(logit - the row's highest), and 1 for a row that saw no key
    config: KernelConfig | None = None


def cdiv(length: int, block: int) -> int:
    return -(-length // block)


def padded_width(head_dim: int) -> int:
    """Tiles are a power of two wide, and an 8-bit product needs 32 channels."""
    return max(32, 1 << (head_dim - 1).bit_length())


def is_aligned(x: Tensor) -> bool:
    """Whether the kernels can read x in place: TMA needs aligned rows, and a tile's offsets are 32-bit."""
    aligned = all(size == 1 or (step and step % 16 == 0) for size, step in zip(x.shape[:3], x.stride(), strict=False))
    whole_rows = x.shape[3] == padded_width(x.shape[3]) and x.stride(3) == 1 and x.stride(2) < 2**23
    return aligned and whole_rows and x.data_ptr() % 16 == 0


def guard_counts(count: int, key_blocks: int) -> list[int]:
    """The blocks kept at each of the guard's levels: half as many again, up to all."""
    counts = [count]
    while counts[-1] < key_blocks:
        counts.append(min(key_blocks, (3 * counts[-1] + 1) // 2))
    return counts


def audit_rows_per_block(q_len: int, block: int) -> int:
    return min(block, cdiv(AUDIT_ROWS, cdiv(q_len, block)))


def index_mask(key_blocks: int) -> int:
    """The bits of a score that `Ranking` gives to the block's number."""
    return (1 << (key_blocks - 1).bit_length()) - 1
